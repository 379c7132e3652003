"""Lightning and transformers scripts under trialog and under `python`, and their exact resumes."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from _figures import Effort, Figure, by_side, ratios
from _sides import LIBRARIES, PERIOD, Job, in_turns, milliseconds_a_batch

import trialog

_SCRIPT = Path(__file__).parent / "_sides" / "resumed.py"
_STEPS = (3, 8, 13, 16, 21)
"""An epoch has 8."""


def measure(effort: Effort, scratch: Path) -> Iterator[Figure]:
    for library, sides in LIBRARIES.items():
        pace: dict[str, list[float]] = {side: [] for side in sides}
        job = Job(
            batches=PERIOD + (100 if effort.quick else 2000 if library == "Lightning" else 600)
        )
        for order in effort.orders(sides):
            for side, run in in_turns(scratch, order, job).items():
                pace[side].append(milliseconds_a_batch(run.stamps()))
        yield from by_side("batch", pace, "ms")
        yield Figure(f"{library}: speed against python", ratios(*pace.values()), at_least=0.97)
    steps = _STEPS[:1] if effort.quick else _STEPS
    for library in LIBRARIES:
        (folder := scratch / library).mkdir()
        shutil.copy(_SCRIPT, folder)
        name = f"{library}: exact resumes of {len(steps)}"
        yield Figure(f"{name}, its own", [_own(library, folder, steps)])
        yield Figure(f"{name}, trialog's", [_ours(library, folder, steps)], at_least=len(steps))


def _own(library: str, folder: Path, steps: tuple[int, ...]) -> int:
    def weights(*step: str) -> bytes:
        command = [sys.executable, _SCRIPT.name, library, *step]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return (folder / "final.pt").read_bytes()

    whole = weights()
    shutil.copytree(folder / "saved", folder / "first")
    exact = 0
    for step in steps:
        shutil.copytree(folder / "first", folder / "saved", dirs_exist_ok=True)
        exact += weights(str(step)) == whole
    return exact


def _ours(library: str, folder: Path, steps: tuple[int, ...]) -> int:
    config = trialog.Config.from_dict({"entrypoint": _SCRIPT.name, "args": [library]}, folder)

    def weights(name: str, *faults: str) -> bytes:
        (folder / "final.pt").unlink()
        for _ in range(len(faults) + 1):
            with runtime.open_trial(folder / name, config, faults=faults) as trial:
                trial.run()
        return (folder / "final.pt").read_bytes()

    with trialog.sync.open_runtime(slots=["cpu"]) as runtime:
        whole = weights("whole")
        return sum(weights(f"at {step}", f"preempt@batch={step}") == whole for step in steps)
