"""Batches from a stock DataLoader, each seeded by its index wherever it is fetched."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from trialog._core.lengths import Epochs
from trialog._errors import InvalidTrial
from trialog._failures import Reported, describe
from trialog.pytorch._order import Order
from trialog.pytorch._seeding import Seeds, Stream


class Batch(NamedTuple):
    indices: Any
    data: Any


class TrainingData:
    def __init__(self, loader: object, seeds: Seeds) -> None:
        self._loader = _require_indexed(loader)
        self._order = Order(self._loader, seeds.stream("order", host_only=True))
        self._fetch_seed = seeds.stream("fetch", host_only=True)
        self._indices: Iterator[Any] | None = None
        self._batches: Iterator[Batch] = iter(())
        self._until = 0
        self.length = len(self._loader)
        if self.length == 0:
            raise InvalidTrial(
                "The training loader is empty. Check the data set, and with drop_last that it "
                "holds one whole batch."
            )

    def fetch(self, batch_idx: int, epochs: Epochs) -> Batch:
        """Ask for consecutive batches. None is drawn before the first of its epoch is asked for."""
        if batch_idx >= self._until:
            if self._indices is None:
                self._indices = self._order.endless(batch_idx, self.length)
            self._until = epochs.start(epochs.containing(batch_idx) + 1)
            keys = zip(range(batch_idx, self._until), self._indices, strict=False)
            self._batches = _load(self._loader, keys, self._fetch_seed)
        return next(self._batches)


class ValidationData:
    """Gives the same batches every time."""

    def __init__(self, loader: Any, seeds: Seeds) -> None:
        if not isinstance(loader, DataLoader):
            raise InvalidTrial(
                f"build_validation_data_loader returned {type(loader).__name__}. "
                "Return a torch.utils.data.DataLoader."
            )
        self._loader = loader
        self._order = Order(loader, seeds.stream("validation order", host_only=True))
        self._fetch_seed = seeds.stream("validation fetch", host_only=True)

    def whole(self) -> DataLoader[Any]:
        self._order.reseed(0)
        return self._loader

    def batches(self) -> Iterator[Batch]:
        if not _is_indexed(self._loader):
            return map(Batch, itertools.repeat(None), self.whole())
        return _load(self._loader, enumerate(self._order.one_pass(0)), self._fetch_seed)


class _Fetcher(Dataset[Batch | Reported]):
    """The user's data set and collation, indexed by (position, sample indices)."""

    def __init__(self, loader: DataLoader[Any], seed: Stream) -> None:
        self._loader = loader
        self._seed = seed

    def __getitem__(self, key: tuple[int, Any]) -> Batch | Reported:
        position, indices = key
        dataset = self._loader.dataset
        self._seed(position)
        try:
            if self._loader.batch_sampler is None:
                samples = dataset[indices]
            elif fetch_many := getattr(dataset, "__getitems__", None):
                samples = fetch_many(indices)
            else:
                samples = [dataset[index] for index in indices]
            return Batch(indices, self._loader.collate_fn(samples))
        except (Exception, SystemExit) as error:
            # As a value, since torch would flatten an error from a loader child into a string.
            return Reported(describe(error, sample_indices=indices))

    def start_child(self, child: int) -> None:
        object.__setattr__(get_worker_info(), "dataset", self._loader.dataset)
        if self._loader.worker_init_fn:
            self._loader.worker_init_fn(child)


def _load(
    loader: DataLoader[Any], keys: Iterable[tuple[int, Any]], seed: Stream
) -> Iterator[Batch]:
    fetcher = _Fetcher(loader, seed)
    results: Iterable[Batch | Reported] = map(fetcher.__getitem__, keys)
    pin_memory = loader.pin_memory and torch.cuda.is_initialized()
    if loader.num_workers or pin_memory:
        results = DataLoader(
            fetcher,
            batch_size=None,
            sampler=keys,
            collate_fn=lambda fetched: fetched,
            num_workers=loader.num_workers,
            pin_memory=pin_memory,
            timeout=loader.timeout,
            worker_init_fn=fetcher.start_child,
            multiprocessing_context="fork" if loader.num_workers else None,
            generator=torch.Generator().manual_seed(seed.private(0, 0)),
            prefetch_factor=loader.prefetch_factor,
        )
    for result in results:
        if isinstance(result, Reported):
            raise result
        yield result


def _is_indexed(loader: DataLoader[Any]) -> bool:
    iterates_as_usual = type(loader).__iter__ is DataLoader.__iter__
    return iterates_as_usual and not isinstance(loader.dataset, IterableDataset)


def _require_indexed(loader: object) -> DataLoader[Any]:
    if not isinstance(loader, DataLoader):
        raise InvalidTrial(
            f"build_training_data_loader returned {type(loader).__name__}. "
            "Return a torch.utils.data.DataLoader."
        )
    if not _is_indexed(loader):
        raise InvalidTrial(
            "The training loader must draw from a data set with __getitem__, and must not define "
            "its own __iter__: trialog could not resume it."
        )
    try:
        len(loader)
    except TypeError:
        raise InvalidTrial(
            "The training loader has no length. Give its sampler a __len__: that is one epoch."
        ) from None
    return loader
