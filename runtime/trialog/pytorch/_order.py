"""Which samples make up each batch, as a function of its index."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import data

from trialog._errors import InvalidTrial
from trialog.pytorch._ranks import Ranks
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

    def __init__(
        self, loader: data.DataLoader[Any], seed: Stream, ranks: Ranks, shard: bool
    ) -> None:
        self._layers = layers_of(loader)
        self._sampler = self._layers[0]
        self._seed = seed
        shard &= not any(isinstance(each, data.DistributedSampler) for each in self._layers)
        self.rank, self.size = (ranks.rank, ranks.size) if shard else (0, 1)
        self._drops_last = bool(getattr(self._sampler, "drop_last", False))
        self._generators = generators_of(loader)

    def own_length(self, batches: int) -> int:
        """This rank's share of a pass."""
        return batches // self.size if self._drops_last else -(-batches // self.size)

    def endless(self, start: int, pass_length: int, sorted_passes: int) -> Iterator[Any]:
        """This rank's indices for batch `start` and for all after it, pass after pass."""
        # A sampler of the user's own may keep state, which drawing its earlier passes rebuilds.
        memoryless = all(type(layer) in _MEMORYLESS for layer in self._layers)
        first, skip = divmod(start, pass_length) if memoryless else (0, start)
        passes = (self._own_pass(n, n < sorted_passes) for n in itertools.count(first))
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
            self._seed_all(number + (chunk_number << 20))

    def reseed(self, number: int) -> None:
        self._seed_all(number)
        for layer in self._layers:
            if hasattr(layer, "set_epoch"):
                layer.set_epoch(number)

    def _seed_all(self, position: int) -> None:
        self._seed(position)
        for generator, own_seed in self._generators.items():
            generator.manual_seed(self._seed.private(position, own_seed))

    def _own_pass(self, number: int, in_order: bool) -> Iterator[Any]:
        """Ranks take batches in turn. A last round that is short is filled from the first."""
        batches = iter(self._sorted_pass(number)) if in_order else self.one_pass(number)
        first = turn = list(itertools.islice(batches, self.size))
        if len(first) < (self.size if self._drops_last else 1):
            raise InvalidTrial(
                f"The training sampler gave no batch in its pass {number}. "
                "Its __iter__ must start afresh each time."
            )
        while len(turn) == self.size:
            yield turn[self.rank]
            turn = list(itertools.islice(batches, self.size))
        if turn and not self._drops_last:
            yield (turn + first * self.size)[self.rank]

    def _sorted_pass(self, number: int) -> list[Any]:
        sampler = self._sampler
        is_stock = type(sampler).__module__.startswith(("torch.", "torchdata."))
        if not (is_stock and isinstance(sampler, data.BatchSampler)):
            return sorted(self.one_pass(number))
        self.reseed(number)
        samples = sorted(sampler.sampler)
        return list(data.BatchSampler(samples, sampler.batch_size, sampler.drop_last))


def layers_of(loader: data.DataLoader[Any]) -> list[Any]:
    """What the loader draws from, then each sampler inside that."""
    layers = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
    while (inner := getattr(layers[-1], "sampler", None)) is not None:
        layers.append(inner)
    return layers


def generators_of(loader: data.DataLoader[Any]) -> dict[torch.Generator, int]:
    """Those of the loader and its samplers, each with the seed that its author gave it."""
    owned = [getattr(layer, "generator", None) for layer in (loader, *layers_of(loader))]
    return {each: each.initial_seed() for each in owned if isinstance(each, torch.Generator)}
