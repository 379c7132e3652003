"""Merges the saved options of optimizers and schedulers with those that a fork builds anew."""

import copy
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from trialog._engine.state.snapshot import is_plain
from trialog._engine.updates.optimization import Optimization
from trialog._engine.updates.schedules import can_stretch, length_of, rates_under


class Options:
    """Remembers the options as they were built, to tell which of them a fork changes."""

    def __init__(self, optimization: Optimization, in_place: bool, stretches: bool) -> None:
        self._parts, self._stretches = optimization, stretches
        self._copy = _plain_copy if in_place else copy.deepcopy
        self.as_built = self._copy(self._current())

    def _current(self) -> dict[str, Any]:
        groups = [
            [{key: group[key] for key in group if key != "params"} for group in each.param_groups]
            for each in self._parts.optimizers
        ]
        schedulers = [each.scheduler.state_dict() for each in self._parts.schedulers]
        return {"groups": groups, "schedulers": schedulers}

    def restore(self, then: dict[str, Any], schedulers: list[tuple[Any, Any]]) -> None:
        """Restore the optimizers' options and the schedulers' state.

        An option that this revision builds with a different value overrides the saved one.
        `then` is the checkpoint's `as_built`, and `schedulers` pairs each with its saved state.
        """
        parts, now = self._parts, self.as_built
        for optimizer, *built in zip(parts.optimizers, then["groups"], now["groups"], strict=False):
            for group, old, new in zip(optimizer.param_groups, *built, strict=False):
                rate = group.get("lr")
                group.update(_merge({key: group[key] for key in old if key in group}, old, new))
                if rate is not None:
                    group["lr"] = rebased(rate, base_rate(old), base_rate(new))
        as_built = zip(then["schedulers"], now["schedulers"], strict=False)
        for each, state in schedulers:
            old, new = next(as_built, (None, None))
            merged = _merge(state, old, new)
            if "_last_lr" in merged and not _equal(then["groups"], now["groups"]):
                groups = each.scheduler.optimizer.param_groups
                merged["_last_lr"] = [group["lr"] for group in groups]
            each.scheduler.load_state_dict(self._copy(merged))
            if self._stretches:
                _stretch_changed(each.scheduler, old)


def _plain_copy(value: Any) -> Any:
    """A copy of containers and tensors, which refers to the same other objects."""
    if type(value) in (list, tuple):
        return type(value)(map(_plain_copy, value))
    if type(value) is dict:
        return {key: _plain_copy(each) for key, each in value.items()}
    return copy.deepcopy(value) if is_plain(value) else value


def stretch(scheduler: Any, old_length: float) -> None:
    """Scale the rates by the change in this schedule, so that a chained one still counts."""
    groups, then = scheduler.optimizer.param_groups, rates_under(scheduler, old_length)
    for group, *rates in zip(groups, then, scheduler._get_closed_form_lr(), strict=False):
        group["lr"] = rebased(group["lr"], *rates)
    scheduler._last_lr = [each["lr"] for each in groups]


def _stretch_changed(scheduler: Any, then: Any) -> None:
    """torch works out each rate from the one before, so one that had reached 0 would stay there."""
    if isinstance(scheduler, LRScheduler) and type(then) is dict:
        parts = vars(scheduler).get("_schedulers", ())
        for part, state in zip(parts, then.get("_schedulers", ()), strict=False):
            _stretch_changed(part, state)
        if length_of(then) not in (None, length_of(vars(scheduler))) and can_stretch(scheduler):
            stretch(scheduler, length_of(then))


def base_rate(group: dict[str, Any]) -> Any:
    return group.get("initial_lr", group.get("lr"))


def rebased(rate: Any, old_base: Any, new_base: Any) -> Any:
    """Scale a scheduled learning rate by the change in its base rate."""
    if _equal(old_base, new_base):
        return rate
    return new_base if rate == old_base or not old_base else rate * (new_base / old_base)


def _merge(saved: Any, old: Any, new: Any) -> Any:
    """A three-way merge: `saved`, updated with each value that changed from `old` to `new`."""
    if _equal(old, new):
        return saved
    if all(type(each) is dict for each in (saved, old, new)):
        changed = {key: _merge(saved.get(key), old.get(key), new[key]) for key in new}
        return saved | {key: changed[key] for key in new if not _equal(old.get(key), new[key])}
    if all(type(each) is list and len(each) == len(new) for each in (new, saved, old)):
        return [_merge(*three) for three in zip(saved, old, new, strict=True)]
    return new


def _equal(a: Any, b: Any) -> bool:
    """Deep equality, in which tensors and arrays compare by value and NaN equals NaN."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_equal(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_equal, a, b))
    if hasattr(a, "tolist") and hasattr(b, "tolist"):
        return _equal(a.tolist(), b.tolist())
    return bool(a == b or (a != a and b != b))
