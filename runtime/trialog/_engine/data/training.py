"""Opens a training loader as indexed or streamed data, and finds its epoch boundaries."""

from typing import Any

from trialog._core.config.lengths import configured_lengths, epochs, needs_loader
from trialog._core.config.settings import Settings
from trialog._core.config.updates import EpochBoundaries
from trialog._engine.data.indexed import IndexedData, is_indexed
from trialog._engine.data.streamed import StreamedData
from trialog._engine.seeding import Seeds
from trialog._engine.setup import EngineSetup

TrainingData = IndexedData | StreamedData


def open_training_data(loader: Any, seeds: Seeds, setup: EngineSetup, shard: bool) -> TrainingData:
    """Read a loader by index if it allows that, and otherwise as a stream."""
    return (IndexedData if is_indexed(loader) else StreamedData)(loader, seeds, setup, shard)


def epoch_boundaries(settings: Settings, data: TrainingData) -> EpochBoundaries:
    """Epochs of a fixed length or, for a stream with no length, one epoch for each pass."""
    if isinstance(data, IndexedData) or data.length or settings.records_per_epoch:
        return epochs(settings, data.length)
    by_epoch = isinstance(settings.optimizations.aggregation_frequency, tuple)
    if by_epoch or any(needs_loader(each, settings) for each in configured_lengths(settings)):
        return epochs(settings, 0)  # This raises the error that explains why epochs are unknown.
    return data.passes
