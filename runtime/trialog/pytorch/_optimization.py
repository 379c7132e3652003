"""Models, optimizers and schedulers, and when they are updated."""

import enum
from collections.abc import Callable
from typing import Any

import torch
from attrs import Factory, define, frozen

from trialog._core.lengths import Epochs
from trialog._core.settings import Optimizations
from trialog._errors import InvalidTrial

ClipGrads = Callable[[list[torch.Tensor]], object]


@frozen
class LRScheduler:
    """A scheduler, with the rule by which trialog steps it."""

    class StepMode(enum.Enum):
        STEP_EVERY_EPOCH = 1
        STEP_EVERY_BATCH = 2
        MANUAL_STEP = 3
        STEP_EVERY_OPTIMIZER_STEP = 4

    scheduler: Any
    step_mode: StepMode
    frequency: int = 1


@define
class Optimization:
    settings: Optimizations
    models: list[torch.nn.Module] = Factory(list)
    model_names: list[str | None] = Factory(list)
    optimizers: list[torch.optim.Optimizer] = Factory(list)
    schedulers: list[LRScheduler] = Factory(list)
    _averaged: dict[int, bool] = Factory(dict)

    def add_model(self, model: torch.nn.Module, name: str | None) -> None:
        if name is not None and name in self.model_names:
            raise InvalidTrial(f"Two models are named {name!r}. Give each its own name.")
        self.models.append(model)
        self.model_names.append(name)

    def add_optimizer(self, optimizer: torch.optim.Optimizer, averaged: bool | None) -> None:
        if id(optimizer) in self._averaged:
            raise InvalidTrial("An optimizer was wrapped twice. Wrap each one once.")
        self.optimizers.append(optimizer)
        default = self.settings.average_aggregated_gradients
        self._averaged[id(optimizer)] = default if averaged is None else averaged

    def add_scheduler(self, wrapped: LRScheduler) -> None:
        if not isinstance(wrapped.step_mode, LRScheduler.StepMode):
            raise InvalidTrial(
                f"step_mode is {wrapped.step_mode!r}. Use one of pytorch.LRScheduler.StepMode."
            )
        if type(wrapped.frequency) is not int or wrapped.frequency < 1:
            raise InvalidTrial(f"frequency is {wrapped.frequency!r}. Use a whole number from 1.")
        optimizer = getattr(wrapped.scheduler, "optimizer", None)
        if optimizer is not None:
            self._require_wrapped(optimizer, "A scheduler's optimizer")
        needs_metric = isinstance(wrapped.scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
        if needs_metric and wrapped.step_mode is not LRScheduler.StepMode.MANUAL_STEP:
            raise InvalidTrial(
                "ReduceLROnPlateau needs a metric. Wrap it with MANUAL_STEP, and step it in a "
                "callback's on_validation_end."
            )
        self.schedulers.append(wrapped)

    def require_complete(self) -> None:
        for kind, wrapped in (("model", self.models), ("optimizer", self.optimizers)):
            if not wrapped:
                raise InvalidTrial(
                    f"The trial has no {kind}. In __init__, pass it through context.wrap_{kind}."
                )

    def updates_at(self, batch_idx: int) -> bool:
        return (batch_idx + 1) % self.settings.aggregation_frequency == 0

    def step(
        self, optimizer: torch.optim.Optimizer, batch_idx: int, clip: ClipGrads | None, zero: bool
    ) -> bool:
        self._require_wrapped(optimizer, "The optimizer given to step_optimizer")
        window = self.settings.aggregation_frequency
        if window > 1 and not zero:
            raise InvalidTrial(
                "auto_zero_grads=False cannot go with an aggregation_frequency above 1. "
                "Leave the zeroing to step_optimizer."
            )
        if not self.updates_at(batch_idx):
            return False
        if window > 1 and self._averaged[id(optimizer)]:
            for parameter in parameters_of(optimizer):
                if parameter.grad is not None:
                    parameter.grad.div_(window)
        if clip is not None:
            clip(parameters_of(optimizer))
        optimizer.step()
        if zero:
            optimizer.zero_grad()
        return True

    def step_schedulers(self, batch_idx: int, epochs: Epochs) -> None:
        if not self.updates_at(batch_idx):
            return
        for each in self.schedulers:
            for elapsed in self._elapsed(each.step_mode, batch_idx, epochs):
                if (elapsed + 1) % each.frequency == 0:
                    each.scheduler.step()

    def _elapsed(self, mode: LRScheduler.StepMode, batch_idx: int, epochs: Epochs) -> range:
        """The epochs, batches or updates that the update at `batch_idx` accounts for."""
        window = self.settings.aggregation_frequency
        match mode:
            case LRScheduler.StepMode.STEP_EVERY_EPOCH:
                return range(epochs.containing(batch_idx), epochs.containing(batch_idx + window))
            case LRScheduler.StepMode.STEP_EVERY_BATCH:
                return range(batch_idx + 1 - window, batch_idx + 1)
            case LRScheduler.StepMode.STEP_EVERY_OPTIMIZER_STEP:
                return range(batch_idx // window, batch_idx // window + 1)
        return range(0)

    def _require_wrapped(self, optimizer: object, what: str) -> None:
        if id(optimizer) not in self._averaged:
            raise InvalidTrial(f"{what} is not wrapped. Pass it to context.wrap_optimizer first.")


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
