"""Steps of one batch on a trivial model, against a synced append and Ray Tune's step."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

from _figures import Effort, Figure, by_side, ratios
from _sides import CALLS, TRIALOG, TUNE, Job, in_turns, milliseconds_a_batch, sides

_APPEND = "append with fdatasync"
_TURN = 250
_RECORD = bytes(200)
_sync_data = getattr(os, "fdatasync", os.fsync)


def measure(effort: Effort, scratch: Path) -> Iterator[Figure]:
    pace: dict[str, list[float]] = {side: [] for side in (CALLS, *sides(effort.peers))}
    count, appends = _TURN if effort.quick else 8 * _TURN, []
    job = Job(net="trivial", batches=_TURN + count, step=1, stamp_every=_TURN, save_batches=0)
    for order in effort.orders(list(pace)):
        for side, run in in_turns(scratch, order, job).items():
            pace[side].append(milliseconds_a_batch(run.stamps(), _TURN))
        appends.append(_milliseconds_an_append(scratch / "appended", count))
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
