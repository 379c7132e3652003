"""Learning-rate schedulers, and the rules by which trialog steps them."""

import enum
from typing import Any

import torch
from attrs import frozen

from trialog._errors import InvalidTrial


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
        self.scheduler.step(*args, **kwargs)

    def get_last_lr(self) -> list[float]:
        return list(self.scheduler.get_last_lr())
