"""What the tests of replay share: a doomed trial, replay on a shared runtime, and a terminal."""

import contextlib
import os
import pty
import re
import select
import shlex
import shutil
from unittest import mock

import click
import trio

import trialog
from support import TRIALS, run
from trialog import _blocking
from trialog._cli import main, running
from trialog._replay import exports
from trialog._replay import replay as replaying

SAMPLES = [52, 53, 54, 55]

_DOOMED = {
    "entrypoint": "doomed.py:Doomed",
    "searcher": {"max_length": 16},
    "scheduling_unit": 4,
    "min_checkpoint_period": 8,
    "max_restarts": 0,
    "resources": {"threads": 1},
}


def doomed(project, doom="", overrides=None):
    """A config for a copy of the doomed trial, which the test may then edit."""
    shutil.copy(TRIALS / "doomed.py", project)
    return trialog.Config.from_dict(_DOOMED, project, {"data.doom": doom, **(overrides or {})})


def run_doomed(runtime, project, doom="", overrides=None, **options):
    folder = project / "runs" / "doomed"
    with contextlib.suppress(trialog.TrialFailed):
        run(runtime, folder, doomed(project, doom, overrides), **options)
    return folder


def edit(project, old="FIXED = False", new="FIXED = True"):
    source = project / "doomed.py"
    assert old in source.read_text()
    source.write_text(source.read_text().replace(old, new))


@contextlib.contextmanager
def _borrowing(runtime):
    """Make code that would start a runtime use this one, which saves importing torch again."""

    @contextlib.asynccontextmanager
    async def borrowed(*_, **__):
        yield runtime._coordinator

    block_on = runtime._portal.call
    with (
        mock.patch.object(trio, "run", block_on),
        mock.patch.object(_blocking, "block_on", block_on),
        mock.patch.object(replaying, "open_coordinator", borrowed),
        mock.patch.object(exports, "open_coordinator", borrowed),
        mock.patch.multiple(running, open_coordinator=borrowed, Preemption=mock.DEFAULT),
    ):
        yield


def replay(runtime, folder, **wishes):
    with _borrowing(runtime):
        return trialog.replay(folder, **wishes)


def load_weights(runtime, folder, at):
    with _borrowing(runtime):
        return trialog.load_weights(folder, at)


def command(runtime, line):
    """Run a line of shell that begins with `trialog` in this process, and return its exit code."""
    _, name, *arguments = shlex.split(line, comments=True)
    try:
        with _borrowing(runtime):
            main.get_command(click.Context(main), name).main(arguments)
    except SystemExit as ending:
        return ending.code


def trained(capsys):
    """Return the batches that replays have trained since the last call."""
    return [int(each) for each in re.findall(r"training (\d+)", capsys.readouterr().err)]


class Terminal:
    """The user's side of a pseudo-terminal. `device` is the program's."""

    def __init__(self):
        self._screen, self.device = pty.openpty()
        self._unread = b""

    def until(self, text):
        """Wait for `text` to appear, and return what the screen showed before it."""
        while text.encode() not in self._unread:
            assert select.select([self._screen], [], [], 45)[0], self._unread.decode()
            self._unread += os.read(self._screen, 1 << 16)
        before, _, self._unread = self._unread.partition(text.encode())
        return before.decode()

    def type(self, keys):
        os.write(self._screen, keys.encode())

    def ask(self, line):
        """Type a line at pdb's prompt, and return the answer."""
        self.type(f"{line}\n")
        self.until("\n")  # Before this, the echo of a long line may draw the prompt again.
        return self.until("(Pdb) ").strip()

    def clear(self):
        while select.select([self._screen], [], [], 0)[0]:
            os.read(self._screen, 1 << 16)
        self._unread = b""

    def close(self):
        os.close(self._screen)
        os.close(self.device)
