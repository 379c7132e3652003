"""A marked script against the same file under `python`, and the time to resume it late."""

import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from _figures import Effort, Figure, by_side, ratios
from _sides import PERIOD, SCRIPT, UNDER_PYTHON, Job, in_turns, milliseconds_a_batch

import trialog


def measure(effort: Effort, scratch: Path) -> Iterator[Figure]:
    pace: dict[str, list[float]] = {UNDER_PYTHON: [], SCRIPT: []}
    job = Job(batches=PERIOD + (100 if effort.quick else 3000))
    for order in effort.orders(list(pace)):
        for side, run in in_turns(scratch, order, job).items():
            pace[side].append(milliseconds_a_batch(run.stamps()))
    yield from by_side("MLP batch", pace, "ms")
    yield Figure("speed against python", ratios(pace[UNDER_PYTHON], pace[SCRIPT]), at_least=0.97)

    (code := scratch / "code").mkdir()
    shutil.copy(Path(__file__).parent / "_sides" / "long_script.py", code)
    far = 1000 if effort.quick else 1_000_000
    with trialog.sync.open_runtime(slots=["cpu"]) as runtime:
        for shape in ("one pass", "short epochs"):
            values = {"entrypoint": "long_script.py", "args": [shape], "scheduling_unit": 10_000}
            config = trialog.Config.from_dict(values, code)
            for batches in (10, far):
                with runtime.open_trial(scratch / f"{shape} {batches}", config) as trial:
                    trial.run(until=batches)
            seconds: dict[int, list[float]] = {10: [], far: []}
            for batches in effort.turns(list(seconds)):
                began = time.monotonic()
                with runtime.open_trial(scratch / f"{shape} {batches}") as trial:
                    trial.train(1)
                    seconds[batches].append(time.monotonic() - began)
            yield from by_side(
                f"{shape}, resume at batch", {f"{n:,}": it for n, it in seconds.items()}, "s"
            )
            more = [late - early for early, late in zip(*seconds.values(), strict=True)]
            yield Figure(f"{shape}, the later less the earlier", more, "s", at_most=2)
