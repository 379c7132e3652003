"""From a SIGKILL of the worker to the next batch, against a cold start."""

import os
import signal
import time
from collections.abc import Iterator
from pathlib import Path

from _figures import Effort, Figure, ratios
from _mlp import PERIOD, prepare, running, trial_command

_KILL_AFTER = 2 * PERIOD + PERIOD // 2


def measure(effort: Effort, scratch: Path) -> Iterator[Figure]:
    prepare(scratch)
    rounds = [_start_and_kill(scratch, f"trial-{number}") for number in range(effort.rounds)]
    cold, restarted, caught_up = zip(*rounds, strict=True)
    yield Figure("cold start to the first batch", cold, "s")
    yield Figure("kill to the next batch", restarted, "s")
    yield Figure("kill to the first batch not trained before", caught_up, "s")
    yield Figure("cold start over kill to the next batch", ratios(cold, restarted), at_least=15)


def _start_and_kill(scratch: Path, name: str) -> tuple[float, float, float]:
    command = trial_command(scratch, name, batches=1_000_000, stamp_every=1)
    launched = time.monotonic()
    with running(scratch, name, command) as run:
        first = run.first(lambda stamp: stamp.batches == 1)
        victim = run.first(lambda stamp: stamp.batches == _KILL_AFTER).pid
        killed = time.monotonic()
        os.kill(victim, signal.SIGKILL)
        restarted = run.first(lambda stamp: stamp.pid != victim)
        reached = max(stamp.batches for stamp in run.stamps() if stamp.pid == victim)
        caught_up = run.first(lambda stamp: stamp.batches > reached)
    return first.time - launched, restarted.time - killed, caught_up.time - killed
