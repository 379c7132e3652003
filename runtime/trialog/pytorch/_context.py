"""A trial's view of trialog."""

import copy
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, overload

import torch
from attrs import frozen

from trialog._core.config import lengths
from trialog._core.config.parsing import unparse
from trialog._core.config.settings import Length
from trialog._errors import InvalidTrial
from trialog.pytorch._batches import to_device
from trialog.pytorch._distributed import DistributedContext
from trialog.pytorch._reducers import Collector, MetricReducer
from trialog.pytorch._schedulers import LRScheduler

if TYPE_CHECKING:
    from trialog._engine.trial.parts import TrialParts

Model = TypeVar("Model", bound=torch.nn.Module)
Optimizer = TypeVar("Optimizer", bound=torch.optim.Optimizer)
Custom = TypeVar("Custom", bound=MetricReducer)
T = TypeVar("T")

_ONE_UPDATE = Length(1, "updates")


@frozen
class Experimental:
    """`context.experimental`. Call these in the trial's `__init__`."""

    _parts: "TrialParts"

    def use_amp(self) -> None:
        """Run each wrapped model's forward in fp16, and scale the loss."""
        optimization = self._parts.optimization
        optimization.precision.use_amp(bool(optimization.models))

    def disable_auto_to_device(self) -> None:
        self._parts.data_options.to_device = False

    def disable_dataset_reproducibility_checks(self) -> None:
        """Leave the sharding of data to the trial."""
        self._parts.data_options.shard = False


class PyTorchTrialContext:
    """Registers what trialog must save, and tells a trial its settings and where it is."""

    def __init__(self, parts: "TrialParts", measure_loader: Callable[[], int]) -> None:
        self._parts = parts
        self._setup = parts.setup
        self._progress = parts.progress
        self._optimization = parts.optimization
        self._distributed = DistributedContext(parts.calls)
        self._measure_loader = measure_loader
        self._config = copy.deepcopy(unparse(parts.setup.settings))

    @property
    def distributed(self) -> DistributedContext:
        return self._distributed

    @property
    def experimental(self) -> Experimental:
        return Experimental(self._parts)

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
        self, lr_scheduler: T, step_mode: LRScheduler.StepMode, frequency: int = 1
    ) -> T:
        """Have a scheduler saved, and stepped once every `frequency` epochs, batches or updates."""
        self._optimization.add_scheduler(LRScheduler(lr_scheduler, step_mode, frequency))
        return lr_scheduler

    def wrap_scaler(self, scaler: T) -> T:
        """Have a `GradScaler` saved that the trial drives itself. Call it before `wrap_model`."""
        self._optimization.precision.add_scaler(scaler, bool(self.models))
        return scaler

    @overload
    def wrap_reducer(
        self,
        reducer: Custom,
        name: str | None = ...,
        for_training: bool = ...,
        for_validation: bool = ...,
    ) -> Custom: ...

    @overload
    def wrap_reducer(
        self,
        reducer: Callable[[list[Any]], Any],
        name: str | None = ...,
        for_training: bool = ...,
        for_validation: bool = ...,
    ) -> Collector: ...

    def wrap_reducer(
        self,
        reducer: Any,
        name: str | None = None,
        for_training: bool = True,
        for_validation: bool = True,
    ) -> Any:
        """Add a metric of the trial's own. For a function, the result has `update(value)`."""
        return self._parts.reducers.add(reducer, name, for_training, for_validation)

    def backward(
        self,
        loss: torch.Tensor,
        gradient: torch.Tensor | None = None,
        retain_graph: bool = False,
        create_graph: bool = False,
    ) -> None:
        self._optimization.backward(loss, gradient, retain_graph, create_graph)

    def step_optimizer(
        self,
        optimizer: torch.optim.Optimizer,
        clip_grads: Callable[[list[torch.Tensor]], object] | None = None,
        auto_zero_grads: bool = True,
        scaler: Any = None,
    ) -> bool:
        """Update, if this batch ends an accumulation window. Return whether it did."""
        self.current_train_batch()
        return self._optimization.step(optimizer, clip_grads, auto_zero_grads, scaler)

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
        settings = self._setup.settings
        size = lengths.global_batch_size(settings)
        if size != (asked := settings.hyperparameters["global_batch_size"]):
            warnings.warn(
                f"global_batch_size {asked} is rounded down to {size}, to divide among the slots.",
                stacklevel=1,
            )
        return size

    def get_per_slot_batch_size(self) -> int:
        return self.get_global_batch_size() // self._setup.settings.resources.slots_per_trial

    def get_total_updates(self) -> int:
        """The updates in the `max_length` that the trial was created with."""
        first = self._setup.first_settings
        length = first.searcher.max_length
        if length.unit == "updates":
            return length.count
        needs_loader = any(lengths.needs_loader(each, first) for each in (length, _ONE_UPDATE))
        measured = self._measure_loader() if needs_loader else 0
        return lengths.updates(first, measured).within(lengths.in_batches(length, first, measured))

    def get_trial_id(self) -> str:
        """Unique, the same after a resume, and new after a fork."""
        return self._setup.trial_id

    def get_experiment_id(self) -> str:
        """There are no experiments, so this is the trial's id."""
        return self.get_trial_id()

    def get_trial_seed(self) -> int:
        return self._setup.settings.reproducibility.experiment_seed

    def get_initial_batch(self) -> int:
        """The batch from which this worker started."""
        return self._setup.initial_batch

    def get_output_dir(self) -> Path:
        """A folder of this trial's own."""
        self._setup.output_dir.mkdir(exist_ok=True)
        return self._setup.output_dir

    def get_tensorboard_writer(self) -> Any:
        """A `SummaryWriter` into the output folder. It drops what is written while replaying."""
        rank = self.distributed.rank
        folder = self.get_output_dir() / "tensorboard" / (f"rank-{rank}" if rank else "")
        return self._parts.tensorboard_writer(folder)

    def configure_apex_amp(self, *_: object, **__: object) -> NoReturn:
        raise InvalidTrial("trialog has no Apex. Set optimizations.precision to fp16 or bf16.")

    def set_profiler(self, *_: object, **__: object) -> NoReturn:
        raise InvalidTrial("trialog runs no profiler. Step a torch.profiler in train_batch.")

    def is_replaying(self) -> bool:
        """Whether this work was done before, or is a rehearsal, so should not be reported."""
        return self._progress.replaying

    def current_train_batch(self) -> int:
        if self._progress.batch_idx is None:
            raise InvalidTrial("No batch has begun yet. Ask this in train_batch or after it.")
        return self._progress.batch_idx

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
        self._progress.stop_requested = stop_requested

    def get_stop_requested(self) -> bool:
        return self._progress.stop_requested

    def _epoch_of(self, batch_idx: int) -> int:
        assert self._progress.epochs, "the loader is measured before any batch begins"
        return self._progress.epochs.containing(batch_idx)
