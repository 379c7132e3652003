"""A file that cannot be read now, or has not arrived yet, never counts as gone. No torch runs."""

import contextlib
import errno
import itertools
import os
import shutil
import subprocess

import pytest

import trialog
from support import CHECKOUT, TRIALOG
from trialog._store.disk import Disk
from trialog._store.folder import Folder
from trialog._store.repair import repair

RECORDED = CHECKOUT / "tests" / "formats" / "1"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(RECORDED, tmp_path / "trial")


def touch(runtime, folder, config=None):
    with runtime.open_trial(folder, config) as trial:
        return trial.state


def saved(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.glob("checkpoints/*/*")}


@contextlib.contextmanager
def failing_once(monkeypatch, folder, number):
    """Make the `number`th stat or listing under the folder fail. Yield the paths asked about."""
    looks = []

    def flaky(call):
        def look(path, *arguments, **options):
            if str(path).startswith(str(folder)):
                looks.append(path)
                if len(looks) == number:
                    raise OSError(errno.EIO, os.strerror(errno.EIO), str(path))
            return call(path, *arguments, **options)

        return look

    with monkeypatch.context() as patch:
        for name in ("stat", "lstat", "listdir", "scandir"):
            patch.setattr(os, name, flaky(getattr(os, name)))
        yield looks


@pytest.mark.parametrize("action", ["open", "repair", "read"])
def test_no_one_failed_look_costs_a_trial_anything(runtime, folder, tmp_path, monkeypatch, action):
    (created,) = (each for each in trialog.read(folder).events() if each.type == "TrialForked")
    project = shutil.copytree(folder / "code" / created.code, tmp_path / "project")
    config, before = trialog.Config.from_dict(created.config, project), touch(runtime, folder)
    actions = {
        "open": lambda: touch(runtime, folder, config),
        "repair": lambda: repair(Folder(Disk(), folder), 0.0),
        "read": lambda: trialog.read(folder).state,
    }
    refusals = 0
    for number in itertools.count(1):
        with failing_once(monkeypatch, folder, number) as looks:
            try:
                actions[action]()
            except trialog.TrialogError as error:
                assert "Input/output error" in str(error)
                refusals += 1
        assert touch(runtime, folder) == before, looks[number - 1]
        assert saved(folder) == saved(RECORDED)
        if len(looks) < number:
            break
    assert refusals > 0


@pytest.mark.parametrize("look", ["open", "repair"])
def test_a_checkpoint_that_turns_up_is_listed_again(runtime, folder, look):
    before = touch(runtime, folder)
    shutil.rmtree(folder / "checkpoints")
    (folder / "checkpoints" / before.checkpoints[0].uuid).mkdir(parents=True)
    for _ in range(2):
        touch(runtime, folder) if look == "open" else repair(Folder(Disk(), folder), 0.0)
        assert trialog.read(folder).state.checkpoints == ()
    assert before.checkpoints[0].path.exists()
    shutil.copytree(RECORDED / "checkpoints", folder / "checkpoints", dirs_exist_ok=True)
    assert touch(runtime, folder) == before
    assert saved(folder) == saved(RECORDED)


def test_a_checkpoint_of_format_1_that_is_half_copied_is_not_deleted(runtime, folder):
    before = touch(runtime, folder)
    os.truncate(before.checkpoints[-1].path / "state.pt", 1000)
    for _ in range(2):
        assert touch(runtime, folder).checkpoints == before.checkpoints[:-1]
    assert before.checkpoints[-1].path.exists()


FORBIDDEN = [
    ("logs/worker.log", 0o400, "resume"),
    (f"checkpoints/{min(RECORDED.glob('checkpoints/*')).name}/state.pt", 0o000, "resume"),
    (".", 0o400, "status"),
    (".", 0o400, "resume"),
    (".", 0o500, "resume"),
    ("checkpoints", 0o000, "resume"),
    ("checkpoints", 0o000, "verify"),
]


@pytest.mark.parametrize(("name", "mode", "command"), FORBIDDEN)
def test_a_forbidden_folder_gets_a_message(folder, name, mode, command):
    if command == "resume":
        pytest.importorskip("torch")
    as_any_user = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]
    line = [*(as_any_user if os.geteuid() == 0 else ()), *TRIALOG, command, folder]
    (folder / "logs").mkdir()
    (folder / "logs" / "worker.log").touch()
    (folder / name).chmod(mode)
    try:
        done = subprocess.run(line, capture_output=True, text=True)
    finally:
        (folder / name).chmod(0o700)
    assert done.returncode in (1, 2)
    assert done.stderr.startswith("Error: Cannot") and "Permission denied" in done.stderr
    assert saved(folder) == saved(RECORDED)
