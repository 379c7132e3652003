"""What a trial's context and its driver share."""

from pathlib import Path
from typing import Any, Self

from attrs import Factory, define, frozen

from trialog._engine.metrics.reducers import Reducers
from trialog._engine.metrics.tensorboard import open_writer
from trialog._engine.ranks.agreement import CheckedCollectives
from trialog._engine.setup import EngineSetup, Progress
from trialog._engine.state.modes import ModesResetEachStep, PersistentModes
from trialog._engine.updates.optimization import Optimization


@define
class DataOptions:
    """What a trial may switch off while it is built."""

    to_device: bool = True
    shard: bool = True


@frozen
class TrialParts:
    """What a trial registers through its context, for the engine to drive."""

    setup: EngineSetup
    progress: Progress
    optimization: Optimization
    reducers: Reducers
    modes: ModesResetEachStep
    collectives: CheckedCollectives
    data_options: DataOptions = Factory(DataOptions)
    writers: list[Any] = Factory(list)

    @classmethod
    def of(cls, setup: EngineSetup, replaying: bool) -> Self:
        optimization = Optimization(setup.settings.optimizations, setup.ranks, setup.device)
        progress = Progress(setup.initial_batch, replaying)
        modes = (PersistentModes if setup.scheme.keeps_modes else ModesResetEachStep)(
            optimization.models
        )
        reducers = Reducers(setup.ranks, setup.scheme)
        return cls(setup, progress, optimization, reducers, modes, CheckedCollectives(setup.ranks))

    def tensorboard_writer(self, folder: Path) -> Any:
        """The trial's one writer, which is opened in `folder` when it is first asked for."""
        if not self.writers:
            self.writers.append(open_writer(folder, self.progress))
        return self.writers[0]

    def flush(self) -> None:
        """Flush the TensorBoard writer after a workload.

        Once a workload is in the log, a replay does not write its reports again.
        """
        for writer in self.writers:
            writer.flush()
