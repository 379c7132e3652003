"""Runs the training steps of a `PyTorchTrial`, batch by batch."""

from collections.abc import Callable
from typing import Any

import torch

from trialog._core.config.lengths import in_batches
from trialog._core.config.updates import UpdatePlan
from trialog._engine.data.indexed import Batch
from trialog._engine.data.training import TrainingData, epoch_boundaries, open_training_data
from trialog._engine.data.witness import batch_hash
from trialog._engine.metrics.columns import as_metrics, average
from trialog._engine.metrics.logged import LoggedMetrics, declared
from trialog._engine.metrics.step import StepMetrics, require_sound_weights
from trialog._engine.seeding import Seeds
from trialog._engine.trial.hooks import Hooks
from trialog._engine.trial.parts import TrialParts
from trialog._engine.trial.signatures import train_batch_of
from trialog._engine.updates.schedules import Horizons
from trialog._errors import InvalidTrial
from trialog._failures import DescribedError, describe
from trialog.pytorch._batches import to_device
from trialog.pytorch._trial import PyTorchTrial
from trialog_wire.codec import batch_rows, pack
from trialog_wire.workloads import Suspended, Trained, Workload

_MOST_BATCHES_TO_BACKWARD = 64


def training_data(trial: PyTorchTrial, parts: TrialParts, seeds: Seeds) -> TrainingData:
    """Build the trial's training loader, check its type, and open it."""
    loader = trial.build_training_data_loader()
    if not isinstance(loader, torch.utils.data.DataLoader) and not hasattr(loader, "state_dict"):
        raise InvalidTrial(
            f"build_training_data_loader returned {type(loader).__name__}. "
            "Return a torch.utils.data.DataLoader."
        )
    return open_training_data(loader, seeds, parts.setup, parts.data_options.shard)


class Training:
    """The training loop, with its data and the metrics of the current step."""

    def __init__(self, trial: PyTorchTrial, parts: TrialParts, hooks: Hooks, seeds: Seeds) -> None:
        setup = self._setup = parts.setup
        self._trial = trial
        self._parts = parts
        self._hooks = hooks
        self._progress = parts.progress
        self._optimization = parts.optimization
        self._modes = parts.modes
        self._seed = seeds.own(setup.ranks.rank).stream("train")
        self._skipped = frozenset(setup.settings.skip_batches)
        train_batch = train_batch_of(trial)
        self._train_batch = setup.observer.watching(train_batch, parts.optimization.models)
        self.data = training_data(trial, parts, seeds)
        self._epochs = self._progress.epochs = epoch_boundaries(setup.settings, self.data)
        self.updates = UpdatePlan(setup.settings.optimizations.aggregation_frequency, self._epochs)
        self.step, self.logged = StepMetrics(), LoggedMetrics()
        self._declared = declared()
        self._witness: str | None = None
        self._on_other_data: Callable[[int, str], None] = lambda *_: None
        self.has_live_graph: Callable[[], bool] = bool
        self._waited_for_backward = 0
        self._horizons: Horizons | None = None

    def expect(self, witness: str, on_other_data: Callable[[int, str], None]) -> None:
        """Have the next batch's hash compared with `witness`, and reported if it differs."""
        self._witness, self._on_other_data = witness, on_other_data

    def take_witness(self) -> str:
        """Fetch the next batch, and return its hash. After this the worker can only end.

        The result is empty if a hook would run first, since that may change the batch.
        """
        batch_idx, epochs = self._progress.batches, self._epochs
        begins = batch_idx == epochs.start(epochs.containing(batch_idx))
        if begins and "on_training_epoch_start" in self._hooks.on_any_rank:
            return ""
        fetched = self.data.fetch(batch_idx, epochs)
        return batch_hash(fetched.data) if fetched else ""

    def run(
        self, workload: Workload, suspend_at: int | None, should_suspend: Callable[[int], bool]
    ) -> Trained | Suspended:
        """Run a step, or the rest of one.

        `should_suspend` is asked before each batch, but is overruled while the step's metrics
        cannot be saved.
        """
        self._check_horizons()
        with self.logged.listening(alone=False):
            with self._modes.training():
                suspended = self._run(workload, suspend_at, should_suspend)
            self._check_horizons()
            return suspended or self._finish(workload.total_batches_processed)

    def _run(
        self, workload: Workload, suspend_at: int | None, should_suspend: Callable[[int], bool]
    ) -> Suspended | None:
        step, first, reducers = self.step, workload.total_batches_processed, self._parts.reducers
        assert first + step.rows == self._progress.batches, "the worker is not at this step"
        may_suspend = True
        for batch_idx in range(self._progress.batches, first + workload.num_batches):
            if batch_idx == suspend_at or (
                should_suspend(batch_idx)
                and may_suspend
                and (may_suspend := reducers.can_be_saved())
                and self.logged.can_be_saved(batch_idx - first, self._declared)
                and not self._awaits_backward()
            ):
                self._merge(first)
                return Suspended(step.rows, pack(step.columns))
            if batch_idx == first:
                reducers.reset()
                self._modes.before_step()
            try:
                self._batch(batch_idx)
            except DescribedError:
                step.blame_earlier_nan(first, self._setup.settings)
                raise
        return None

    def _check_horizons(self) -> None:
        if schedulers := self._optimization.schedulers:
            first, now = self._setup.first_settings, self._setup.settings
            self._horizons = self._horizons or Horizons(
                (each.scheduler for each in schedulers), of_script=False
            )
            length = first.searcher.max_length
            is_extended = (
                length != now.searcher.max_length
                and first.hyperparameters == now.hyperparameters
                and self._progress.batches > in_batches(length, first, self.data.length)
            )
            self._horizons.check(is_extended=is_extended)

    def _awaits_backward(self) -> bool:
        """Whether to train on before a suspension, so that a pending graph need not be cut."""
        if not self._setup.finds_state or self._waited_for_backward >= _MOST_BATCHES_TO_BACKWARD:
            return False
        is_pending = not self._optimization.went_backward and self.has_live_graph()
        awaits = any(self._setup.ranks.allgather(is_pending))
        self._waited_for_backward = self._waited_for_backward + 1 if awaits else 0
        return awaits

    def _batch(self, batch_idx: int) -> None:
        indices, epochs = None, self._epochs
        self._progress.batch_idx = batch_idx
        try:
            epoch, (indices, batch) = self._fetch(batch_idx)
            if self._witness:
                if (found := batch_hash(batch)) != self._witness:
                    self._on_other_data(batch_idx, found)
                self._witness = None
            if skipped := batch_idx in self._skipped:
                require_sound_weights(
                    lambda: self._optimization.models, batch_idx, self._setup.settings
                )
            self.step.own.add({} if skipped else self._train(batch, epoch, batch_idx))
            self._progress.batches = batch_idx + 1
            if batch_idx + 1 == epochs.start(epoch + 1):
                self._end_epoch(batch_idx, epoch)
        except (Exception, SystemExit) as error:
            raise DescribedError(describe(error, batch_idx, indices)) from error

    def _fetch(self, batch_idx: int) -> tuple[int, Batch]:
        """Return a batch's epoch and data, after running the epoch hooks that are due before it."""
        while True:
            epoch = self._epochs.containing(batch_idx)
            self._modes.before_batch()
            if begins := batch_idx == self._epochs.start(epoch):
                self._hooks.run("on_training_epoch_start", batch_idx, epoch)
                self._modes.before_batch()
                self._optimization.replicas.rescan()
            if fetched := self.data.fetch(batch_idx, self._epochs):
                if begins and self._setup.finds_state:  # Only now is the epoch's length known.
                    self._optimization.follow(self.updates)
                return epoch, fetched
            self._optimization.end_epochs(epoch, epoch + 1)
            self._end_epoch(batch_idx - 1, epoch)

    def _end_epoch(self, last_batch: int, epoch: int) -> None:
        if self._hooks.listeners("on_training_epoch_end"):
            with self._modes.ending_epoch():
                self._hooks.run("on_training_epoch_end", last_batch, epoch)

    def _train(self, batch: Any, epoch: int, batch_idx: int) -> Any:
        optimization = self._optimization
        if self._parts.data_options.to_device:
            batch = to_device(batch, self._setup.device)
        self.step.own_inputs += int(self._trial.get_batch_length(batch))
        optimization.begin_batch(batch_idx)
        self._seed(batch_idx)
        with optimization.precision.autocast():
            metrics = self._train_batch(batch=batch, epoch_idx=epoch, batch_idx=batch_idx)
        optimization.end_batch(batch_idx)
        if type(metrics) is dict:
            return metrics
        is_loss = isinstance(metrics, torch.Tensor)
        return {"loss": metrics} if is_loss else as_metrics(metrics, "train_batch")

    def _merge(self, first: int) -> bool:
        """Merge the ranks' metrics, apply `recovery.on_nan`, and return whether to stop."""
        step, settings, progress = self.step, self._setup.settings, self._progress
        averaged = settings.optimizations.average_training_metrics
        reducers = self._parts.reducers
        own = progress.stop_requested, reducers.names(training=True)
        by_rank = step.merge(self._setup.ranks, averaged, own)
        reducers.compare([names for _, names in by_rank], training=True)
        step.overflows += self._optimization.overflows
        self._optimization.overflows = 0
        step.require_finite(first, settings)
        return any(stop_requested for stop_requested, _ in by_rank)

    def _finish(self, first: int) -> Trained:
        self._progress.stop_requested = self._merge(first)
        step, self.step, progress = self.step, StepMetrics(), self._progress
        logged, self.logged = self.logged, LoggedMetrics()
        averages: dict[str, Any] = {name: average(each) for name, each in step.columns.items()}
        if self._optimization.precision.scaler is not None:
            averages["skipped_updates"] = step.overflows
        averages |= self._parts.reducers.reduce(training=True) | logged.changes()
        packed = pack(step.columns)
        if "on_training_workload_end" in self._hooks.on_any_rank:
            rows = batch_rows(packed, step.rows)
            self._hooks.run("on_training_workload_end", progress.batches, dict(averages), rows)
            averages |= logged.changes()
            progress.stop_requested = any(self._setup.ranks.allgather(progress.stop_requested))
        first_nan = None if step.nan_row is None else first + step.nan_row
        stop = progress.stop_requested
        return Trained(averages, packed, step.inputs, stop, first_nan, step.overflows, logged.timed)
