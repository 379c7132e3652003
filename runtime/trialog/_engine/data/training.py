"""Opens a training loader as indexed or streamed data, and finds its epoch boundaries."""

from typing import Any

from trialog._core.config.lengths import configured_lengths, epochs, needs_loader
from trialog._core.config.settings import Settings
from trialog._core.config.updates import EpochBoundaries
from trialog._engine.data.indexed import IndexedData, is_indexed
from trialog._engine.data.steered import SteeredData
from trialog._engine.data.streamed import StreamedData
from trialog._engine.seeding import Seeds
from trialog._engine.setup import EngineSetup

TrainingData = IndexedData | StreamedData


def open_training_data(loader: Any, seeds: Seeds, setup: EngineSetup, shard: bool) -> TrainingData:
    """Read a loader by index if it allows that, and otherwise as a stream."""
    indexed = SteeredData if setup.finds_state else IndexedData
    return (indexed if is_indexed(loader) else StreamedData)(loader, seeds, setup, shard)


def epoch_boundaries(settings: Settings, data: TrainingData) -> EpochBoundaries:
    """Epochs of a fixed length, or one epoch for each pass where passes may differ."""
    if isinstance(data, SteeredData) and not settings.records_per_epoch:
        return data.loader_epochs
    if isinstance(data, IndexedData) or data.length or settings.records_per_epoch:
        return epochs(settings, data.length)
    by_epoch = isinstance(settings.optimizations.aggregation_frequency, tuple)
    if by_epoch or any(needs_loader(each, settings) for each in configured_lengths(settings)):
        return epochs(settings, 0)  # This raises the error that explains why epochs are unknown.
    return data.passes
