"""Reaching a failure by replay, early and late in a trial."""

import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from _figures import Effort, Figure, ratios
from _sides import ENDLESS, PERIOD, TRIALOG, Job, Run, finished

_UNSAVED = PERIOD // 2


def measure(effort: Effort, scratch: Path) -> Iterator[Figure]:
    periods = {"early": 1, "late": 3 if effort.quick else 100}
    failed = {name: _fail(scratch, count * PERIOD) for name, count in periods.items()}
    seconds: dict[str, list[float]] = {"early": [], "late": [], "cold": []}
    repeated = []
    for name in effort.turns(list(seconds)):
        if name == "cold":
            run = finished(scratch, TRIALOG, Job(batches=_UNSAVED, stamp_every=1))
            seconds[name].append(run.stamps()[-1].time - run.launched)
            continue
        run, failure = failed[name], periods[name] * PERIOD + _UNSAVED
        known, launched = len(run.stamps()), time.monotonic()
        # Replay does not repeat an injected fault, so it exits with 1.
        _expect_exit_1(run, "replay")
        on_the_way = [stamp for stamp in run.stamps()[known:] if stamp.batches <= failure]
        seconds[name].append(on_the_way[-1].time - launched)
        repeated.append(len(on_the_way))
    yield Figure("batches repeated", repeated, at_most=_UNSAVED)
    yield Figure("to an early failure", seconds["early"], "s")
    yield Figure("to a late failure", seconds["late"], "s")
    slowdown = ratios(seconds["late"], seconds["cold"])
    yield Figure("that over a cold start and as many batches", slowdown, at_most=1.25)


def _fail(scratch: Path, saved: int) -> Run:
    run = finished(scratch, TRIALOG, Job(batches=saved, stamp_every=1))
    changes = "--set", f"searcher.max_length={ENDLESS}", "--set", "max_restarts=0"
    _expect_exit_1(run, "resume", *changes, "--fault", f"raise@batch={saved + _UNSAVED}")
    return run


def _expect_exit_1(run: Run, name: str, *options: str) -> None:
    command = [sys.executable, "-m", "trialog", name, "runs/trial", *options]
    result = subprocess.run(command, cwd=run.folder, capture_output=True, text=True, check=False)
    assert result.returncode == 1, result.stderr
