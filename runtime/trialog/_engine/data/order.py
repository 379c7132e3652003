"""Which samples make up each batch, as a function of its index."""

import copy
import itertools
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch
from torch.utils import data

from trialog._engine.seeding import Seeder
from trialog._engine.setup import EngineSetup
from trialog._errors import InvalidTrial

_CHUNK = 256
# A position has 32 bits: the pass in the low 20, and the chunk in the rest.
_PASSES = 1 << 20
_CHUNKS = 1 << 12
_MEMORYLESS = (
    data.BatchSampler,
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
)


class BatchOrder:
    """Draws from a loader's sampler without loading any data."""

    def __init__(
        self,
        loader: data.DataLoader[Any],
        seed: Seeder,
        setup: EngineSetup,
        shard: bool,
        length: int = 0,
    ) -> None:
        """`length` is the number of batches in a pass. It matters only with several passes."""
        ranks, self._scheme = setup.ranks, setup.scheme
        self._layers = layers_of(loader)
        self._sampler = self._layers[0]
        self._seed = seed
        shard &= not any(isinstance(each, data.DistributedSampler) for each in self._layers)
        self.rank, self.size = (ranks.rank, ranks.size) if shard else (0, 1)
        self._drops_last = bool(getattr(self._sampler, "drop_last", False))
        self._generators = generators_of(loader)
        self._memoryless = all(type(layer) in _MEMORYLESS for layer in self._layers)
        self._last_chunk = max(length - 1, 0) // _CHUNK

    def own_length(self, batches: int) -> int:
        """How many of a pass's batches this rank takes."""
        return batches // self.size if self._drops_last else -(-batches // self.size)

    def endless(self, start: int, pass_length: int, sorted_passes: int) -> Iterator[Any]:
        """Yield this rank's sample indices for batch `start` and all later ones, pass after pass.

        The first `sorted_passes` passes are in sorted order, for a curriculum.
        """
        # A sampler of the user's own may keep state, which drawing its earlier passes rebuilds.
        first, skip = divmod(start, pass_length) if self._memoryless else (0, start)
        passes = (self._own_pass(n, n < sorted_passes) for n in itertools.count(first))
        return itertools.islice(itertools.chain.from_iterable(passes), skip, None)

    def one_pass(self, number: int) -> Iterator[Any]:
        """Yield the sample indices of each batch of one pass, before any sharding."""
        self.reseed(number)
        batches = self._draw(self._sampler)
        # A lazy sampler draws random numbers as it goes. Reading it in seeded chunks makes it
        # independent of whatever runs between batches.
        for chunk_number in itertools.count(1):
            chunk = list(itertools.islice(batches, _CHUNK))
            yield from chunk
            if len(chunk) < _CHUNK:
                return
            self._seed_chunk(number, chunk_number)

    def reseed(self, number: int) -> None:
        """Seed the generators and call `set_epoch`, ready for the pass `number`."""
        self._seed_chunk(number, 0)
        for layer in self._layers:
            if hasattr(layer, "set_epoch"):
                layer.set_epoch(number)

    def _draw(self, sampler: Iterable[Any]) -> Iterator[Any]:
        """Iterate over a sampler.

        Indices wait in a chunk before they are used, so they are copied if the sampler may reuse
        its list.
        """
        copies = self._scheme.copies_indices and not self._memoryless
        return map(_copied, sampler) if copies else iter(sampler)

    def _seed_chunk(self, number: int, chunk: int) -> None:
        seed, position = self._seed, number + chunk * _PASSES
        wraps = position >= _PASSES * _CHUNKS
        # From pass 2**20 on, each chunk but the last has the same position as the next chunk of the
        # pass 2**20 earlier.
        overlaps = number >= _PASSES and chunk != self._last_chunk
        if (wraps or overlaps) and self._scheme.unique_chunk_seeds:
            seed = seed.branch(f"lap {number // _PASSES} {chunk // _CHUNKS}")
            position = number % _PASSES + chunk % _CHUNKS * _PASSES
        seed(position)
        for generator, own_seed in self._generators.items():
            generator.manual_seed(seed.private(position, own_seed))

    def _own_pass(self, number: int, in_order: bool) -> Iterator[Any]:
        """Yield this rank's batches of one pass.

        The ranks take batches in turn. A short last round is filled with the first batches of the
        pass, or is dropped under `drop_last`.
        """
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
        samples = sorted(self._draw(sampler.sampler))
        return list(data.BatchSampler(samples, sampler.batch_size, sampler.drop_last))


def _copied(indices: Any) -> Any:
    """Copy the mutable parts of `indices`. A hashable value, tensors aside, counts as immutable."""
    if type(indices) in (list, tuple):
        return type(indices)([each if type(each) is int else _copied(each) for each in indices])
    if isinstance(indices, tuple) and hasattr(indices, "_make"):
        return indices._make(map(_copied, indices))
    if type(indices) is dict:
        return {key: _copied(each) for key, each in indices.items()}
    if isinstance(indices, torch.Tensor):
        return indices.clone()
    return indices if isinstance(indices, Hashable) else copy.copy(indices)


def layers_of(loader: data.DataLoader[Any]) -> list[Any]:
    """The loader's batch sampler or sampler, followed by each sampler nested inside it."""
    layers = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
    while (inner := getattr(layers[-1], "sampler", None)) is not None:
        layers.append(inner)
    return layers


def generators_of(loader: data.DataLoader[Any]) -> dict[torch.Generator, int]:
    """The generators of a loader and of its samplers, each with its initial seed."""
    owned = [getattr(layer, "generator", None) for layer in (loader, *layers_of(loader))]
    return {each: each.initial_seed() for each in owned if isinstance(each, torch.Generator)}
