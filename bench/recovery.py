"""From a SIGKILL of the worker to the next batch, against a cold start and Ray Tune."""

import os
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from _figures import Effort, Figure, by_side, ratios
from _sides import ENDLESS, TRIALOG, TUNE, Job, running


class Recovery(NamedTuple):
    """Times in milliseconds. `cold` counts from the launch, and the others from the kill."""

    cold: float
    restarted: float
    caught_up: float


def measure(effort: Effort, scratch: Path) -> Iterator[Figure]:
    job = Job(batches=ENDLESS, stamp_every=1)
    seen: dict[str, list[Recovery]] = {TRIALOG: [], TUNE: []} if effort.peers else {TRIALOG: []}
    for side in effort.turns(list(seen)):
        seen[side].append(start_and_kill(scratch, side, job))
    cold = [each.cold for each in seen[TRIALOG]]
    restarted = {side: [each.restarted for each in seen[side]] for side in seen}
    caught_up = {side: [each.caught_up for each in seen[side]] for side in seen}
    yield from by_side("kill to next batch", restarted, "ms")
    yield from by_side("kill to first new batch", caught_up, "ms")
    ours = restarted[TRIALOG]
    yield Figure("recovery, speed against a cold start", ratios(cold, ours), at_least=25)
    if effort.peers:
        yield Figure("recovery, speed against Ray Tune", ratios(restarted[TUNE], ours), at_least=40)


def start_and_kill(scratch: Path, side: str, job: Job) -> Recovery:
    with running(scratch, side, job) as run:
        first = run.first(lambda stamp: stamp.batches == 1)
        victim = run.first(lambda stamp: stamp.batches >= 2.5 * job.save_batches).pid
        killed = time.monotonic()
        os.kill(victim, signal.SIGKILL)
        restarted = run.first(lambda stamp: stamp.pid != victim)
        assert restarted.batches > 1, f"{side} did not go on from a checkpoint"
        reached = max(stamp.batches for stamp in run.stamps() if stamp.pid == victim)
        caught_up = run.first(lambda stamp: stamp.batches > reached)
    spans = first.time - run.launched, restarted.time - killed, caught_up.time - killed
    return Recovery(*(1000 * span for span in spans))
