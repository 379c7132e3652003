"""Which samples make up each batch, as a function of its index."""

import copy
import itertools
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data

from trialog._engine.seeding import Seeder
from trialog._engine.setup import EngineSetup
from trialog._errors import InvalidTrial
from trialog.pytorch import samplers

_CHUNK = 256
# A position has 32 bits: the pass in the low 20, and the chunk in the rest.
_PASSES = 1 << 20
_CHUNKS = 1 << 12
_PLAIN = (data.BatchSampler, data.SequentialSampler, data.RandomSampler, data.DistributedSampler)
"""Samplers whose order follows from a few numbers."""
_MEMORYLESS = (*_PLAIN, data.SubsetRandomSampler, data.WeightedRandomSampler)
_NUMBERS = (int, np.integer, type(None))
_DATA_SETS = ("data_source", "dataset")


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
        self._loader, self._seed = loader, seed
        self.draw_from(layers_of(loader), generators_of(loader))
        shard &= not is_sharded(self.layers)
        self.rank, self.size = (ranks.rank, ranks.size) if shard else (0, 1)
        self._last_chunk = max(length - 1, 0) // _CHUNK

    def draw_from(self, layers: list[Any], generators: dict[torch.Generator, int]) -> None:
        """Use these samplers, outermost first, and their generators with a seed for each."""
        self.layers, self._sampler, self._generators = layers, layers[0], generators
        self._drops_last = bool(getattr(self._sampler, "drop_last", False))
        self._memoryless = all(type(layer) in _MEMORYLESS for layer in layers)
        self.is_plain = all(type(layer) in _PLAIN for layer in layers)

    def rescan(self) -> None:
        """Look at the loader's samplers again, since a hook may have replaced one."""
        generators = {each: self._generators.get(each, 0) for each in generators_of(self._loader)}
        self.draw_from(layers_of(self._loader), generators)

    def batches(self) -> int:
        """How many batches the sampler says that a pass has."""
        return len(self._sampler)

    def samples(self, batches: int) -> int:
        """About how many indices there are in this many batches."""
        size = getattr(self._sampler, "batch_size", None)
        return batches * (size if type(size) is int else 1)

    def settings(self, number: int) -> list[dict[str, Any]]:
        """All that the pass `number` of plain samplers follows from, as plain values."""
        self.reseed(number)
        found = []
        for layer in self.layers:
            attributes = vars(layer)
            found.append(
                {
                    "class": type(layer).__name__,
                    "numbers": {k: it for k, it in attributes.items() if isinstance(it, _NUMBERS)},
                    "sizes": {k: len(attributes[k]) for k in _DATA_SETS if k in attributes},
                    "seed": self._generators.get(attributes.get("generator")),
                }
            )
        return found

    def frozen(self, settings: list[dict[str, Any]]) -> "BatchOrder":
        """An order with samplers of its own, which are made from `settings`."""
        layers = [object.__new__(getattr(data, each["class"])) for each in settings]
        generators = {}
        for layer, inner, saved in zip(layers, [*layers[1:], None], settings, strict=True):
            sizes = {name: range(size) for name, size in saved["sizes"].items()}
            vars(layer).update(saved["numbers"], **sizes, sampler=inner)
            if saved["seed"] is not None:
                layer.generator = torch.Generator()
                generators[layer.generator] = saved["seed"]
        order = copy.copy(self)
        order.draw_from(layers, generators)
        return order

    def own_length(self, batches: int) -> int:
        """How many of a pass's batches this rank takes."""
        return batches // self.size if self._drops_last else -(-batches // self.size)

    def endless(self, start: int, pass_length: int, sorted_passes: int) -> Iterator[Any]:
        """Yield this rank's sample indices for batch `start` and all later ones, pass after pass.

        The first `sorted_passes` passes are in sorted order, for a curriculum.
        """
        # A sampler of the user's own may keep state, which drawing its earlier passes rebuilds.
        first, skip = divmod(start, pass_length) if self._memoryless else (0, start)
        passes = (self.own_pass(n, n < sorted_passes) for n in itertools.count(first))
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
        for layer in self.layers:
            if hasattr(layer, "set_epoch"):
                layer.set_epoch(number)

    def _draw(self, sampler: Iterable[Any]) -> Iterator[Any]:
        """Iterate over a sampler.

        Indices wait in a chunk before they are used, so they are copied if the sampler may reuse
        its list.
        """
        copies = self._scheme.copies_indices and not self._memoryless
        return map(copied, sampler) if copies else iter(sampler)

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

    def own_pass(self, number: int, in_order: bool) -> Iterator[Any]:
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
        if any(isinstance(each, samplers.RepeatSampler) for each in self.layers):
            raise InvalidTrial(
                "curriculum_epochs cannot sort a sampler that never ends. Remove the sampler that "
                "repeats: trialog repeats the data itself."
            )
        sampler = self._sampler
        is_stock = type(sampler).__module__.startswith(("torch.", "torchdata."))
        if not (is_stock and isinstance(sampler, data.BatchSampler)):
            return sorted(self.one_pass(number))
        self.reseed(number)
        samples = sorted(self._draw(sampler.sampler))
        return list(data.BatchSampler(samples, sampler.batch_size, sampler.drop_last))


def copied(indices: Any) -> Any:
    """Copy the mutable parts of `indices`. A hashable value, tensors aside, counts as immutable."""
    if type(indices) in (list, tuple):
        return type(indices)([each if type(each) is int else copied(each) for each in indices])
    if isinstance(indices, tuple) and hasattr(indices, "_make"):
        return indices._make(map(copied, indices))
    if type(indices) is dict:
        return {key: copied(each) for key, each in indices.items()}
    if isinstance(indices, torch.Tensor):
        return indices.clone()
    return indices if isinstance(indices, Hashable) else copy.copy(indices)


def layers_of(loader: data.DataLoader[Any]) -> list[Any]:
    """The loader's batch sampler or sampler, followed by each sampler nested inside it."""
    layers = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
    while (inner := getattr(layers[-1], "sampler", None)) is not None:
        layers.append(inner)
    return layers


def is_sharded(layers: list[Any]) -> bool:
    """Whether one of a loader's samplers gives each rank its own share."""
    sharding = data.DistributedSampler, samplers.DistributedSampler
    return any(isinstance(each, sharding) for each in layers)


def generators_of(loader: data.DataLoader[Any]) -> dict[torch.Generator, int]:
    """The generators of a loader and of its samplers, each with its initial seed."""
    owned = [getattr(layer, "generator", None) for layer in (loader, *layers_of(loader))]
    return {each: each.initial_seed() for each in owned if isinstance(each, torch.Generator)}
