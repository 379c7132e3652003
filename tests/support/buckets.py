"""Helpers for the tests of trials in buckets."""

import contextlib
import os
import signal
import subprocess

import psutil
from click.testing import CliRunner

from support import TRIALOG
from trialog._cli import main
from trialog._store.bucket.index import chunks_of
from trialog._store.locating import folder_at


def command(*arguments, code=0):
    """Run a command that starts no worker in this process, and return all that it printed."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


@contextlib.contextmanager
def started(*arguments, cwd):
    with subprocess.Popen(
        [*TRIALOG, *map(str, arguments)], cwd=cwd, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as process:
        try:
            yield process
        finally:
            kill_tree(process)


def kill_tree(process):
    """Kill a command with its fork server and workers, as the loss of its machine would."""
    if process.poll() is None:
        os.kill(process.pid, signal.SIGSTOP)
        children = psutil.Process(process.pid).children(recursive=True)
        for each in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
        process.kill()
    process.wait()


def index(url):
    """The entry of each file that a trial's log lists."""
    folder = folder_at(url)
    folder.read_state()
    return folder._objects.files.accepted


def leftovers(url):
    """The chunks that nothing refers to, and the checkpoints that the log does not keep."""
    folder, entries = folder_at(url), index(url)
    used = {chunk for entry in entries.values() for chunk in chunks_of(entry)}
    kept = {f"checkpoints/{each.uuid}" for each in folder.read_state().checkpoints}
    stale = {path for path in entries if path.startswith("checkpoints/")} - kept
    return set(folder._bucket.names("data")) - used | stale
