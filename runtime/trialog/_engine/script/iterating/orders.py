"""The order of one pass over a loader, in a form that a checkpoint holds at little cost."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data

from trialog._engine.data.order import copied
from trialog._engine.seeding import Seeder

_MOST_SAMPLES = 1 << 23
_CHUNK = 256
_SLACK = 256

Order = tuple[Any, ...]
"""A name and values: `("plain", samples, seed, batch size, batches)`, `("even", flat indices, batch
size, batches)`, `("listed", batches' indices, batches)` or `("lazy", None)`."""

LAZY: Order = ("lazy", None)


def draw(loader: data.DataLoader[Any], seed: Seeder) -> Order:
    """Draw a pass from the loader's sampler, unless that may never end."""
    sampler: Any = _sampler_of(loader)
    inner, size = (sampler.sampler, sampler.batch_size) if _batches(sampler) else (sampler, None)
    seed(0)
    if type(inner) is data.SequentialSampler:
        return "plain", len(inner), None, size, len(sampler)
    is_shuffle = type(inner) is data.RandomSampler and not inner.replacement
    if is_shuffle and len(inner) == len(inner.data_source):
        number = torch.empty((), dtype=torch.int64, device="cpu").random_(generator=inner.generator)
        return "plain", len(inner), number.item(), size, len(sampler)
    if type(inner).__module__.startswith("torchdata.") and getattr(inner, "generator", None):
        # No checkpoint looks into torchdata's objects, so this one's state must not matter.
        inner.generator.manual_seed(seed.private(0, 0))
    try:
        length = len(sampler)
    except (TypeError, NotImplementedError, OverflowError):
        return LAZY
    if length * (size or 1) > _MOST_SAMPLES:
        return LAZY
    drawn = list(map(copied, itertools.islice(sampler, 2 * length + _SLACK)))
    if len(drawn) == 2 * length + _SLACK:
        return LAZY
    flat = list(itertools.chain.from_iterable(drawn)) if size else []
    if size and set(map(type, flat)) == {int}:
        return "even", np.array(flat, np.int64), size, len(drawn)
    return "listed", drawn, len(drawn)


def indices_from(order: Order, start: int, loader: Any, seed: Seeder) -> Iterator[Any]:
    """The sample indices of each batch from `start` on. A lazy sampler is drawn up to there now."""
    match order:
        case "plain", samples, None, size, count:
            return _sliced(torch.arange(samples, device="cpu").numpy(), size, start, count)
        case "plain", samples, number, size, count:
            generator = torch.Generator().manual_seed(number)
            shuffled = torch.randperm(samples, generator=generator, device="cpu")
            return _sliced(shuffled.numpy(), size, start, count)
        case "even", flat, size, count:
            return _sliced(flat, size, start, count)
        case "listed", drawn, _:
            return map(copied, drawn[start:])
    indices = _in_seeded_chunks(_sampler_of(loader), seed)
    next(itertools.islice(indices, start, start), None)
    return indices


def _sampler_of(loader: data.DataLoader[Any]) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def _batches(sampler: object) -> bool:
    """Whether a sampler only groups the indices of another, as torch's and torchdata's do."""
    is_stock = type(sampler).__module__.startswith(("torch.", "torchdata."))
    return is_stock and isinstance(sampler, data.BatchSampler)


def _sliced(flat: Any, size: int | None, start: int, count: int) -> Iterator[Any]:
    if size is None:
        return map(int, flat[start:count])
    return (flat[at : at + size].tolist() for at in range(start * size, count * size, size))


def _in_seeded_chunks(sampler: Any, seed: Seeder) -> Iterator[Any]:
    """Draw in seeded chunks, so that what runs between two batches has no say in the order."""
    seed(1)
    indices = map(copied, sampler)
    for number in itertools.count(2):
        chunk = list(itertools.islice(indices, _CHUNK))
        yield from chunk
        if len(chunk) < _CHUNK:
            return
        seed(number)
