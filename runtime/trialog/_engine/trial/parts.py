"""What a trial's context and its driver share."""

from typing import Self

from attrs import Factory, define, frozen

from trialog._engine.data.skipping import InitialBatch
from trialog._engine.metrics.reducers import Reducers
from trialog._engine.metrics.tensorboard import LazyWriter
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
    writer: LazyWriter
    initial_batch: InitialBatch
    data_options: DataOptions = Factory(DataOptions)

    @classmethod
    def of(cls, setup: EngineSetup, replaying: bool) -> Self:
        optimization = Optimization(setup.settings.optimizations, setup.ranks, setup.device)
        progress = Progress(setup.initial_batch, replaying)
        modes = (PersistentModes if setup.scheme.keeps_modes else ModesResetEachStep)(
            optimization.models
        )
        reducers = Reducers(setup.ranks, setup.scheme)
        collectives, writer = CheckedCollectives(setup.ranks), LazyWriter(progress)
        initial = InitialBatch(setup)
        return cls(setup, progress, optimization, reducers, modes, collectives, writer, initial)
