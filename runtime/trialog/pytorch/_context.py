"""A trial's view of trialog."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from attrs import define, frozen

from trialog._core.lengths import Epochs, global_batch_size, in_batches, needs_loader
from trialog._core.parsing import unparse
from trialog._core.settings import Settings
from trialog._errors import InvalidTrial
from trialog.pytorch._batches import to_device
from trialog.pytorch._optimization import ClipGrads, LRScheduler, Optimization

Model = TypeVar("Model", bound=torch.nn.Module)
Optimizer = TypeVar("Optimizer", bound=torch.optim.Optimizer)
Scheduler = TypeVar("Scheduler")


@frozen
class Setup:
    """What stays the same for the life of a worker."""

    trial_id: str
    settings: Settings
    first_settings: Settings
    device: torch.device
    output_dir: Path
    initial_batch: int


@define
class Moment:
    """Where the trial is now. The engine moves it, and the context shows it."""

    batches: int
    replaying: bool
    batch_idx: int | None = None
    """The batch in training, or between batches the latest one."""
    epochs: Epochs | None = None
    stop_requested: bool = False


class PyTorchTrialContext:
    """Registers what trialog must save, and tells a trial its settings and where it is."""

    def __init__(
        self,
        setup: Setup,
        moment: Moment,
        optimization: Optimization,
        measure_loader: Callable[[], int],
    ) -> None:
        self._setup = setup
        self._moment = moment
        self._optimization = optimization
        self._measure_loader = measure_loader
        self._config = copy.deepcopy(unparse(setup.settings))

    @property
    def device(self) -> torch.device:
        return self._setup.device

    @property
    def models(self) -> list[torch.nn.Module]:
        return self._optimization.models

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        return self._optimization.optimizers

    @property
    def lr_schedulers(self) -> list[LRScheduler]:
        return self._optimization.schedulers

    def wrap_model(self, model: Model, name: str | None = None) -> Model:
        """Move a model to the device and have it saved. A name picks it for export."""
        if not isinstance(model, torch.nn.Module):
            raise InvalidTrial(f"wrap_model takes a torch.nn.Module, not {type(model).__name__}.")
        model.to(self.device)
        self._optimization.add_model(model, name)
        return model

    def wrap_optimizer(
        self,
        optimizer: Optimizer,
        backward_passes_per_step: int = 1,
        fp16_compression: bool | None = None,
        average_aggregated_gradients: bool | None = None,
    ) -> Optimizer:
        """Have an optimizer saved. The middle two arguments are for Horovod, and do nothing."""
        self._optimization.add_optimizer(optimizer, average_aggregated_gradients)
        return optimizer

    def wrap_lr_scheduler(
        self, lr_scheduler: Scheduler, step_mode: LRScheduler.StepMode, frequency: int = 1
    ) -> Scheduler:
        """Have a scheduler saved, and stepped once every `frequency` epochs, batches or updates."""
        self._optimization.add_scheduler(LRScheduler(lr_scheduler, step_mode, frequency))
        return lr_scheduler

    def backward(
        self,
        loss: torch.Tensor,
        gradient: torch.Tensor | None = None,
        retain_graph: bool = False,
        create_graph: bool = False,
    ) -> None:
        torch.autograd.backward(loss, gradient, retain_graph or create_graph, create_graph)

    def step_optimizer(
        self,
        optimizer: torch.optim.Optimizer,
        clip_grads: ClipGrads | None = None,
        auto_zero_grads: bool = True,
    ) -> bool:
        """Update, if this batch ends an accumulation window. Return whether it did."""
        batch_idx = self.current_train_batch()
        return self._optimization.step(optimizer, batch_idx, clip_grads, auto_zero_grads)

    def to_device(self, data: Any) -> Any:
        return to_device(data, self.device)

    def get_hparam(self, name: str) -> Any:
        hparams = self.get_hparams()
        if name not in hparams:
            known = ", ".join(map(str, hparams)) or "none"
            raise ValueError(
                f"There is no hyperparameter {name!r}; the config has {known}. "
                "Add it under hyperparameters."
            )
        return hparams[name]

    def get_hparams(self) -> dict[str, Any]:
        hparams: dict[str, Any] = self._config["hyperparameters"]
        return hparams

    def get_data_config(self) -> dict[str, Any]:
        data: dict[str, Any] = self._config["data"]
        return data

    def get_experiment_config(self) -> dict[str, Any]:
        return self._config

    def get_global_batch_size(self) -> int:
        return global_batch_size(self._setup.settings)

    def get_per_slot_batch_size(self) -> int:
        return self.get_global_batch_size() // self._setup.settings.resources.slots_per_trial

    def get_total_updates(self) -> int:
        """The updates in the `max_length` that the trial was created with."""
        first = self._setup.first_settings
        length = first.searcher.max_length
        loader_length = self._measure_loader() if needs_loader(length, first) else 0
        return in_batches(length, first, loader_length) // first.optimizations.aggregation_frequency

    def get_trial_id(self) -> str:
        """Unique, the same after a resume, and new after a fork."""
        return self._setup.trial_id

    def get_trial_seed(self) -> int:
        return self._setup.settings.reproducibility.experiment_seed

    def get_initial_batch(self) -> int:
        """The batch from which this worker started."""
        return self._setup.initial_batch

    def get_output_dir(self) -> Path:
        """A folder of this trial's own."""
        self._setup.output_dir.mkdir(exist_ok=True)
        return self._setup.output_dir

    def is_replaying(self) -> bool:
        """Whether this work was done before, or is a rehearsal, so should not be reported."""
        return self._moment.replaying

    def current_train_batch(self) -> int:
        if self._moment.batch_idx is None:
            raise InvalidTrial("No batch has begun yet. Ask this in train_batch or after it.")
        return self._moment.batch_idx

    def current_train_epoch(self) -> int:
        return self._epoch_of(self.current_train_batch())

    def is_epoch_start(self) -> bool:
        return self._epoch_of(self.current_train_batch() - 1) != self.current_train_epoch()

    def is_epoch_end(self) -> bool:
        return self._epoch_of(self.current_train_batch() + 1) != self.current_train_epoch()

    def set_stop_requested(self, stop_requested: bool) -> None:
        """Ask for the trial to end after the current workload."""
        if not isinstance(stop_requested, bool):
            raise InvalidTrial(
                f"set_stop_requested takes a bool, not {type(stop_requested).__name__}. "
                "Wrap the value in bool()."
            )
        self._moment.stop_requested = stop_requested

    def get_stop_requested(self) -> bool:
        return self._moment.stop_requested

    def _epoch_of(self, batch_idx: int) -> int:
        assert self._moment.epochs, "the loader is measured before any batch begins"
        return self._moment.epochs.containing(batch_idx)
