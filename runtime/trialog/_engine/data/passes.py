"""Keeps each pass's order as it was drawn, since training may change a sampler or its data."""

import bisect
import itertools
import pickle
from collections.abc import Iterator
from typing import Any

import cloudpickle
from attrs import define

from trialog._engine.data.order import BatchOrder

_MOST_SAMPLES = 1 << 23
_SLACK = 256


class LoaderEpochs:
    """Epochs that are each as long as the loader was when they began.

    Epochs that are still to come are taken to be as long as the latest.
    """

    def __init__(self, length: int) -> None:
        self.runs = [(0, 0, length)]
        """The first epoch and the first batch of each run of equal epochs, and their length."""

    def start(self, epoch: int) -> int:
        first, batch_idx, length = self._run(0, epoch)
        return batch_idx + (epoch - first) * length

    def containing(self, batch_idx: int) -> int:
        epoch, first, length = self._run(1, batch_idx)
        return epoch + (batch_idx - first) // length

    def begin(self, epoch: int, length: int) -> None:
        """Set the length of the epoch that is beginning."""
        if length != self.runs[-1][2]:
            self.runs.append((epoch, self.start(epoch), length))

    def _run(self, column: int, value: int) -> tuple[int, int, int]:
        if value >= (last := self.runs[-1])[column]:
            return last
        return self.runs[max(bisect.bisect(self.runs, value, key=lambda run: run[column]) - 1, 0)]


@define
class _Pass:
    """One pass of the sampler, which begins at the batch `first`."""

    number: int
    first: int
    length: int = 0
    in_order: bool = False
    settings: list[dict[str, Any]] | None = None
    """For torch's plain samplers, their attributes as of the draw."""
    drawn: bytes | None = None
    """For any other sampler, this rank's batches, pickled."""


class Passes:
    """Draws a pass when its first batch is due, and then needs its sampler no more.

    A sampler that does not end, or whose pass is too long to keep, is `endless`: it is drawn as it
    is needed, and from the first pass on after a restore.
    """

    def __init__(self, order: BatchOrder, length: int) -> None:
        self._order, self._built_length = order, length
        self._pass: _Pass | None = None
        self._batches: list[Any] | None = None
        self._rest: Iterator[Any] | None = None
        self._sorted_passes = 0
        self.is_endless = not order.is_plain and order.samples(length * order.size) > _MOST_SAMPLES

    def indices(self, batch_idx: int, sorted_until: int) -> tuple[Iterator[Any], int | None]:
        """This rank's batches from `batch_idx` on, and where their pass ends, if it does.

        A pass that begins before the batch `sorted_until` is in sorted order.
        """
        if self._pass is None:
            number = batch_idx // self._built_length
            self._pass = _Pass(number, number * self._built_length)
        while not self.is_endless:
            current = self._pass
            if not current.length:
                current.in_order = current.first < sorted_until
                self._draw(current)
            elif batch_idx >= (end := current.first + current.length):
                self._pass = _Pass(current.number + 1, end)
            else:
                return itertools.islice(self._again(current), batch_idx - current.first, None), end
        if self._rest is None:
            sorted_passes = -(-sorted_until // self._built_length)
            self._rest = self._order.endless(batch_idx, self._built_length, sorted_passes)
        return self._rest, None

    def draw_all_again(self) -> None:
        """Rebuild what a sampler remembers, if a checkpoint could not hold that."""
        if self._pass and self._pass.drawn is not None and not self.is_endless:
            for number in range(self._pass.number + 1):
                batches = self._order.own_pass(number, number < self._sorted_passes)
                for _ in itertools.islice(batches, _MOST_SAMPLES):
                    pass

    def state_dict(self) -> dict[str, Any]:
        current = self._pass and {name: getattr(self._pass, name) for name in _Pass.__match_args__}
        return {"pass": current, "endless": self.is_endless, "sorted": self._sorted_passes}

    def load_state_dict(self, state: dict[str, Any], *, keeps_order: bool) -> None:
        self.is_endless |= state["endless"] and keeps_order
        self._sorted_passes = state["sorted"]
        if saved := state["pass"]:
            self._pass = _Pass(**saved) if keeps_order else _Pass(saved["number"], saved["first"])

    def _draw(self, new: _Pass) -> None:
        order = self._order
        order.rescan()
        self._sorted_passes = new.number + 1 if new.in_order else self._sorted_passes
        if order.is_plain:
            new.settings = order.settings(new.number)
            new.length = max(order.own_length(order.frozen(new.settings).batches()), 1)
            return
        batches = order.own_pass(new.number, new.in_order)
        most = 2 * self._built_length + _SLACK
        drawn = list(itertools.islice(batches, most))
        if len(drawn) == most and order.samples(grown := order.batches()) <= _MOST_SAMPLES:
            most = max(most, 2 * grown + _SLACK)
            drawn += itertools.islice(batches, most - len(drawn))
        try:
            new.drawn = None if len(drawn) == most else cloudpickle.dumps(drawn)
        except (TypeError, pickle.PicklingError):
            new.drawn = None
        if new.drawn is None:
            later = (order.own_pass(n, False) for n in itertools.count(new.number + 1))
            self._rest = itertools.chain(drawn, batches, itertools.chain.from_iterable(later))
            self.is_endless = True
        self._batches, new.length = drawn, len(drawn)

    def _again(self, current: _Pass) -> Iterator[Any]:
        if current.settings is not None:
            return self._order.frozen(current.settings).own_pass(current.number, current.in_order)
        if self._batches is None:
            assert current.drawn is not None, "a pass has one or the other"
            self._batches = pickle.loads(current.drawn)
        return iter(self._batches or ())
