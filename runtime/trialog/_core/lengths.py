"""Records and epochs as batches. The schedule and the trial share this one idea of an epoch."""

from attrs import frozen

from trialog._core.settings import Length, Settings
from trialog._errors import ConfigError


@frozen
class Epochs:
    """An epoch is `records / batch_size` batches, and each boundary is rounded down."""

    records: int
    batch_size: int = 1

    def start(self, epoch: int) -> int:
        """The first `batch_idx` of an epoch."""
        return epoch * self.records // self.batch_size

    def containing(self, batch_idx: int) -> int:
        return ((batch_idx + 1) * self.batch_size - 1) // self.records


def epochs(settings: Settings, loader_length: int) -> Epochs:
    if settings.records_per_epoch:
        return Epochs(settings.records_per_epoch, global_batch_size(settings))
    return Epochs(loader_length)


def needs_loader(length: Length, settings: Settings) -> bool:
    return length.unit == "epochs" and length.count > 0 and not settings.records_per_epoch


def in_batches(length: Length, settings: Settings, loader_length: int) -> int:
    """Zero stays zero in every unit; anything else is at least one batch."""
    if length.unit == "batches" or length.count == 0:
        return length.count
    if length.unit == "records":
        return max(1, length.count // global_batch_size(settings))
    return max(1, epochs(settings, loader_length).start(length.count))


def configured_lengths(settings: Settings) -> tuple[Length, ...]:
    return (
        settings.searcher.max_length,
        settings.min_validation_period,
        settings.min_checkpoint_period,
    )


def needs_batch_size(settings: Settings) -> bool:
    return bool(settings.records_per_epoch) or any(
        length.unit == "records" and length.count for length in configured_lengths(settings)
    )


def global_batch_size(settings: Settings) -> int:
    """The hyperparameter, rounded down to a multiple of the slot count."""
    size = settings.hyperparameters.get("global_batch_size")
    slots = settings.resources.slots_per_trial
    if type(size) is not int or size < slots:
        found = "missing" if size is None else f"{size!r:.60}"
        raise ConfigError(
            f"hyperparameters.global_batch_size is {found}, and this trial needs it. "
            f"Set it to a whole number of at least {slots}."
        )
    return size // slots * slots
