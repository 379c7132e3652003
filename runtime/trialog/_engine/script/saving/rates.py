"""Brings the learning rates that a fork restores into line with its new arguments."""

import copy
import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from trialog._engine.state import options
from trialog._engine.state.found.graph import Graph, Node
from trialog._engine.state.found.names import name_of
from trialog._engine.state.found.restoring import Restoration


def as_built(graph: Graph) -> dict[str, float]:
    """The base rate of each group of parameters and the horizon of each scheduler, by name."""
    built = {name_of(it): options.base_rate(it.built) for it in _groups(graph)}
    built |= {
        name_of(it): it.built.get("T_max", it.built.get("total_iters")) for it in _schedulers(graph)
    }
    return {name: each for name, each in built.items() if type(each) in (int, float)}


def rebase(graph: Graph, then: dict[str, float], saved: Restoration, *, warns: bool) -> None:
    """`then` is `as_built` for the checkpoint, whose entries are written already."""
    now = as_built(graph)
    changed = {name for name in then.keys() & now if then[name] != now[name]}
    # These work out each rate from the one before, so one that had reached 0 would stay there.
    stretched = [it for it in _schedulers(graph) if name_of(it) in changed and _is_acting(it.obj)]
    scheduled = [
        each
        for each in _groups(graph)
        if (each, None) in saved.loaded and "lr" in saved.loaded[each, None].entry.values
    ]
    for group in scheduled:
        if (name := name_of(group)) in changed:
            group.obj["lr"] = options.rebased(group.obj["lr"], then[name], now[name])
    for each in stretched:
        _stretch(each.obj, then[name_of(each)])
    stalled = [name_of(each) for each in scheduled if not each.obj["lr"]]
    if stalled and warns:
        logging.getLogger("trialog").warning(
            f"The fork begins with a learning rate of 0 in {stalled[0]}, as its schedule left it. "
            "It learns nothing until the schedule raises that. To avoid this, fork from an "
            "earlier batch with --at."
        )


def _stretch(scheduler: Any, old_length: float) -> None:
    """Scale the rates by the change in this schedule, so that a chained one still counts."""
    old = copy.copy(scheduler)
    setattr(old, "T_max" if hasattr(old, "T_max") else "total_iters", old_length)
    groups, rates = (
        scheduler.optimizer.param_groups,
        (it._get_closed_form_lr() for it in (old, scheduler)),
    )
    for group, then, now in zip(groups, *rates, strict=False):
        group["lr"] = options.rebased(group["lr"], then, now)
    scheduler._last_lr = [each["lr"] for each in groups]


def _is_acting(scheduler: Any) -> bool:
    """Whether the present rates are this scheduler's, which may be one of several in turn."""
    rates = [each["lr"] for each in scheduler.optimizer.param_groups]
    is_begun = scheduler.last_epoch > 0 and all(type(each) in (int, float) for each in rates)
    return is_begun and hasattr(scheduler, "_get_closed_form_lr") and scheduler._last_lr == rates


def _schedulers(graph: Graph) -> Iterator[Node]:
    return (each for each in graph.nodes if issubclass(type(each.obj), LRScheduler))


def _groups(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        if issubclass(type(node.obj), torch.optim.Optimizer):
            groups = (graph.by_id.get(id(it)) for it in node.built.get("param_groups", ()))
            yield from filter(None, groups)
