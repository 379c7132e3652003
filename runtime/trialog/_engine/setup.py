"""The fixed setup and the changing progress that all parts of the engine share."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from attrs import Factory, define, frozen

from trialog._core.config.settings import Settings
from trialog._core.config.updates import EpochBoundaries
from trialog._engine.ranks.group import Ranks
from trialog._engine.scheme import SCHEMES, Scheme
from trialog_wire.events import ENGINE_SCHEME


class Observer:
    """The hooks through which replay watches a trial. This base class does nothing."""

    is_watching = loads_in_process = False

    def before_load(self, batch_idx: int, indices: Any) -> None:
        """Called with a batch's sample indices just before the samples are loaded."""

    def before_batch(self, batch_idx: int, models: Callable[[], list[Any]]) -> None:
        """Called just before the code that trains on a batch."""

    def after_batch(self, batch_idx: int, metrics: Any) -> None:
        """Called with the metrics of a batch. It may raise an error for that batch."""

    def after_validation(self, batches: int, metrics: Mapping[str, Any]) -> None:
        """Called with a validation that a script logs after this many batches."""

    def watching(self, train_batch: Callable[..., Any], models: list[Any]) -> Callable[..., Any]:
        """Return the function to call in place of `train_batch`."""

        def observed(batch: Any, epoch_idx: int, batch_idx: int) -> Any:
            self.before_batch(batch_idx, lambda: models)
            metrics = train_batch(batch=batch, epoch_idx=epoch_idx, batch_idx=batch_idx)
            self.after_batch(batch_idx, metrics)
            return metrics

        return observed if self.is_watching else train_batch


@frozen
class EngineSetup:
    """What stays the same for the life of a worker."""

    trial_id: str
    settings: Settings
    first_settings: Settings
    device: torch.device
    output_dir: Path
    initial_batch: int
    ranks: Ranks = Factory(Ranks)
    observer: Observer = Factory(Observer)
    engine_scheme: int = ENGINE_SCHEME
    code: str = ""
    """The name of the recorded code."""
    is_recorded: Callable[[str], object] = lambda _: False
    """Whether the file at a path is a part of that code."""

    @property
    def finds_state(self) -> bool:
        return self.scheme.finds_state and self.settings.state.find

    @property
    def scheme(self) -> Scheme:
        """What `engine_scheme` stands for. Nothing else in the engine looks at the number."""
        return SCHEMES[self.engine_scheme]


@define
class Progress:
    """How far the trial has got. The engine updates it, and the trial's context reads it."""

    batches: int
    replaying: bool
    batch_idx: int | None = None
    """The batch in training, or between batches the latest one."""
    epochs: EpochBoundaries | None = None
    stop_requested: bool = False
