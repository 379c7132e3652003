"""Reaching a failure by replay, early and late in a trial."""

import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from _figures import Effort, Figure, ratios
from _mlp import PERIOD, prepare, running, trial_command

_UNSAVED = PERIOD // 2


def measure(effort: Effort, scratch: Path) -> Iterator[Figure]:
    prepare(scratch)
    failures = {
        "early": PERIOD + _UNSAVED,
        "late": (3 if effort.quick else 100) * PERIOD + _UNSAVED,
    }
    for name, batch_idx in failures.items():
        fail = "--fault", f"raise@batch={batch_idx}", "--set", "max_restarts=0"
        command = trial_command(scratch, name, batches=1_000_000, stamp_every=1)
        (scratch / name).touch()
        subprocess.run([*command, *fail], cwd=scratch, capture_output=True, check=False)
    cold, repeated = [], []
    seconds: dict[str, list[float]] = {name: [] for name in failures}
    for name in effort.turns([*failures, "cold"]):
        if name == "cold":
            fresh = f"cold-{len(cold)}"
            command = trial_command(scratch, fresh, batches=1_000_000, stamp_every=1)
            cold.append(_reach(scratch, fresh, command, _UNSAVED)[0])
            continue
        (scratch / name).write_text("")
        command = [sys.executable, "-m", "trialog", "replay", f"runs/{name}"]
        elapsed, batches = _reach(scratch, name, command, failures[name])
        seconds[name].append(elapsed)
        repeated.append(batches)
    late = seconds["late"]
    yield Figure("batches repeated", repeated, at_most=_UNSAVED)
    yield Figure("to an early failure", seconds["early"], "s")
    yield Figure("to a late failure", late, "s")
    yield Figure("that over a cold start and as many batches", ratios(late, cold), at_most=1.25)


def _reach(scratch: Path, name: str, command: list[str], batches: int) -> tuple[float, int]:
    """The time until `batches` are behind the trial, and how many were trained on the way."""
    launched = time.monotonic()
    with running(scratch, name, command) as run:
        arrival = run.first(lambda stamp: stamp.batches == batches)
        return arrival.time - launched, sum(stamp.batches <= batches for stamp in run.stamps())
