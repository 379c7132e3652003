"""Useful work under kills: every 15 s with a checkpoint each second, and every 3 s with none."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from _figures import Effort, Figure
from _sides import BARE, ENDLESS, LIGHTNING, PERIOD, TRIALOG, Job, Run, finished, running, sides
from attrs import evolve

_JOB = Job(batches=ENDLESS, stamp_every=10, save_batches=0, save_seconds=1)
_RELAUNCHED = (BARE, LIGHTNING)


def measure(effort: Effort, scratch: Path) -> Iterator[Figure]:
    """Measure trialog in every round, but each other side once, since a run takes half a minute."""
    kills, gap = (1, 5.0) if effort.quick else (2, 15.0)

    sample = finished(scratch, TRIALOG, evolve(_JOB, batches=100 if effort.quick else 1000))
    often, by_default = 2 if effort.quick else 8, evolve(_JOB, save_seconds=0)
    for label, job, blows, seconds, target in (
        (" with default settings and a kill every 3 s", by_default, often, 3.0, 85),
        ("", _JOB, kills, gap, 90),
    ):
        periods = round(1.1 * blows * seconds * _rate(sample) / PERIOD)
        sized, calm, struck = evolve(job, batches=PERIOD * max(1, periods)), [], []
        for runs, count in effort.turns([(calm, 0), (struck, blows)]):
            with _under_fire(scratch, TRIALOG, sized, count, seconds) as run:
                run.finish()
            runs.append(run)
        shares = [100 * _rate(b) / _rate(a) for a, b in zip(calm, struck, strict=True)]
        yield Figure(
            f"useful work{label}, against an undisturbed run", shares, "%", at_least=target
        )
        survived = [len({stamp.pid for stamp in run.stamps()}) - 1 for run in struck]
        yield Figure(f"kills that it survived{label}", survived, at_least=blows)
        digests = set(map(_digest, calm + struck))
        yield Figure(f"digests that differ{label}", [len(digests) - 1], at_most=0)
    shares = [100 * _rate(run) / _rate_between_kills(run) for run in struck]
    yield Figure(f"useful work: {TRIALOG}", shares, "%")

    for side in sides(effort.peers) if effort.peers else []:
        if side != TRIALOG:
            with _under_fire(scratch, side, _JOB, kills, gap) as run:
                end = run.stamps()[0].time + kills * gap
                time.sleep(max(0, end - time.monotonic()))
            stamps = run.stamps()
            reached = max(stamp.batches for stamp in stamps if stamp.time <= end)
            share = 100 * reached / (kills * gap) / _rate_between_kills(run)
            yield Figure(f"useful work: {side}", [share], "%")


@contextlib.contextmanager
def _under_fire(scratch: Path, side: str, job: Job, kills: int, gap: float) -> Iterator[Run]:
    """Run a job, and kill its training process in the middle of each gap of `gap` seconds.

    The run is yielded after the last kill, while it is still going.
    """
    with contextlib.ExitStack() as stack:
        run = stack.enter_context(running(scratch, side, job))
        began, victim = run.first(lambda stamp: True).time, None
        for number in range(kills):
            time.sleep(max(0, began + (number + 0.5) * gap - time.monotonic()))
            latest = run.stamps()[-1]
            if latest.batches == job.batches or latest.pid == victim:
                break
            os.kill(victim := latest.pid, signal.SIGKILL)
            if side in _RELAUNCHED:
                run = stack.enter_context(running(scratch, side, job, again=run))
        yield run


def _rate(run: Run) -> float:
    first, *_, last = run.stamps()
    return (last.batches - first.batches) / (last.time - first.time)


def _rate_between_kills(run: Run) -> float:
    """Return the batches a second while a process was training.

    This stands in for an undisturbed run, which would double the time of the benchmark.
    """
    firsts = {stamp.pid: stamp for stamp in reversed(run.stamps())}
    lasts = {stamp.pid: stamp for stamp in run.stamps()}
    batches = sum(lasts[pid].batches - firsts[pid].batches for pid in lasts)
    return batches / sum(lasts[pid].time - firsts[pid].time for pid in lasts)


def _digest(run: Run) -> str:
    command = [sys.executable, "-m", "trialog", "status", "--json", "runs/trial"]
    digest = json.loads(subprocess.check_output(command, cwd=run.folder))["digest"]
    assert digest, "the trial has no checkpoint"
    return digest
