"""Ten logged scalars in each batch of the MLP, against the batch."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from pathlib import Path

from _figures import Effort, Figure, ratios
from _mlp import prepare

KEYS = [f"metric {number}" for number in range(10)]


def measure(effort: Effort, scratch: Path) -> Iterator[Figure]:
    prepare(scratch)
    with contextlib.chdir(scratch):
        batch, logging = zip(*_rounds(effort), strict=True)
    yield Figure("a batch in the bare loop", batch, "us")
    yield Figure("logging ten tensors", logging, "us")
    yield Figure("logging over a batch", [100 * r for r in ratios(logging, batch)], "%", at_most=3)


def _rounds(effort: Effort) -> Iterator[tuple[float, float]]:
    """Yield the microseconds of a batch and of its logging, for each round.

    The logging is timed inside the training loop, where each batch has just filled the processor's
    caches with its own data.
    """
    import torch
    from _mlp.work import build_loader, build_model

    from trialog import metrics

    torch.set_num_threads(1)
    model, count = build_model(), 100 if effort.quick else 1000
    optimizer = torch.optim.AdamW(model.parameters())
    passes = itertools.chain.from_iterable(itertools.repeat(build_loader()))
    for number in range(1 + effort.rounds):  # The first is a warm-up.
        logging, began = 0.0, time.perf_counter()
        with metrics.aggregate():  # trialog also wraps each step in an aggregation.
            for images, labels in itertools.islice(passes, count):
                loss = torch.nn.functional.cross_entropy(model(images), labels)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                before = time.perf_counter()
                for key in KEYS:
                    metrics.log_scalar(key, loss, weight=32)
                logging += time.perf_counter() - before
        if number:
            yield 1e6 * (time.perf_counter() - began - logging) / count, 1e6 * logging / count
