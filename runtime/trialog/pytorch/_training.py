"""Steps of training, batch by batch."""

from collections.abc import Callable
from typing import Any

import torch

from trialog._core.lengths import configured_lengths, epochs, needs_loader
from trialog._core.updates import Calendar, Updates
from trialog._errors import InvalidTrial
from trialog._failures import Reported, describe
from trialog.pytorch._batches import to_device
from trialog.pytorch._callbacks import Hooks
from trialog.pytorch._context import Parts
from trialog.pytorch._data import Batch, IndexedData, is_indexed
from trialog.pytorch._logged import Logged, declared
from trialog.pytorch._metrics import average, named
from trialog.pytorch._seeding import Seeds
from trialog.pytorch._step import Step
from trialog.pytorch._streaming import StreamedData
from trialog.pytorch._trial import PyTorchTrial
from trialog_wire.codec import batch_rows, pack
from trialog_wire.workloads import Failure, Suspended, Trained, Workload


def training_data(trial: PyTorchTrial, parts: Parts, seeds: Seeds) -> IndexedData | StreamedData:
    loader = trial.build_training_data_loader()
    if not isinstance(loader, torch.utils.data.DataLoader) and not hasattr(loader, "state_dict"):
        raise InvalidTrial(
            f"build_training_data_loader returned {type(loader).__name__}. "
            "Return a torch.utils.data.DataLoader."
        )
    kind = IndexedData if is_indexed(loader) else StreamedData
    return kind(loader, seeds, parts.setup, parts.choices.shard)


class Training:
    def __init__(self, trial: PyTorchTrial, parts: Parts, hooks: Hooks, seeds: Seeds) -> None:
        setup = self._setup = parts.setup
        self._trial = trial
        self._parts = parts
        self._hooks = hooks
        self._moment = parts.moment
        self._optimization = parts.optimization
        self._modes = parts.modes
        self._seed = seeds.own(setup.ranks.rank).stream("train")
        self._skipped = frozenset(setup.settings.skip_batches)
        self._train_batch = setup.observer.around(trial.train_batch, parts.optimization.models)
        self.data = training_data(trial, parts, seeds)
        self._epochs = self._moment.epochs = self._calendar()
        self.updates = Updates(setup.settings.optimizations.aggregation_frequency, self._epochs)
        self.step, self.logged = Step(), Logged()
        self._declared = declared()

    def run(
        self, workload: Workload, suspend_at: int | None, wants_pause: Callable[[int], bool]
    ) -> Trained | Suspended:
        """Run a step, or the rest of one. `wants_pause` is asked before each batch."""
        with self.logged.listening(alone=False):
            with self._modes.training():
                suspended = self._run(workload, suspend_at, wants_pause)
            return suspended or self._finish(workload.total_batches_processed)

    def _run(
        self, workload: Workload, suspend_at: int | None, wants_pause: Callable[[int], bool]
    ) -> Suspended | None:
        step, first, reducers = self.step, workload.total_batches_processed, self._parts.reducers
        assert first + step.rows == self._moment.batches, "the worker is not at this step"
        may_pause = True
        for batch_idx in range(self._moment.batches, first + workload.num_batches):
            if batch_idx == suspend_at or (
                wants_pause(batch_idx)
                and may_pause
                and (may_pause := reducers.can_be_saved())
                and self.logged.can_be_saved(batch_idx - first, self._declared)
            ):
                self._merge(first)
                return Suspended(step.rows, pack(step.columns))
            if batch_idx == first:
                reducers.reset()
                self._modes.before_step()
            self._batch(batch_idx)
        return None

    def _calendar(self) -> Calendar:
        settings, data = self._setup.settings, self.data
        if isinstance(data, IndexedData) or data.length or settings.records_per_epoch:
            return epochs(settings, data.length)
        by_epoch = isinstance(settings.optimizations.aggregation_frequency, tuple)
        if by_epoch or any(needs_loader(each, settings) for each in configured_lengths(settings)):
            return epochs(settings, 0)  # This says why not.
        return data.passes

    def _batch(self, batch_idx: int) -> None:
        indices, epochs = None, self._epochs
        self._moment.batch_idx = batch_idx
        try:
            epoch, (indices, batch) = self._fetch(batch_idx)
            skipped = batch_idx in self._skipped
            self.step.own.add({} if skipped else self._train(batch, epoch, batch_idx))
            self._moment.batches = batch_idx + 1
            if batch_idx + 1 == epochs.start(epoch + 1):
                self._end_epoch(batch_idx, epoch)
        except (Exception, SystemExit) as error:
            raise Reported(describe(error, batch_idx, indices)) from error

    def _fetch(self, batch_idx: int) -> tuple[int, Batch]:
        while True:
            epoch = self._epochs.containing(batch_idx)
            self._modes.before_batch()
            if batch_idx == self._epochs.start(epoch):
                self._hooks.run("on_training_epoch_start", batch_idx, epoch)
                self._modes.before_batch()
                self._optimization.replicas.survey()
            if fetched := self.data.fetch(batch_idx, self._epochs):
                return epoch, fetched
            self._optimization.end_epochs(epoch, epoch + 1)
            self._end_epoch(batch_idx - 1, epoch)

    def _end_epoch(self, last_batch: int, epoch: int) -> None:
        if self._hooks.listeners("on_training_epoch_end"):
            with self._modes.ending_epoch():
                self._hooks.run("on_training_epoch_end", last_batch, epoch)

    def _train(self, batch: Any, epoch: int, batch_idx: int) -> Any:
        optimization = self._optimization
        if self._parts.choices.to_device:
            batch = to_device(batch, self._setup.device)
        self.step.own_inputs += int(self._trial.get_batch_length(batch))
        optimization.begin_batch(batch_idx)
        self._seed(batch_idx)
        with optimization.precision.casting():
            metrics = self._train_batch(batch=batch, epoch_idx=epoch, batch_idx=batch_idx)
        optimization.end_batch(batch_idx)
        if type(metrics) is dict:
            return metrics
        is_loss = isinstance(metrics, torch.Tensor)
        return {"loss": metrics} if is_loss else named(metrics, "train_batch")

    def _merge(self, first: int) -> bool:
        """Return whether any rank asks to stop."""
        step, settings, moment = self.step, self._setup.settings, self._moment
        averaged = settings.optimizations.average_training_metrics
        reducers = self._parts.reducers
        own = moment.stop_requested, reducers.names(training=True)
        by_rank = step.merge(self._setup.ranks, averaged, own)
        reducers.compare([names for _, names in by_rank], training=True)
        step.overflows += self._optimization.overflows
        self._optimization.overflows = 0
        if step.nan_row is not None and settings.recovery.on_nan == "fail":
            batch_idx = first + step.nan_row
            message = f"The loss of batch {batch_idx} is not finite, and recovery.on_nan is fail."
            raise Reported(Failure("misuse", "NonFiniteLoss", message, batch_idx))
        return any(stop_requested for stop_requested, _ in by_rank)

    def _finish(self, first: int) -> Trained:
        self._moment.stop_requested = self._merge(first)
        step, self.step, moment = self.step, Step(), self._moment
        logged, self.logged = self.logged, Logged()
        averages: dict[str, Any] = {name: average(each) for name, each in step.columns.items()}
        if self._optimization.precision.scaler is not None:
            averages["skipped_updates"] = step.overflows
        averages |= self._parts.reducers.reduce(training=True) | logged.news()
        packed = pack(step.columns)
        if "on_training_workload_end" in self._hooks.on_any_rank:
            rows = batch_rows(packed, step.rows)
            self._hooks.run("on_training_workload_end", moment.batches, dict(averages), rows)
            averages |= logged.news()
            moment.stop_requested = any(self._setup.ranks.allgather(moment.stop_requested))
        first_nan = None if step.nan_row is None else first + step.nan_row
        stop = moment.stop_requested
        return Trained(averages, packed, step.inputs, stop, first_nan, step.overflows, logged.timed)
