"""Training blocked by a checkpoint of 400 MB, against a plain copy and torch's ways to save."""

import itertools
import json
import shutil
import statistics
from collections.abc import Iterator
from pathlib import Path

from _figures import Effort, Figure, by_side, ratios
from _sides import TRIALOG, Job, finished, script_output

_FIRST = f"{TRIALOG}, first checkpoint"
_BATCHES_A_MEGABYTE = 5
"""Enough training between two checkpoints for the first to reach the disk."""


def measure(effort: Effort, scratch: Path) -> Iterator[Figure]:
    return stalls(effort, scratch, 20 if effort.quick else 400, "cpu")


def stalls(effort: Effort, scratch: Path, megabytes: int, device: str) -> Iterator[Figure]:
    period = _BATCHES_A_MEGABYTE * megabytes
    job = Job(
        batches=2 * period + 1,
        stamp_every=1,
        save_batches=period,
        ballast_megabytes=megabytes,
        device=device,
    )
    blocked: dict[str, list[float]] = {}
    for side in effort.turns([_under_trialog, _plain]):
        (folder := scratch / "stall").mkdir()
        for way, milliseconds in side(folder, job).items():
            blocked.setdefault(way, []).append(milliseconds)
        shutil.rmtree(folder)  # Otherwise its write-back to disk would slow the next side.
    yield from by_side("blocked by a checkpoint", blocked, "ms")
    for way, most in {"plain copy": 1.5, "torch.save": 0.25, "async_save": 0.25}.items():
        yield Figure(f"stall, over {way}", ratios(blocked[TRIALOG], blocked[way]), at_most=most)


def _under_trialog(scratch: Path, job: Job) -> dict[str, float]:
    """Return how many milliseconds longer than usual the batch after each checkpoint took."""
    stamps = finished(scratch, TRIALOG, job).stamps()
    gaps = {a.batches: 1000 * (b.time - a.time) for a, b in itertools.pairwise(stamps)}
    usual = statistics.median(gaps.values())
    return {TRIALOG: gaps[2 * job.save_batches] - usual, _FIRST: gaps[job.save_batches] - usual}


def _plain(scratch: Path, job: Job) -> dict[str, float]:
    return json.loads(script_output(scratch, "savers.py", job))
