"""The noisy trial, running statements that a test leaves for it at named points."""

import ctypes
import errno
import os
import resource
import signal
import stat
import threading
import time
from pathlib import Path

import torch
from noisy import Noisy

import trialog
from trialog import pytorch


class Cued(Noisy):
    """On each arrival at a point, it runs and removes the first line of the file `do-POINT`.

    The points are a batch's index, `build`, `load`, `shutdown`, and `validation-N`, `save-N` and
    `saved-N` after N batches. Noisy's own cues work at all of them, and the file `always-POINT` is
    run by every rank on every arrival.
    """

    @property
    def pace(self):
        """The seconds to sleep at each point. It is not saved, and so ends with its worker."""
        return float(os.environ.get("CUED_PACE", 0))

    @pace.setter
    def pace(self, seconds):
        os.environ["CUED_PACE"] = str(seconds)

    def __init__(self, context):
        super().__init__(context)
        self.obey_cues("build")

    def build_callbacks(self):
        return {"points": Points(self)}

    def obey_cues(self, point):
        time.sleep(self.pace)
        script = Path(self.data.get("cues", "no cues"), f"do-{point}")
        if script.exists() and script.read_text():
            statement, _, rest = script.read_text().partition("\n")
            script.write_text(rest)
            exec(statement, globals() | {"self": self})
        if (always := script.with_name(f"always-{point}")).exists():
            exec(always.read_text(), globals() | {"self": self})
        super().obey_cues(point)


class Points(pytorch.PyTorchCallback):
    def __init__(self, trial):
        self.trial = trial
        self.saving = None

    def batches(self):
        try:
            return self.trial.context.current_train_batch() + 1
        except trialog.TrialogError:
            return 0

    def on_checkpoint_load_start(self, checkpoint):
        self.trial.obey_cues("load")

    def on_validation_end(self, metrics):
        self.trial.obey_cues(f"validation-{self.batches()}")

    def on_checkpoint_save_start(self, checkpoint):
        self.saving = self.batches()
        self.trial.obey_cues(f"save-{self.saving}")

    def on_checkpoint_write_end(self, checkpoint_dir):
        self.trial.obey_cues(f"saved-{self.saving}")

    def on_trial_shutdown(self):
        self.trial.obey_cues("shutdown")


def die(number=signal.SIGKILL):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.kill(os.getpid(), number)


def loop_forever():
    while True:
        time.sleep(0.01)


def hold_the_gil(seconds):
    ctypes.PyDLL(None).sleep(seconds)


def kill_a_loader_child():
    children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
    os.kill(int(children[-1]), signal.SIGKILL)
    loop_forever()


def limit_file_size(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def fail_with(name):
    number = getattr(errno, name)
    raise OSError(number, os.strerror(number))


def before_sync(of, action):
    """Call `action` whenever this process is about to sync a "file" or a "folder"."""
    sync = os.fsync

    def replacement(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode) == (of == "folder"):
            action()
        sync(descriptor)

    os.fsync = replacement


def before_writing(action):
    """Call `action(file)` on the thread that writes a checkpoint, just before it writes."""
    save = torch.save

    def replacement(state, file):
        action(file)
        save(state, file)

    torch.save = replacement


writer_may_go = threading.Event()
