"""When senders run and how they fail. TensorBoard needs no client, and MLflow's is a stand-in."""

import json
import shutil
import signal
import subprocess
import sys

import pytest

import trialog
from support import events, noisy, results, run, wait_for
from support.buckets import command
from support.histories import Written
from support.trackers import (
    as_float32,
    board_points,
    board_texts,
    has_gone,
    logged_points,
    senders,
)
from trialog import testing
from trialog._coordinator import tracking
from trialog._coordinator.tracking import TrialTracking
from trialog._inspect import following
from trialog._inspect.history import trial_folder
from trialog._tracking import delivery
from trialog._tracking.on_request import send_trial

BOARD = {"track": "tensorboard"}


def is_up_to_date(folder):
    return board_points(folder) == as_float32(logged_points(folder))


@pytest.fixture
def client(tmp_path, monkeypatch):
    """Give the source of a module that senders import in place of MLflow."""

    def install(source):
        (tmp_path / "clients").mkdir()
        (tmp_path / "clients" / "mlflow.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path / "clients")

    return install


def test_rows_arrive_live_and_once_through_kills(runtime, tmp_path, undisturbed):
    faults = ["kill-worker@batch=6", "kill-worker@batch=21"]
    with runtime.open_trial(tmp_path, noisy(BOARD), faults=faults) as trial:
        trial.run(12)
        wait_for(lambda: is_up_to_date(tmp_path))
        (sender,) = senders(tmp_path)
        sender.kill()
        trial.run(24)
        wait_for(lambda: is_up_to_date(tmp_path))
        shutil.rmtree(tmp_path / "output")
        trial.run()
    assert is_up_to_date(tmp_path)
    assert not senders(tmp_path)
    assert results(tmp_path) == undisturbed
    assert board_texts(tmp_path, "status")[-1] == "completed"
    (config,) = board_texts(tmp_path, "config")
    assert json.loads(config)["hyperparameters"] == {"global_batch_size": 4}


def test_an_idle_trial_has_no_sender(runtime, tmp_path, monkeypatch):
    monkeypatch.setattr(tracking, "_LINGER_SECONDS", 0)
    with runtime.open_trial(tmp_path, noisy(BOARD)) as trial:
        for _ in range(2):
            trial.train(4)
            trial.pause()
            wait_for(lambda: is_up_to_date(tmp_path) and not senders(tmp_path))


def test_a_fork_is_its_own_run_and_side_runs_send_nothing(runtime, tmp_path, monkeypatch):
    parent, fork, tracked = tmp_path / "parent", tmp_path / "fork", []
    run(runtime, parent, noisy(BOARD), until=8)
    with monkeypatch.context() as patch:
        patch.setattr(TrialTracking, "__init__", lambda *_: tracked.append(1))
        runtime.fork(parent, fork, at=4)

        async def scheduler(simulated):
            async with simulated.open_trial("trial", noisy(BOARD)) as trial:
                await trial.run()

        testing.simulate(scheduler, seed=0)
    assert not tracked
    shutil.copytree(parent / "output", fork / "output", dirs_exist_ok=True)  # As for a script.
    run(runtime, fork, until=12)
    assert is_up_to_date(fork)
    assert is_up_to_date(parent)


def test_a_trial_that_has_ended_is_sent_when_the_key_is_added(runtime, tmp_path):
    run(runtime, tmp_path, noisy({"searcher.max_length": 4}))
    run(runtime, tmp_path, overrides=BOARD)
    assert board_points(tmp_path) == as_float32(logged_points(tmp_path)) != []


def test_a_client_that_hangs_holds_up_only_the_close_and_briefly(
    runtime, tmp_path, client, monkeypatch, caplog
):
    client("import time; time.sleep(600)")
    monkeypatch.setattr(tracking, "_CLOSING_SECONDS", 0.2)
    folder = tmp_path / "my trial"
    with runtime.open_trial(folder, noisy({"track": "mlflow"})) as trial:
        assert trial.run().status == "completed"
        (sender,) = wait_for(lambda: senders(folder))
    assert has_gone(sender)
    assert f"trialog metrics '{folder}' --track mlflow" in caplog.text


def test_a_client_that_stays_silent_is_given_up(tmp_path, client):
    client("import time, trialog._tracking.child as it; it._STUCK_SECONDS = 0; time.sleep(600)")
    folder = Written().step({"loss": [1.0]}).save(tmp_path / "trial")
    assert "did not answer" in command("metrics", folder, "--track=mlflow", code=1)


def test_a_client_that_fails_is_tried_again_and_shows_no_credential(
    runtime, tmp_path, client, monkeypatch, caplog, capfd
):
    client(
        "import os, sys\n"
        "open(os.environ['TRIES'], 'a').write('x')\n"
        "print(os.environ['TOKEN'], file=sys.stderr)\n"
        "raise PermissionError(os.environ['TOKEN'])"
    )
    monkeypatch.setattr(delivery, "_FIRST_PAUSE", 0.01)
    folder, tries = tmp_path / "trial", tmp_path / "tries"
    env = {"TOKEN": "hunter2", "TRIES": str(tries)}
    with runtime.open_trial(folder, noisy({"track": ["mlflow", "tensorboard"]}), env=env) as trial:
        trial.train(4)
        wait_for(lambda: tries.exists() and len(tries.read_text()) >= 2)
    assert is_up_to_date(folder)
    first, last = caplog.messages
    assert "will be tried again. The client raised PermissionError" in first
    assert "To send the rest" in last
    assert "hunter2" not in caplog.text + "".join(capfd.readouterr())
    assert not any(b"hunter2" in it.read_bytes() for it in folder.rglob("*") if it.is_file())


def test_a_missing_client_is_refused_before_anything_is_logged(runtime, tmp_path, monkeypatch):
    run(runtime, tmp_path / "old", noisy(), until=4)
    before = events(tmp_path / "old")
    monkeypatch.setitem(sys.modules, "mlflow", None)
    for name in ("old", "new"):
        with pytest.raises(trialog.ConfigError, match=r"pip install 'trialog\[mlflow\]'"):
            run(runtime, tmp_path / name, noisy({"track": "mlflow"}))
    assert events(tmp_path / "old") == before
    assert not (tmp_path / "new").exists()
    assert "trialog[mlflow]" in command("metrics", tmp_path / "old", "--track=mlflow", code=2)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_a_sender_ends_with_the_process_that_started_it(tmp_path, number):
    folder = Written().step({"loss": [1.0]}).save(tmp_path / "trial")
    (tmp_path / "mlflow.py").write_text("import time; open('begun', 'w'); time.sleep(600)")
    line = [sys.executable, "-m", "trialog", "metrics", folder, "--track=mlflow"]

    def hear_ctrl_c():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(line, cwd=tmp_path, stderr=subprocess.PIPE, preexec_fn=hear_ctrl_c) as it:
        wait_for((tmp_path / "begun").exists)
        (sender,) = senders(folder, pid=it.pid)
        it.send_signal(number)
        assert b"Traceback" not in it.stderr.read()
    wait_for(lambda: has_gone(sender))


def test_two_validations_after_one_batch_each_give_their_metrics(tmp_path):
    trial = Written().step({"loss": [1.0]}).validate({"m": 1}).validate({"m": 2, "other": 3})
    command("metrics", trial.save(tmp_path), "--track=tensorboard")
    expected = [("training/loss", 1, 1), ("validation/m", 1, 1), ("validation/other", 1, 3)]
    assert board_points(tmp_path) == expected


@pytest.mark.parametrize(
    ("option", "words"), [("--json", "only one of"), ("--kind=batch", "validations and steps")]
)
def test_options_that_do_not_go_with_a_tracker(tmp_path, option, words):
    assert words in command("metrics", tmp_path, "--track=tensorboard", option, code=2)


def test_a_sender_that_waited_for_another_takes_none_of_its_rows_back(
    runtime, tmp_path, monkeypatch
):
    run(runtime, tmp_path, noisy(BOARD))
    early = list(following.transitions(folder := trial_folder(tmp_path)))[:5]
    monkeypatch.setattr(following, "transitions", lambda _: early)  # The log has grown since.
    send_trial(folder, ["tensorboard"], follow=False)
    assert is_up_to_date(tmp_path)
