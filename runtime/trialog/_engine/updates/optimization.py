"""Runs backward passes, and steps optimizers and schedulers when an accumulation window ends."""

from collections.abc import Callable
from typing import Any

import torch
from attrs import define

from trialog._core.config.settings import Optimizations
from trialog._core.config.updates import UpdatePlan
from trialog._engine.ranks.group import Ranks
from trialog._engine.ranks.replicas import Replicas
from trialog._engine.updates.precision import Precision
from trialog._engine.updates.schedules import HandSteps
from trialog._errors import InvalidTrial
from trialog.pytorch._schedulers import LRScheduler

ClipGrads = Callable[[list[torch.Tensor]], object]
Mode = LRScheduler.StepMode


@define
class AccumulationWindow:
    """The batches since the last update, and how far the schedulers have been stepped."""

    since: int = 0
    trained: int = 0
    updates: int = 0
    epochs: int | None = None


class Optimization:
    """The models, optimizers and schedulers that a trial has wrapped, and their updates."""

    def __init__(self, settings: Optimizations, ranks: Ranks, device: torch.device) -> None:
        self._settings = settings
        self._plan: UpdatePlan | None = None
        self._updating = False
        self._due = 0
        self._hand_steps = HandSteps()
        self.models: list[torch.nn.Module] = []
        self.model_names: list[str | None] = []
        self.optimizers: list[torch.optim.Optimizer] = []
        self.averaged: list[bool] = []
        """For each optimizer, whether its accumulated gradients are averaged."""
        self.schedulers: list[LRScheduler] = []
        self.went_backward = False
        """Whether the latest batch called `backward`."""
        self.precision = Precision(settings.precision, device)
        self.replicas = Replicas(ranks, self.models, self.optimizers)
        self.window = AccumulationWindow()
        self.overflows = 0
        """Updates that the scaler skipped, since the engine last took the count."""

    def add_model(self, model: torch.nn.Module, name: str | None) -> None:
        if name is not None and name in self.model_names:
            raise InvalidTrial(f"Two models are named {name!r}. Give each its own name.")
        self.precision.hook_model(model)
        self.models.append(model)
        self.model_names.append(name)

    def add_optimizer(self, optimizer: torch.optim.Optimizer, averaged: bool | None) -> None:
        if not hasattr(optimizer, "param_groups"):
            raise InvalidTrial(
                f"wrap_optimizer takes a torch.optim.Optimizer, not {type(optimizer).__name__}."
            )
        if any(each is optimizer for each in self.optimizers):
            raise InvalidTrial("An optimizer was wrapped twice. Wrap each one once.")
        self.optimizers.append(optimizer)
        default = self._settings.average_aggregated_gradients
        self.averaged.append(default if averaged is None else averaged)

    def add_scheduler(self, wrapped: LRScheduler) -> None:
        if (optimizer := getattr(wrapped.scheduler, "optimizer", None)) is not None:
            self._require_wrapped(optimizer, "A scheduler's optimizer")
        self.schedulers.append(wrapped)

    def require_complete(self) -> None:
        for kind, wrapped in (("model", self.models), ("optimizer", self.optimizers)):
            if not wrapped:
                raise InvalidTrial(
                    f"The trial has no {kind}. In __init__, pass it through context.wrap_{kind}."
                )

    def follow(self, plan: UpdatePlan) -> None:
        """Set the plan that says which batches update. Call this after `window` is restored."""
        self._plan, self._due = plan, plan.next_from(self.window.since)

    def begin_batch(self, batch_idx: int) -> None:
        self.window.trained += 1
        self.went_backward = False
        self._updating = batch_idx >= self._due
        self.replicas.begin_batch(self._updating)

    def backward(
        self, loss: torch.Tensor, gradient: Any, retain_graph: bool, create_graph: bool
    ) -> None:
        self.went_backward = True
        if scaler := self.precision.automatic:
            loss = scaler.scale(loss)
        retain_graph = retain_graph or create_graph
        with self.precision.no_autocast():
            self.replicas.backward(
                lambda: torch.autograd.backward(loss, gradient, retain_graph, create_graph)
            )

    def step(
        self, optimizer: torch.optim.Optimizer, clip: ClipGrads | None, zero: bool, scaler: Any
    ) -> bool:
        """Average, clip, step and zero if this batch ends a window. Return whether it stepped."""
        index = self._require_wrapped(optimizer, "The optimizer given to step_optimizer")
        if not zero and self._settings.aggregation_frequency not in (1, (1,)):
            raise InvalidTrial(
                "auto_zero_grads=False cannot go with an aggregation_frequency above 1. "
                "Leave the zeroing to step_optimizer."
            )
        if not self._updating:
            return False
        self.precision.require_scaled()
        self.replicas.before_step(optimizer)
        if self.window.trained > 1 and self.averaged[index]:
            grads = [each.grad for each in parameters_of(optimizer) if each.grad is not None]
            for grad in grads:
                grad.div_(self.window.trained)
        with self.precision.no_autocast():
            if clip is not None:
                if self.precision.automatic:
                    self.precision.automatic.unscale_(optimizer)
                clip(parameters_of(optimizer))
            stepped = self.precision.step(optimizer, scaler or self.precision.automatic)
        self.overflows += not stepped
        if zero:
            _zero_grad(optimizer)
        return stepped

    def end_batch(self, batch_idx: int) -> None:
        self.replicas.end_batch()
        if not self._updating:
            return
        assert self._plan, "batches come after `follow`"
        window, epochs = self.window, self._plan.epochs
        self._due = self._plan.next_from(batch_idx + 1)
        self.precision.end_batch()
        if self.schedulers:
            self._step_all(Mode.STEP_EVERY_BATCH, range(window.since, batch_idx + 1))
            update = range(window.updates, window.updates + 1)
            self._step_all(Mode.STEP_EVERY_OPTIMIZER_STEP, update)
            self.end_epochs(epochs.containing(batch_idx), epochs.containing(self._due))
        window.since, window.trained, window.updates = batch_idx + 1, 0, window.updates + 1
        self._updating = False

    def end_epochs(self, current: int, upcoming: int) -> None:
        """Step the per-epoch schedulers for each epoch before `upcoming` that they still lack.

        `upcoming` is the epoch of the next update. The first call counts from `current`.
        """
        first = current if self.window.epochs is None else self.window.epochs
        self._step_all(Mode.STEP_EVERY_EPOCH, range(first, upcoming))
        self.window.epochs = max(first, upcoming)

    def _step_all(self, mode: Mode, elapsed: range) -> None:
        """Step the schedulers of one mode for the `elapsed` epoch, batch or update indices."""
        for each in self.schedulers:
            if each.step_mode is mode:
                self._hand_steps.check(each.scheduler, mode.name)
                for index in elapsed:
                    if (index + 1) % each.frequency == 0:
                        each.scheduler.step()
                        self._hand_steps.note(each.scheduler)

    def _require_wrapped(self, optimizer: object, what: str) -> int:
        """The index of an optimizer among the wrapped ones."""
        for index, each in enumerate(self.optimizers):
            if each is optimizer:
                return index
        raise InvalidTrial(f"{what} is not wrapped. Pass it to context.wrap_optimizer first.")


def _zero_grad(optimizer: torch.optim.Optimizer) -> None:
    """Clear the gradients, directly unless the optimizer overrides `zero_grad`.

    torch's own method takes ten times as long, nearly all of it in its profiler's hooks.
    """
    if getattr(optimizer.zero_grad, "__func__", None) is not torch.optim.Optimizer.zero_grad:
        optimizer.zero_grad()
        return
    for parameter in parameters_of(optimizer):
        parameter.grad = None


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
