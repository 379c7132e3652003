"""Which batches make up each optimizer update."""

import math
from typing import Protocol

from attrs import frozen


class EpochBoundaries(Protocol):
    """Maps an epoch to its first `batch_idx`, and a `batch_idx` to its epoch."""

    def start(self, epoch: int) -> int: ...
    def containing(self, batch_idx: int) -> int: ...


@frozen
class UpdatePlan:
    """Divides the batches into accumulation windows, each of which ends in one update.

    With a single frequency, windows run on across epochs. With one for each epoch, a window ends
    with its epoch even if that leaves it short, and the last frequency repeats.
    """

    frequency: int | tuple[int, ...]
    epochs: EpochBoundaries

    def within(self, batches: int) -> int:
        """How many updates the first `batches` batches hold."""
        if isinstance(self.frequency, int):
            return batches // self.frequency
        epoch = self.epochs.containing(batches)
        frequency = self.frequency[min(epoch, len(self.frequency) - 1)]
        in_epoch = batches - self.epochs.start(epoch)
        return self._before(epoch, self.frequency) + in_epoch // frequency

    def batches_for(self, updates: int) -> int:
        """The fewest batches that hold this many updates."""
        if isinstance(self.frequency, int):
            return updates * self.frequency
        low, high = updates, updates * max(self.frequency)
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if self.within(middle) >= updates else (middle + 1, high)
        return low

    def next_from(self, batch_idx: int) -> int:
        """The last batch of the window that `batch_idx` is in."""
        if isinstance(self.frequency, int):
            return batch_idx + self.frequency - 1 - batch_idx % self.frequency
        epoch = self.epochs.containing(batch_idx)
        frequency = self.frequency[min(epoch, len(self.frequency) - 1)]
        end = batch_idx + frequency - (batch_idx - self.epochs.start(epoch)) % frequency
        return min(end, self.epochs.start(epoch + 1)) - 1

    def _before(self, epoch: int, frequencies: tuple[int, ...]) -> int:
        """The number of updates in all the epochs before `epoch`."""
        start, listed = self.epochs.start, min(epoch, len(frequencies) - 1)
        total = sum(math.ceil((start(e + 1) - start(e)) / frequencies[e]) for e in range(listed))
        if repeats := epoch - listed:
            # Boundaries are rounded down, so some epochs are one batch longer than the rest.
            short, long_ones = divmod(start(epoch) - start(listed), repeats)
            total += (repeats - long_ones) * math.ceil(short / frequencies[-1])
            total += long_ones * math.ceil((short + 1) / frequencies[-1])
        return total
