"""Which samples make up each batch, as a function of its index."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import data

from trialog._errors import InvalidTrial
from trialog.pytorch._seeding import Stream

_CHUNK = 256
_MEMORYLESS = (
    data.BatchSampler,
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
)


class Order:
    """Draws from a loader's sampler without loading any data."""

    def __init__(self, loader: data.DataLoader[Any], seed: Stream) -> None:
        self._sampler: Any = (
            loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        )
        self._seed = seed
        self._layers: list[Any] = [self._sampler]
        while (inner := getattr(self._layers[-1], "sampler", None)) is not None:
            self._layers.append(inner)
        owned = [getattr(layer, "generator", None) for layer in (loader, *self._layers)]
        self._generators = {
            generator: generator.initial_seed()
            for generator in owned
            if isinstance(generator, torch.Generator)
        }

    def endless(self, start: int, pass_length: int) -> Iterator[Any]:
        """The indices of batch `start` and of all after it, pass after pass."""
        # A sampler of the user's own may keep state, which drawing its earlier passes rebuilds.
        memoryless = all(type(layer) in _MEMORYLESS for layer in self._layers)
        first, skip = divmod(start, pass_length) if memoryless else (0, start)
        passes = map(self._nonempty_pass, itertools.count(first))
        return itertools.islice(itertools.chain.from_iterable(passes), skip, None)

    def one_pass(self, number: int) -> Iterator[Any]:
        self.reseed(number)
        batches = iter(self._sampler)
        # A lazy sampler draws as it goes. In seeded chunks, it cannot tell what ran in between.
        for chunk_number in itertools.count(1):
            chunk = list(itertools.islice(batches, _CHUNK))
            yield from chunk
            if len(chunk) < _CHUNK:
                return
            self._seed(number + (chunk_number << 20))

    def reseed(self, number: int) -> None:
        self._seed(number)
        for generator, own_seed in self._generators.items():
            generator.manual_seed(self._seed.private(number, own_seed))
        for layer in self._layers:
            if hasattr(layer, "set_epoch"):
                layer.set_epoch(number)

    def _nonempty_pass(self, number: int) -> Iterator[Any]:
        empty = True
        for indices in self.one_pass(number):
            empty = False
            yield indices
        if empty:
            raise InvalidTrial(
                f"The training sampler gave no batch in its pass {number}. "
                "Its __iter__ must start afresh each time."
            )
