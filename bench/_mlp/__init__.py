"""The benchmarks' trial, from the side that times it and imports no torch."""

import contextlib
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

WORK = Path(__file__).with_name("work.py")
PERIOD = 100
_PATIENCE = 300


class Stamp(NamedTuple):
    """A process had trained this many batches at this time of the monotonic clock."""

    pid: int
    batches: int
    time: float


def prepare(scratch: Path) -> None:
    """Save the digits as arrays, so that no timing includes the import of scikit-learn."""
    import numpy as np
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    np.savez(scratch / "digits.npz", images=(images / 16).astype("float32"), labels=labels)


def trial_command(scratch: Path, name: str, batches: int, stamp_every: int) -> list[str]:
    config = {
        "entrypoint": f"{WORK}:Mlp",
        "data": {"stamps": name, "stamp_every": stamp_every},
        "searcher": {"max_length": batches},
        "min_checkpoint_period": PERIOD,
        "resources": {"threads": 1},
    }
    (scratch / f"{name}.json").write_text(json.dumps(config))
    return [sys.executable, "-m", "trialog", "run", f"{name}.json", "--device", "cpu"]


def bare_command(name: str, batches: int, stamp_every: int) -> list[str]:
    return [sys.executable, str(WORK), name, str(batches), str(stamp_every)]


class Run:
    def __init__(self, process: subprocess.Popen[bytes], stamps: Path, output: Path) -> None:
        self._process = process
        self._stamps = stamps
        self._output = output

    def finish(self) -> list[Stamp]:
        if self._process.wait(_PATIENCE):
            raise self._failure()
        return self.stamps()

    def first(self, wanted: Callable[[Stamp], bool]) -> Stamp:
        """Stamps carry their own times, so the polling adds nothing to a figure."""
        deadline = time.monotonic() + _PATIENCE
        while not (found := next(filter(wanted, self.stamps()), None)):
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise self._failure()
            time.sleep(0.02)
        return found

    def stamps(self) -> list[Stamp]:
        whole_lines = self._stamps.read_text().split("\n")[:-1]
        return [Stamp(int(a), int(b), float(c)) for a, b, c in map(str.split, whole_lines)]

    def _failure(self) -> RuntimeError:
        return RuntimeError(f"{self._process.args} did not get there:\n{self._output.read_text()}")


@contextlib.contextmanager
def running(scratch: Path, name: str, command: list[str]) -> Iterator[Run]:
    stamps, output = scratch / name, scratch / f"{name}.out"
    stamps.touch()
    with (
        output.open("wb") as file,
        subprocess.Popen(command, cwd=scratch, stdout=file, stderr=file) as process,
    ):
        try:
            yield Run(process, stamps, output)
        finally:
            process.terminate()
