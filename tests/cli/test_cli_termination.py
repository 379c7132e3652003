"""SIGTERM and SIGINT for a command that a script started with `&`, and so with SIGINT ignored."""

import contextlib
import json
import os
import shutil
import signal

import pytest
from test_following import Coordinator

from support import TRIALS, run
from support.disturbances import in_background
from support.histories import Written


def ignore_sigint():
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def test_sigint_stays_ignored(tmp_path):
    trial = Written()
    with (
        contextlib.closing(Coordinator(trial.save(tmp_path), trial)) as coordinator,
        in_background("log", tmp_path, "--follow", preexec_fn=ignore_sigint) as follower,
    ):
        assert any("opened" in line for line in follower.stdout)
        follower.send_signal(signal.SIGINT)
        coordinator.train(1.0)
        assert any("step 1" in line for line in follower.stdout)
        coordinator.close()
        follower.terminate()
        assert follower.wait() == -signal.SIGTERM


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        "run c.json --test",
        "chaos c.json",
        "replay trial",
        "export trial out.safetensors --at=3",
        "fork trial new --at=3",
    ],
)
def test_sigterm_leaves_no_temporary_folder(runtime, scene, tmp_path, tmp_path_factory, line):
    config = scene.config({"searcher.max_length": 4})
    run(runtime, scene.folder, config)
    for name in ("cued.py", "noisy.py"):
        shutil.copy(TRIALS / name, tmp_path)
    (tmp_path / "c.json").write_text(json.dumps(config.to_dict()))
    temp, before = tmp_path_factory.mktemp("temp"), set(tmp_path.iterdir())
    scene.hold(0)
    options = {"cwd": tmp_path, "env": os.environ | {"TMPDIR": str(temp)}}
    with in_background(*line.split(), preexec_fn=ignore_sigint, **options) as process:
        scene.held(0)
        process.send_signal(signal.SIGINT)
        process.terminate()
        scene.release(0)
        assert "Traceback" not in process.communicate()[1]
        assert process.returncode == -signal.SIGTERM
    assert not list(temp.glob("trialog*"))
    assert set(tmp_path.iterdir()) == before
