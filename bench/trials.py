"""The start of each further trial, against Ray Tune with and without the reuse of actors."""

from collections.abc import Iterator
from pathlib import Path

from _figures import Effort, Figure, by_side, ratios
from _sides import CALLS, TRIALOG, TUNE, Job, finished

_REUSING = f"{TUNE}, reusing actors"


def measure(effort: Effort, scratch: Path) -> Iterator[Figure]:
    plans = {TRIALOG: (CALLS, 21), TUNE: (TUNE, 3), _REUSING: (TUNE, 11)}
    gaps: dict[str, list[float]] = {name: [] for name in (plans if effort.peers else [TRIALOG])}
    for name in effort.turns(list(gaps)):
        side, count = plans[name]
        count = 2 if effort.quick else count
        job = Job(batches=1, step=1, save_batches=1, trials=count, reuse_actors=name == _REUSING)
        stamps = finished(scratch, side, job).stamps()
        assert len({stamp.pid for stamp in stamps}) == (1 if job.reuse_actors else count), stamps
        gaps[name].append(1000 * (stamps[-1].time - stamps[0].time) / (count - 1))
    yield from by_side("each further trial", gaps, "ms")
    if effort.peers:
        speed = ratios(gaps[TUNE], gaps[TRIALOG])
        yield Figure("further trial, speed against Ray Tune", speed, at_least=30)
