"""The lock outlasts what the host does, and the log is safe where it does not. No torch runs."""

import contextlib
import os
import shutil
import subprocess
import sys

import pytest

import trialog
from support import CHECKOUT
from trialog import StorageError, TrialLocked
from trialog._store import lock
from trialog._store.disk import Disk
from trialog._store.log import LogReader, LogWriter, create_log
from trialog_wire.events import Recorded

OPEN = """
import sys, trialog
try:
    with trialog.sync.open_runtime(1) as runtime, runtime.open_trial(sys.argv[1]):
        print("opened")
except trialog.TrialLocked:
    print("refused")
"""
OLD_LOCK = "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'w'), fcntl.LOCK_EX | fcntl.LOCK_NB)"


def python(script, *arguments):
    return subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True)


def test_the_lock_outlasts_a_copy_of_the_folder_and_a_fork_of_the_host(runtime, tmp_path):
    folder = shutil.copytree(CHECKOUT / "tests" / "formats" / "1", tmp_path / "trial")
    with runtime.open_trial(folder):
        shutil.copytree(folder, tmp_path / "backup")
        subprocess.run(["true"], preexec_fn=lambda: None, check=True)
        assert python(OPEN, folder).stdout == b"refused\n"
        assert b"BlockingIOError" in python(OLD_LOCK, folder / "trial.lock").stderr
    assert python(OPEN, folder).stdout == b"opened\n"


@pytest.fixture
def path(tmp_path):
    create_log(Disk(), tmp_path / "events.log", bytes(16), [Recorded("first", 0)])
    return tmp_path / "events.log"


@contextlib.contextmanager
def writer_of(path, name="lock", recover=True):
    """Yield a writer of the log that holds the lock file `name`.

    Two writers with different lock files imitate one that lost its lock and one that then took it.
    """
    taken = Disk().lock(path.with_name(name), "The log")
    with contextlib.closing(LogWriter(Disk(), path, taken, repr)) as writer:
        if recover:
            writer.recover()
        yield writer


def tell(writer, key):
    writer.append(Recorded(key, 0), 0.0)
    writer.sync()
    writer.seal(0.0)


def keys(path):
    return [event.key for event in LogReader(Disk(), path).read()]


def test_a_writer_that_was_overtaken_stops_and_harms_nothing(path):
    with writer_of(path) as first, writer_of(path, "another") as second:
        tell(second, "a")
        with pytest.raises(TrialLocked, match="Another process changed"):
            tell(first, "b")
        tell(second, "c")
    assert keys(path) == ["first", "a", "c"]


def test_a_writer_does_not_cut_off_what_another_wrote_while_it_read(path):
    with writer_of(path) as first, writer_of(path, "another", recover=False) as second:
        tell(first, "a")
        with pytest.raises(TrialLocked):
            second.recover()
        tell(first, "b")
    assert keys(path) == ["first", "a", "b"]


def test_a_lock_whose_file_was_removed_is_taken_again(path):
    with writer_of(path) as writer:
        path.with_name("lock").unlink()
        tell(writer, "a")
        assert b"BlockingIOError" in python(OLD_LOCK, path.with_name("lock")).stderr


def test_a_lock_whose_lease_ran_out_is_taken_again(path):
    with writer_of(path) as writer:
        lock._set(writer._lock._descriptor, held=False)
        tell(writer, "a")
        assert b"BlockingIOError" in python(OLD_LOCK, path.with_name("lock")).stderr


def test_a_journal_that_was_deleted_keeps_its_decisions(tmp_path):
    journal = tmp_path / "journal"
    with trialog.sync.open_runtime(1, journal=journal) as runtime:
        runtime.record("a", 1)
        journal.unlink()
        with pytest.raises(StorageError):
            runtime.record("b", 2)
    with trialog.sync.open_runtime(1, journal=journal) as runtime:
        assert runtime.records == {"a": 1}


def replace_with_a_copy(path):
    shutil.copy(path, path.with_name("copy")).replace(path)


def overwrite_in_place(path):
    path.write_bytes(path.read_bytes().replace(b"unsynced", b"UNSYNCED"))


CHANGES = {
    "replaced": (replace_with_a_copy, StorageError),
    "deleted": (os.unlink, StorageError),
    "cut": (lambda path: os.truncate(path, 100), TrialLocked),
    "overwritten": (overwrite_in_place, TrialLocked),
}


@pytest.mark.parametrize(("change", "error"), CHANGES.values(), ids=CHANGES)
def test_nothing_counts_as_synced_in_a_log_that_has_changed(path, change, error):
    with writer_of(path) as writer:
        writer.append(Recorded("unsynced", 0), 0.0)
        change(path)
        after = path.exists() and path.read_bytes()
        with pytest.raises(error, match=r"events\.log"):
            writer.sync()
        with pytest.raises(trialog.TrialogError):
            tell(writer, "more")
        assert writer.synced == 1
    assert (path.exists() and path.read_bytes()) == after
