"""Executes workloads on a trial. It knows no socket and no log."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from attrs import Factory, define

from trialog._core.lengths import epochs
from trialog._errors import ConfigError, InvalidTrial
from trialog._failures import Reported, describe
from trialog.pytorch import _snapshot
from trialog.pytorch._batches import to_device
from trialog.pytorch._callbacks import Hooks
from trialog.pytorch._context import Moment, PyTorchTrialContext, Setup
from trialog.pytorch._data import TrainingData
from trialog.pytorch._evaluation import Evaluation
from trialog.pytorch._metrics import Columns, average, first_non_finite, named
from trialog.pytorch._optimization import Optimization
from trialog.pytorch._seeding import Seeds
from trialog.pytorch._state import TrialState, thaw_state
from trialog.pytorch._trial import PyTorchTrial, overrides
from trialog_wire.codec import batch_rows, pack, unpack
from trialog_wire.workloads import Failure, Shape, Suspended, Trained, Validated, Workload


@define
class _Step:
    """The batches done so far of the step in hand."""

    columns: Columns = Factory(Columns)
    inputs: int = 0


class Engine:
    def __init__(self, trial_class: Any, setup: Setup, replaying: bool, uuid: str | None) -> None:
        self._setup = setup
        self.moment = Moment(setup.initial_batch, replaying)
        self._seeds = Seeds(setup.settings.reproducibility.experiment_seed, setup.device)
        self._seed_batch = self._seeds.stream("train")
        self._optimization = Optimization(setup.settings.optimizations)
        self._trial = self._build(trial_class)
        self.hooks = Hooks(self._trial.build_callbacks(), self._seeds)
        self._state = TrialState(self._trial, self._optimization, self.hooks.callbacks)
        self.hooks.run("on_trial_startup", 0, setup.initial_batch, uuid)
        self._seeds.stream("build training data")(0)
        self._data = TrainingData(self._trial.build_training_data_loader(), self._seeds)
        self._epochs = self.moment.epochs = epochs(setup.settings, self._data.length)
        self._seeds.stream("build validation data")(0)
        self._evaluation = Evaluation.of(self._trial, setup, self.hooks)
        self._snapshots = _snapshot.Snapshots()
        self._step = _Step()
        self.shape = Shape(self._data.length, self._evaluation is not None)

    def start(self, checkpoint: Path | None) -> None:
        if checkpoint is not None:
            self._restore(thaw_state(_snapshot.read(checkpoint), self._setup.device))
        self.hooks.run("on_training_start", 0)

    def train(self, workload: Workload, pause_before: Callable[[int], bool]) -> Trained | Suspended:
        """Run a step, or the rest of one, asking before each batch whether to suspend it."""
        step, first = self._step, workload.total_batches_processed
        assert first + step.columns.rows == self.moment.batches, "the worker is not at this step"
        for batch_idx in range(self.moment.batches, first + workload.num_batches):
            if pause_before(batch_idx):
                return Suspended(step.columns.rows, pack(step.columns.values()))
            if batch_idx == first:
                self._set_mode(training=True)
            self._train_batch(batch_idx, step)
        self._step = _Step()
        return self._finish(step, first)

    def validate(self, tick: Callable[[], object]) -> Validated:
        assert self._evaluation, "the coordinator knows that this trial has no validation"
        self._set_mode(training=False)
        metrics, inputs = self._evaluation.run(self.moment.batches, tick)
        return Validated(metrics, inputs, self.moment.stop_requested)

    def snapshot(self) -> dict[str, Any]:
        """A copy of the state, which holds until the next call."""
        state = self._state.gather() | {
            "step": {"metrics": pack(self._step.columns.values()), "rows": self._step.columns.rows},
            "inputs": self._step.inputs,
            "stopped_trial": self._setup.trial_id if self.moment.stop_requested else None,
        }
        self.hooks.run("on_checkpoint_save_start", self.moment.batches, state)
        return self._snapshots.take(state)

    def _build(self, trial_class: Any) -> PyTorchTrial:
        _require_trial_class(trial_class, self._setup.settings.entrypoint)
        # Made in two steps, so that __init__ can ask for a length that only its loader knows.
        trial: PyTorchTrial = trial_class.__new__(trial_class)
        context = PyTorchTrialContext(
            self._setup,
            self.moment,
            self._optimization,
            lambda: TrainingData(trial.build_training_data_loader(), self._seeds).length,
        )
        self._seeds.stream("build")(0)
        trial_class.__init__(trial, context)
        self._optimization.require_complete()
        if overrides(trial, PyTorchTrial, "state_dict") != overrides(
            trial, PyTorchTrial, "load_state_dict"
        ):
            raise InvalidTrial(
                "Define both state_dict and load_state_dict in the trial, or neither."
            )
        return trial

    def _restore(self, saved: dict[str, Any]) -> None:
        moment = self.moment
        moment.batch_idx = moment.batches - 1 if moment.batches else None
        self.hooks.run("on_checkpoint_load_start", moment.batches, saved)
        self._state.restore(saved)
        columns = Columns(unpack(saved["step"]["metrics"]), saved["step"]["rows"])
        self._step = _Step(columns, saved["inputs"])
        moment.stop_requested = saved["stopped_trial"] == self._setup.trial_id  # Forks go on.

    def _set_mode(self, *, training: bool) -> None:
        for model in self._optimization.models:
            model.train(training)

    def _train_batch(self, batch_idx: int, step: _Step) -> None:
        trial, epochs, indices = self._trial, self._epochs, None
        self.moment.batch_idx = batch_idx
        epoch = epochs.containing(batch_idx)
        try:
            if batch_idx == epochs.start(epoch):
                self.hooks.run("on_training_epoch_start", batch_idx, epoch)
            indices, batch = self._data.fetch(batch_idx, epochs)
            batch = to_device(batch, self._setup.device)
            step.inputs += int(trial.get_batch_length(batch))
            self._seed_batch(batch_idx)
            metrics = trial.train_batch(batch=batch, epoch_idx=epoch, batch_idx=batch_idx)
            if isinstance(metrics, torch.Tensor):
                metrics = {"loss": metrics}
            step.columns.add(named(metrics, "train_batch"))
            self._optimization.step_schedulers(batch_idx, epochs)
            self.moment.batches = batch_idx + 1
            if batch_idx + 1 == epochs.start(epoch + 1):
                self.hooks.run("on_training_epoch_end", batch_idx, epoch)
        except (Exception, SystemExit) as error:
            raise Reported(describe(error, batch_idx, indices)) from error

    def _finish(self, step: _Step, first: int) -> Trained:
        columns = step.columns.values()
        averages = {name: average(column) for name, column in columns.items()}
        nan_row = first_non_finite(columns.get("loss", [0.0]))
        first_nan = None if nan_row is None else first + nan_row
        if first_nan is not None and self._setup.settings.recovery.on_nan == "fail":
            message = f"The loss of batch {first_nan} is not finite, and recovery.on_nan is fail."
            raise Reported(Failure("misuse", "NonFiniteLoss", message, first_nan))
        packed = pack(columns)
        if self.hooks.listeners("on_training_workload_end"):
            rows = batch_rows(packed, step.columns.rows)
            self.hooks.run("on_training_workload_end", self.moment.batches, dict(averages), rows)
        return Trained(averages, packed, step.inputs, self.moment.stop_requested, first_nan)


def _require_trial_class(found: Any, entrypoint: str) -> None:
    if not (isinstance(found, type) and issubclass(found, PyTorchTrial)):
        raise ConfigError(
            f"The entrypoint {entrypoint} is not a subclass of trialog.pytorch.PyTorchTrial. "
            "Derive it from that, or name another class."
        )
    if inspect.isabstract(found):
        missing = ", ".join(sorted(found.__abstractmethods__))
        raise ConfigError(f"The entrypoint {entrypoint} lacks {missing}. Define that in the class.")
    calls: dict[str, tuple[tuple[None, ...], tuple[str, ...]]] = {
        "__init__(self, context)": ((None, None), ()),
        "train_batch(self, batch, epoch_idx, batch_idx)": (
            (None,),
            ("batch", "epoch_idx", "batch_idx"),
        ),
    }
    for form, (positional, keywords) in calls.items():
        method = getattr(found, form.partition("(")[0])
        try:
            inspect.signature(method).bind(*positional, **dict.fromkeys(keywords))
        except TypeError as error:
            raise ConfigError(f"The entrypoint {entrypoint} must define {form}: {error}.") from None
