"""Which folders may be opened, by how many writers, and how a damaged checkpoint is detected."""

import contextlib
import errno
import fcntl
import os
import signal
import subprocess
import sys

import pytest

import trialog
from support import noisy
from trialog import ConfigError, LogCorrupted, TrialLocked
from trialog._store.checkpoints import damage, write_file
from trialog._store.disk import Disk
from trialog._store.folder import Folder
from trialog._store.lock import Lock, is_locked
from trialog._store.log import create_log
from trialog_wire.events import Recorded, TrialCreated, TrialOpened

WRITER = """
import os, pathlib, sys
import trialog
from trialog._store.lock import Lock
try:
    Lock(pathlib.Path(sys.argv[1]), "It")
except trialog.TrialLocked:
    print("refused", flush=True)
else:
    if os.fork():  # The child outlives a kill of its parent, as a host's forks may.
        print("locked", flush=True)
    sys.stdin.read()
"""


@contextlib.contextmanager
def other_writer(folder):
    command = [sys.executable, "-c", WRITER, folder / "trial.lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield process, process.stdout.readline().decode().strip()


def touch(runtime, folder, config=None):
    with runtime.open_trial(folder, config) as trial:
        return trial.state


def contents(folder):
    paths = (path for path in folder.rglob("*") if path.name != "trial.lock")
    return {path: path.is_file() and path.read_bytes() for path in paths}


def test_a_live_writer_keeps_others_out_and_a_killed_one_does_not(runtime, tmp_path):
    touch(runtime, tmp_path, noisy())
    before = contents(tmp_path)
    with other_writer(tmp_path) as (process, outcome):
        assert outcome == "locked" and is_locked(tmp_path / "trial.lock")
        with pytest.raises(TrialLocked, match=r"in use by another process\. Wait"):
            touch(runtime, tmp_path)
        assert trialog.read(tmp_path).state.status == "paused"
        assert contents(tmp_path) == before
        process.send_signal(signal.SIGKILL)
        process.wait()
        assert not is_locked(tmp_path / "trial.lock")
        assert touch(runtime, tmp_path).status == "paused"


def test_neither_a_second_opening_nor_a_reader_in_this_process_loses_the_lock(runtime, tmp_path):
    folder, alias = tmp_path / "trial", tmp_path / "alias"
    alias.symlink_to(folder)
    with runtime.open_trial(folder, noisy()):
        with pytest.raises(TrialLocked, match="already open in this program"):
            touch(runtime, alias)
        assert trialog.read(alias).state.steps_completed == 0
        with other_writer(folder) as (_, outcome):
            assert outcome == "refused"
    with other_writer(folder) as (_, outcome):
        assert outcome == "locked"


def test_a_loosened_lock_keeps_out_this_process_and_notices_another(tmp_path):
    lock = Lock(tmp_path / "trial.lock", "It")
    lock.unlock()
    with pytest.raises(TrialLocked, match="this program"):
        Lock(tmp_path / "trial.lock", "It")
    with other_writer(tmp_path), pytest.raises(TrialLocked, match="another process"):
        lock.reacquire()
    lock.release()


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK], ids=errno.errorcode.get)
def test_a_file_system_without_locks_is_refused(runtime, tmp_path, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patch:
        patch.setattr(fcntl, "fcntl", refuse)
        with pytest.raises(ConfigError, match=f"{os.strerror(code)}.*POSIX locks"):
            touch(runtime, tmp_path, noisy())
    assert not (tmp_path / "events.log").exists()
    assert touch(runtime, tmp_path, noisy()).status == "paused"


FOREIGN = {
    "notes.txt": "holds other files, such as notes.txt. Choose a new or empty folder",
    "scratch/notes.txt": "holds other files, such as scratch",
    "checkpoints/model.pt": "holds other files, such as checkpoints",
    "events.log": "is not a trialog log",
}


@pytest.mark.parametrize(("name", "message"), FOREIGN.items(), ids=FOREIGN)
def test_a_foreign_folder_is_refused_and_left_as_it_is(runtime, tmp_path, name, message):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(ConfigError, match=message):
        touch(runtime, tmp_path, noisy())
    assert contents(tmp_path) == before


def test_a_file_is_not_taken_for_a_folder(runtime, tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(ConfigError, match=r"Not a directory\. Name a folder"):
        touch(runtime, tmp_path / "file", noisy())


@pytest.mark.parametrize(("name", "cause"), [(".", "has no events.log"), ("x", "does not exist")])
def test_where_there_is_no_trial_none_is_read_or_made(runtime, tmp_path, name, cause):
    with pytest.raises(ConfigError, match=cause):
        touch(runtime, tmp_path / name)
    with pytest.raises(ConfigError, match=cause):
        trialog.read(tmp_path / name)
    assert not contents(tmp_path)


def test_a_creation_that_was_cut_short_starts_again(runtime, tmp_path):
    rubbish = b"\xff" * 100
    (tmp_path / "trial.lock").touch()
    (tmp_path / "scratch").mkdir()
    for name in ("events.log.new", "scratch/half"):
        (tmp_path / name).write_bytes(rubbish)
    assert touch(runtime, tmp_path, noisy()).status == "paused"
    assert not any(rubbish in (content or b"") for content in contents(tmp_path).values())


def test_opening_sweeps_what_was_never_committed_but_not_the_users_files(runtime, tmp_path):
    touch(runtime, tmp_path, noisy())
    for name in ("scratch/launch", f"checkpoints/{'a' * 32}", "checkpoints/mine"):
        (tmp_path / name).mkdir(parents=True)
    touch(runtime, tmp_path)
    assert not (tmp_path / "scratch" / "launch").exists()
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["mine"]


LEAST = {"entrypoint": "a:B", "searcher": {"max_length": 1}}


@pytest.mark.parametrize(
    ("events", "error", "message"),
    [
        ([], LogCorrupted, "has lost its events"),
        ([Recorded("key", 1)], ConfigError, "is not a trial's log"),
        ([TrialCreated("id", {"searcher": 1}, "code")], ConfigError, "cannot read. Upgrade"),
        ([TrialCreated("id", LEAST, "code", seeding_scheme=2)], ConfigError, "newer trialog"),
        ([TrialCreated("id", LEAST, "code", engine_scheme=3)], ConfigError, "newer trialog"),
        ([TrialCreated("id", LEAST, "code"), TrialOpened(3, "", "")], ConfigError, "newer trialog"),
    ],
)
def test_a_log_that_holds_no_usable_trial_says_why(runtime, tmp_path, events, error, message):
    create_log(Disk(), tmp_path / "events.log", bytes(16), events)
    with pytest.raises(error, match=message):
        touch(runtime, tmp_path)
    with pytest.raises(error, match=message):
        _ = trialog.read(tmp_path).state


@pytest.mark.parametrize("name", ["..", "/", "", f"{'a' * 32}/.."])
def test_a_name_in_a_log_cannot_lead_out_of_the_folder(tmp_path, name):
    with pytest.raises(LogCorrupted, match="not an id"):
        Folder(Disk(), tmp_path).checkpoint(name)


def test_a_checkpoint_is_damaged_by_any_change_to_any_of_its_files(tmp_path):
    files = {name: write_file(tmp_path / name, lambda out: out.write(b"state")) for name in "ab"}
    assert damage(Disk(), tmp_path, files) is None
    for content in (b"", b"stat", b"statd", b"state\0"):
        (tmp_path / "b").write_bytes(content)
        assert damage(Disk(), tmp_path, files) == "b does not match its hash"
    (tmp_path / "b").unlink()
    assert damage(Disk(), tmp_path, files) == "b is missing"
    assert damage(Disk(), tmp_path / "gone", files) == "a is missing"
