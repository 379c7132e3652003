"""Learning-rate schedulers, and the rules by which trialog steps them."""

import enum
from typing import Any

import torch
from attrs import frozen

from trialog._errors import InvalidTrial


@frozen
class LRScheduler:
    """A scheduler, with the rule by which trialog steps it. `wrap_lr_scheduler` makes these.

    Raises `InvalidTrial` unless `step_mode` is a `StepMode` and `frequency` a whole number from 1,
    and for torch's `ReduceLROnPlateau` in any mode but `MANUAL_STEP`.
    """

    class StepMode(enum.Enum):
        """When trialog steps a scheduler.

        It does so after `train_batch`, and only in a batch that ends an accumulation window.
        """

        STEP_EVERY_EPOCH = 1
        """After each epoch's last update."""
        STEP_EVERY_BATCH = 2
        """Once for each batch of the accumulation window."""
        MANUAL_STEP = 3
        """Never. The trial steps it, and trialog only saves it."""
        STEP_EVERY_OPTIMIZER_STEP = 4
        """Once for each update."""

    scheduler: Any
    step_mode: StepMode
    frequency: int = 1

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.step_mode, LRScheduler.StepMode):
            raise InvalidTrial(
                f"step_mode is {self.step_mode!r}. Use one of pytorch.LRScheduler.StepMode."
            )
        if type(self.frequency) is not int or self.frequency < 1:
            raise InvalidTrial(f"frequency is {self.frequency!r}. Use a whole number from 1.")
        needs_metric = isinstance(self.scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
        if needs_metric and self.step_mode is not LRScheduler.StepMode.MANUAL_STEP:
            raise InvalidTrial(
                "ReduceLROnPlateau needs a metric. Wrap it with MANUAL_STEP, and step it in a "
                "callback's on_validation_end."
            )

    def step(self, *args: Any, **kwargs: Any) -> None:
        """Call the scheduler's own `step` with these arguments, as `MANUAL_STEP` needs."""
        self.scheduler.step(*args, **kwargs)

    def get_last_lr(self) -> list[float]:
        """The learning rate that the scheduler last computed for each parameter group."""
        return list(self.scheduler.get_last_lr())
