"""Useful work with the worker killed every 15 s and a checkpoint each second."""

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
    """The others get one round, whatever the effort, since a side takes half a minute."""
    kills, gap = (1, 5.0) if effort.quick else (2, 15.0)

    sample = finished(scratch, TRIALOG, evolve(_JOB, batches=100 if effort.quick else 1000))
    batches = 1.1 * kills * gap * _rate(sample)
    job = evolve(_JOB, batches=PERIOD * max(1, round(batches / PERIOD)))
    calm, struck = list[Run](), list[Run]()
    for runs, blows in effort.turns([(calm, 0), (struck, kills)]):
        with _under_fire(scratch, TRIALOG, job, blows, gap) as run:
            run.finish()
        runs.append(run)
    shares = [100 * _rate(b) / _rate(a) for a, b in zip(calm, struck, strict=True)]
    yield Figure("useful work, against an undisturbed run", shares, "%", at_least=90)
    survived = [len({stamp.pid for stamp in run.stamps()}) - 1 for run in struck]
    yield Figure("kills that it survived", survived, at_least=kills)
    yield Figure("digests that differ", [len(set(map(_digest, calm + struck))) - 1], at_most=0)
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
    """Each kill comes in the middle of a gap. Yields after the last, with the run going on."""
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
    """It stands for an undisturbed run, which would double the time that this takes."""
    firsts = {stamp.pid: stamp for stamp in reversed(run.stamps())}
    lasts = {stamp.pid: stamp for stamp in run.stamps()}
    batches = sum(lasts[pid].batches - firsts[pid].batches for pid in lasts)
    return batches / sum(lasts[pid].time - firsts[pid].time for pid in lasts)


def _digest(run: Run) -> str:
    command = [sys.executable, "-m", "trialog", "status", "--json", "runs/trial"]
    digest = json.loads(subprocess.check_output(command, cwd=run.folder))["digest"]
    assert digest, "the trial has no checkpoint"
    return digest
