"""Keeping the ranks' copies of the models alike."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from trialog._engine.ranks.group import Ranks


class Replicas:
    """On one slot it knows of no tensor, so it does nothing.

    What it sends must never depend on one rank's batch: the others would expect something else.
    """

    def __init__(
        self, ranks: Ranks, models: list[torch.nn.Module], optimizers: list[torch.optim.Optimizer]
    ) -> None:
        self._ranks = ranks
        self._models = models
        self._optimizers = optimizers
        self._groups: list[list[torch.Tensor]] = []
        self._sparse: set[int] = set()
        self._unmade: list[Any] = []
        self._buffers: list[tuple[torch.nn.Module, str]] = []
        self._watched: dict[int, torch.Tensor] = {}
        self._updating = self._queued = False
        self._averaged: dict[int, torch.Tensor | None] | None = None
        """Each parameter's gradient, once this batch has averaged them."""

    def survey(self) -> None:
        """Look at the models again. Walking them for every batch would be slow."""
        if self._ranks.size == 1:
            return
        loose = [p for each in self._optimizers for g in each.param_groups for p in g["params"]]
        seen: dict[int, torch.Tensor] = {}
        self._groups = []
        for parameters in (*(model.parameters() for model in self._models), loose):
            self._groups.append([each for each in parameters if id(each) not in seen])
            seen |= {id(each): each for each in self._groups[-1]}
        modules = [module for model in self._models for module in model.modules()]
        self._sparse = {id(each.weight) for each in modules if getattr(each, "sparse", 0) is True}
        # The rest are caches, whose size may differ from rank to rank.
        self._buffers = [
            (module, name)
            for module in modules
            for name in module._buffers
            if name not in module._non_persistent_buffers_set
        ]
        buffers: list[Any] = [module._buffers[name] for module, name in self._buffers]
        self._unmade = [each for each in (*seen.values(), *buffers) if is_lazy(each)]
        for parameter in seen.values():
            self._watch(parameter)

    def start_alike(self) -> None:
        made = [each for group in self._groups for each in group if not is_lazy(each)]
        self._ranks.copy_from_rank_0(made)
        self._share_buffers()

    def begin_batch(self, updating: bool) -> None:
        self._updating = updating and self._ranks.size > 1

    def backward(self, run: Callable[[], None]) -> None:
        """Average once after `run`, however many passes it nests and whatever they reach."""
        self._queued = True
        try:
            run()
        finally:
            self._queued = False
        if self._updating:
            self._average_gradients()

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Catch a rank that had nothing to differentiate, and gradients that were assigned."""
        if self._updating and (
            self._averaged is None
            or any(
                each.grad is not None and each.grad is not self._averaged.get(id(each))
                for group in optimizer.param_groups
                for each in group["params"]
                if each.requires_grad and not is_lazy(each)
            )
        ):
            self._average_gradients()

    def end_batch(self) -> None:
        self.share_newly_made()
        if self._updating:
            self._share_buffers()
        self._updating, self._averaged = False, None

    def share_newly_made(self) -> None:
        """A lazy tensor takes its value from the first rank that has made it."""
        if not self._unmade or not any(
            self._ranks.any_rank([not is_lazy(t) for t in self._unmade])
        ):
            return
        own = [None if is_lazy(each) else each.detach().cpu() for each in self._unmade]
        for tensor, *by_rank in zip(self._unmade, *self._ranks.allgather(own), strict=True):
            if (value := next((each for each in by_rank if each is not None), None)) is not None:
                if is_lazy(tensor):
                    tensor.materialize(value.shape, dtype=value.dtype)
                tensor.data.copy_(value)
        self.survey()

    def _watch(self, parameter: torch.Tensor) -> None:
        """Notice a plain `loss.backward()`, also if the parameter is frozen until later."""
        if id(parameter) in self._watched or is_lazy(parameter) or not parameter.is_leaf:
            return
        if parameter.is_floating_point() or parameter.is_complex():
            trains = parameter.requires_grad
            parameter.requires_grad_().register_post_accumulate_grad_hook(self._differentiated)
            self._watched[id(parameter)] = parameter.requires_grad_(trains)

    def _differentiated(self, _: torch.Tensor) -> None:
        if self._updating and not self._queued:
            self._queued = True
            torch.autograd.Variable._execution_engine.queue_callback(self._average_gradients)

    def _average_gradients(self) -> None:
        """Those of each model that has any, on any rank."""
        self._queued = False
        self.share_newly_made()  # Before the update, since weight decay reads the weights.
        groups = [[p for p in each if p.requires_grad and not is_lazy(p)] for each in self._groups]
        if len(groups := [each for each in groups if each]) > 1:
            used = self._ranks.any_rank([any(p.grad is not None for p in each) for each in groups])
            groups = list(itertools.compress(groups, used))
        parameters = list(itertools.chain.from_iterable(groups))
        self._ranks.average_gradients(parameters, self._sparse)
        self._averaged = {id(each): each.grad for each in parameters}

    def _share_buffers(self) -> None:
        buffers = (module._buffers.get(name) for module, name in self._buffers)
        self._ranks.copy_from_rank_0(
            [b for b in buffers if b is not None and not is_lazy(b) and b.layout is torch.strided]
        )
