"""Steps of one batch on a trivial model, against a synced append and Ray Tune's step."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

from _figures import Effort, Figure, by_side, ratios
from _sides import CALLS, PERIOD, TRIALOG, TUNE, Job, finished, milliseconds_a_batch, sides

_APPEND = "append with fdatasync"
_RECORD = bytes(200)
_sync_data = getattr(os, "fdatasync", os.fsync)


def measure(effort: Effort, scratch: Path) -> Iterator[Figure]:
    pace: dict[str, list[float]] = {side: [] for side in (_APPEND, CALLS, *sides(effort.peers))}
    for side in effort.turns(list(pace)):
        count = 100 if effort.quick else 500 if side == TUNE else 2000
        if side == _APPEND:
            pace[side].append(_milliseconds_an_append(scratch / "appended", count))
            continue
        job = Job(net="trivial", batches=PERIOD + count, step=1, save_batches=0)
        pace[side].append(milliseconds_a_batch(finished(scratch, side, job).stamps()))
    appends = pace.pop(_APPEND)
    yield Figure(f"an {_APPEND}", appends, "ms")
    yield from by_side("step of one batch", pace, "ms")
    yield Figure("train(1), over an append", ratios(pace[CALLS], appends), at_most=3)
    if effort.peers:
        called, scheduled = (ratios(pace[TUNE], pace[side]) for side in (CALLS, TRIALOG))
        yield Figure("train(1), rate against Ray Tune", called, at_least=3)
        yield Figure("scheduling_unit 1, rate against Ray Tune", scheduled, at_least=6)


def _milliseconds_an_append(path: Path, count: int) -> float:
    with path.open("ab", buffering=0) as file:
        began = time.monotonic()
        for _ in range(count):
            file.write(_RECORD)
            _sync_data(file.fileno())
        return 1000 * (time.monotonic() - began) / count
