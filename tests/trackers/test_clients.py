"""The real clients of MLflow and W&B, with their local stores, in a network namespace."""

import contextlib
import json
import math
import random
import signal
import sys

import psutil
import pytest

from support import CHECKOUT, NOISY, TRIALS, results, wait_for
from support.histories import HOSTILE, Written
from support.trackers import (
    ALL,
    Lab,
    as_float32,
    board_points,
    has_gone,
    logged_points,
    points_of_wandb,
    senders,
    wandb_values,
)
from trialog_wire import events


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path)


def write_config(lab, **changes):
    (lab.path / "noisy.py").write_text((TRIALS / "noisy.py").read_text())
    (lab.path / "config.json").write_text(json.dumps(NOISY | changes))
    return lab.path / "config.json", lab.path / "trial"


def assert_exact(lab, folder):
    expected = logged_points(folder)
    assert lab.query("select status from runs") == [("FINISHED",)]
    assert lab.mlflow_points() == expected
    assert lab.wandb_points() == expected
    assert board_points(folder) == as_float32(expected)


def test_a_trial_that_goes_on_stays_one_run_with_each_step_once(lab):
    trial, folder = Written({"data.note": HOSTILE + "\udcff"}), lab.path / "trial"
    trial.step({"loss": [0.1, 0.3]}).validate({"m": 1 / 3, "text": "left out"})
    lab.cli("metrics", trial.save(folder), *ALL)
    assert lab.query("select status from runs") == [("KILLED",)]

    trial.amend({"max_restarts": 0})
    trial.step({"loss": [math.nan], "a@1": [1], "a#1": [True], "../x/": [2]})
    trial.log(events.TrialHalted("completed"))
    # Other times would keep MLflow from seeing for itself that a step came twice.
    lab.cli("metrics", trial.save(folder, range(9, 9 + len(trial.events))), *ALL)

    usual = [("training/loss", 2, 0.3), ("training/loss", 3, "nan"), ("validation/m", 2, 1 / 3)]
    odd = [("training/../x/", 3, 2), ("training/a#1", 3, 1), ("training/a@1", 3, 1)]
    assert lab.wandb_points() == odd + usual
    assert [each[:2] for each in board_points(folder)] == [each[:2] for each in odd + usual]
    assert lab.mlflow_points()[3:] == usual
    assert len({key for key, _, _ in lab.mlflow_points()[:3]}) == 3

    assert lab.query("select name, status from runs") == [("trial", "FINISHED")]
    params, tags = (dict(lab.query(f"select key, value from {it}")) for it in ("params", "tags"))
    assert (params["max_restarts"], tags["amended.max_restarts"]) == ("5", "0")
    assert params["data.note"] == HOSTILE + "\\udcff"
    records = list(lab.wandb_records())
    config = wandb_values(item for each in records for item in each.config.update)
    assert (config["max_restarts"], config["hyperparameters"]) == (0, {"global_batch_size": 4})
    summary = wandb_values(item for each in records for item in each.summary.update)
    assert summary["status"] == "completed"


@pytest.mark.slow
def test_a_trial_killed_five_times_has_the_logs_rows_in_each_tracker(lab, undisturbed):
    cues = lab.path / "cues"
    cues.mkdir()
    config, folder = write_config(lab, entrypoint="cued:Cued", data={"cues": str(cues)})
    (lab.path / "cued.py").write_text((TRIALS / "cued.py").read_text())
    for batch in (5, 10, 17, 21, 27):
        (cues / f"do-{batch}").write_text(
            f"Path({str(cues)!r}, 'at-{batch}').touch(); time.sleep(600)"
        )
        with lab.started("run", config, "--dir", folder, *ALL) as process:
            wait_for((cues / f"at-{batch}").exists)
            wait_for((lab.path / "mlflow.db").exists)
            wait_for(lambda: lab.mlflow_points() == logged_points(folder))
            children = psutil.Process(process.pid).children(recursive=True)
            assert len(senders(folder, pid=process.pid)) == 3
        for child in children:
            wait_for(lambda child=child: has_gone(child))
    assert "may not have" not in lab.cli("resume", folder, "--fault=kill-worker@batch=29")
    assert_exact(lab, folder)
    assert results(folder)["digest"] == undisturbed["digest"]


@pytest.mark.slow
def test_senders_may_be_killed_at_any_moment(lab):
    trial, rng = Written(), random.Random(0)
    for step in range(3000):
        trial.step({f"m{each}": [step + each / 7] for each in range(10)})
    trial.log(events.TrialHalted("completed"))
    folder = trial.save(lab.path / "trial")

    def kill_after(seconds, tracker, process):
        if process.poll() is not None:
            return True
        for sender in senders(folder, tracker, process.pid):
            with contextlib.suppress(psutil.NoSuchProcess):
                if sum(sender.cpu_times()[:2]) >= seconds:
                    sender.kill()
                    return True
        return False

    for tracker, longest in {"mlflow": 5, "wandb": 2, "tensorboard": 1}.items():
        for _ in range(2):
            with lab.started("metrics", folder, f"--track={tracker}") as process:
                for seconds in (rng.uniform(0.4, 1) * longest for _ in range(4)):
                    wait_for(lambda how=(seconds, tracker, process): kill_after(*how))
    lab.cli("metrics", folder, *ALL)
    assert_exact(lab, folder)


@pytest.mark.slow
def test_a_tracker_that_is_down_stops_no_training_and_catches_up(lab):
    config, folder = write_config(lab)
    lab.env["MLFLOW_TRACKING_URI"] = "http://me:hunter2@127.0.0.1:9"
    said = lab.cli("run", config, "--dir", folder, *ALL)
    assert f"trialog metrics {folder} --track mlflow" in said
    assert "hunter2" not in said
    assert "ConnectionRefusedError" in lab.cli("metrics", folder, "--track=mlflow", code=1)

    del lab.env["MLFLOW_TRACKING_URI"]
    lab.env["MLFLOW_EXPERIMENT_NAME"] = "it's mine"
    lab.cli("metrics", folder, "--track=mlflow", "--follow")
    assert_exact(lab, folder)
    assert lab.query("select e.name from runs join experiments e using (experiment_id)") == [
        ("it's mine",)
    ]

    lab.cli("fork", folder, lab.path / "fork", "--at=12", "--set=hyperparameters.unused=1")
    lab.cli("replay", folder, "--from=4", "--to=8")
    lab.cli("run", config, "--test", *ALL)
    assert_exact(lab, folder)
    lab.cli("resume", lab.path / "fork")
    assert sorted(lab.query("select name from runs")) == [("fork",), ("trial",)]
    assert len(list(lab.path.glob("wandb/offline-run-*"))) == 2


@pytest.mark.slow
def test_following_sends_a_trial_that_another_process_runs(lab):
    config, folder = write_config(lab, searcher={"metric": "error", "max_length": 10**6})
    with lab.started("run", config, "--dir", folder, "--set=scheduling_unit=12") as training:
        wait_for(lambda: (folder / "events.log").exists() and logged_points(folder))
        with lab.started("metrics", folder, "--track=tensorboard", "--follow") as following:
            wait_for(lambda: board_points(folder))
            assert "Another process" in lab.cli("metrics", folder, "--track=tensorboard", code=1)
            training.send_signal(signal.SIGTERM)
            assert (training.wait(), following.wait()) == (75, 0)
    assert board_points(folder) == as_float32(logged_points(folder))


@pytest.mark.slow
def test_wandb_online_sends_only_the_rows_that_its_server_lacks(lab):
    program = sys.executable, CHECKOUT / "tests" / "support" / "wandb_server.py"
    trial, folder, stored = Written(), lab.path / "trial", lab.path / "history.jsonl"
    lab.env |= {"WANDB_MODE": "online", "WANDB_API_KEY": "0" * 40, "NETRC": str(lab.path / "netrc")}
    trial.step({"loss": [0.5]})
    for loss in (0.25, 0.125):
        trial.validate({"m": loss}).step({"loss": [loss]})
        lab.cli("metrics", trial.save(folder), "--track=wandb", program=program)
    lines = stored.read_text().splitlines(keepends=True)
    stored.write_text("".join(lines[:-2]))  # As if a sender was killed before these arrived.
    (lab.path / "refuse").touch()
    assert "3 of 5 rows" in lab.cli("metrics", folder, "--track=wandb", program=program, code=1)
    (lab.path / "refuse").unlink()
    lab.cli("metrics", folder, "--track=wandb", program=program)
    assert points_of_wandb(map(json.loads, stored.read_text().splitlines())) == logged_points(
        folder
    )
