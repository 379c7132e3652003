"""Ways to disturb a real trial, and to watch its processes."""

import contextlib
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support import TRIALOG, TRIALS, events, noisy, wait_for


class Scene:
    """A folder for one trial of `cued.Cued`, and the cues that it obeys."""

    def __init__(self, path):
        self.cues = path / "cues"
        self.folder = path / "trial"
        self.cues.mkdir()

    def config(self, overrides=None, root=TRIALS):
        return noisy({"entrypoint": "cued:Cued", "data.cues": self.cues} | (overrides or {}), root)

    def cue(self, point, *statements):
        (self.cues / f"do-{point}").write_text("\n".join(statements))

    def unused_cues(self):
        return [script.name for script in self.cues.glob("do-*") if script.read_text()]

    def hold(self, point):
        (self.cues / f"hold-{point}").touch()

    def held(self, point):
        """Wait for the worker to arrive, and return its pid."""
        wait_for((self.cues / f"held-{point}").exists)
        return int((self.cues / f"held-{point}").read_text())

    def release(self, point):
        (self.cues / f"hold-{point}").unlink()

    def dawdle_from(self, point):
        """Hold the worker at a point and then slow it, so that it can be suspended mid-step."""
        self.cue(point, "self.pace = 0.4")
        self.hold(point)

    def preempt_at(self, runtime, point, config=None):
        self.dawdle_from(point)
        with ThreadPoolExecutor(1) as pool, runtime.open_trial(self.folder, config) as trial:
            outcome = pool.submit(trial.run)
            try:
                self.held(point)
                trial.preempt()
            finally:
                self.release(point)
            assert outcome.result().status == "preempted"
        return trial.state

    def failures(self):
        logged = events(self.folder, "WorkerLost", "WorkloadFailed", "CheckpointFailed")
        return [event.failure for event in logged]

    def create(self, runtime, overrides=None):
        """Make the trial without starting a worker, for `trialog resume` to run."""
        with runtime.open_trial(self.folder, self.config(overrides)):
            pass


@contextlib.contextmanager
def in_background(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*TRIALOG, *map(str, arguments)], **pipes | options) as process:
        try:
            yield process
        finally:
            process.kill()


def tree(pid):
    """A process and all its descendants, children first."""
    children = [child for child, parent in _parents().items() if parent == pid]
    return [*(each for child in children for each in tree(child)), pid]


def signal_all(pids, number=signal.SIGKILL):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def wait_until_gone(pids):
    wait_for(lambda: not _parents().keys() & set(pids), seconds=60)


def _parents():
    """Map the pid of each live process to its parent's. Zombies are left out."""
    found = {}
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            state, parent = (path / "stat").read_bytes().rpartition(b")")[2].split()[:2]
            if state != b"Z":
                found[int(path.name)] = int(parent)
    return found
