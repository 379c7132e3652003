"""Metrics as CSV and TensorBoard files, and the log as readable text."""

import csv
import io
import json
import math

import pytest
from attrs import evolve
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import trialog
from support import cli, noisy, run
from support.buckets import command
from support.histories import HOSTILE, Written
from support.paper import failure, trained
from trialog_wire import events
from trialog_wire.codec import pack


def scalars(out):
    reader = EventAccumulator(str(out), size_guidance={"scalars": 0}).Reload()
    tags = reader.Tags()["scalars"]
    return {tag: [(each.step, each.value) for each in reader.Scalars(tag)] for tag in tags}


def test_rows_are_numbered_as_the_alarm_numbers_batches(runtime, tmp_path, caplog):
    odd = "{'loss': math.nan if batch_idx == 1 else 0.5}"
    config = {"entrypoint": "varied:Reports", "data.metrics": odd}
    run(runtime, tmp_path, noisy(config | {"perform_initial_validation": True}), until=2)
    assert "The loss of batch 1 is not finite." in caplog.messages
    assert command("metrics", tmp_path, "--kind=batch").splitlines() == [
        "steps_completed  batch_idx  metrics",
        "              1          0  loss=0.5",
        "              2          1  loss=nan",
    ]
    rows = map(json.loads, command("metrics", tmp_path, "--kind=batch", "--json").splitlines())
    assert [row["batch_idx"] for row in rows if row["metrics"]["loss"] == "NaN"] == [1]
    assert command("metrics", tmp_path).splitlines()[1].split()[:2] == ["0", "-"]
    assert json.loads(command("metrics", tmp_path, "--json").splitlines()[0])["batch_idx"] is None


def test_csv_has_a_column_for_every_metric_and_no_formula(tmp_path):
    trial = Written().step({"loss": [-0.1, math.nan], "=cmd|x": ["=1+1", " @a;-2\n\x1b"]})
    trial.step({"loss": [None], "late": [{"a": [1, -math.inf]}], "steps_completed": ["+1"]})
    written = cli("metrics", trial.save(tmp_path), "--kind=batch", "--csv").stdout
    assert list(csv.reader(io.StringIO(written))) == [
        ["steps_completed", "loss", "'=cmd|x", "late", "metrics.steps_completed"],
        ["1", "-0.1", "'=1+1", "", ""],
        ["2", "NaN", "' @a;'-2\\n\\x1b", "", ""],
        ["3", "", "", '{"a": [1, "-Infinity"]}', "'+1"],
    ]


def test_tensorboard_reads_each_step_once_however_often_it_is_written(tmp_path):
    trial, out = Written(), tmp_path / "board"
    trial.suspend(step := trial.next("T2"), 1)
    trial.answer(step, avg_metrics={"loss": 0.5})
    trial.validate({"m": 3, "by": {"class": 0.25}, "note": "text"}).validate({"m": 3})
    cli("metrics", trial.save(tmp_path / "trial"), "--tensorboard", out, "--kind=batch")
    (file,) = out.iterdir()
    earlier = file.read_bytes()

    trial.step({"loss": [None, 1e300]}).save(tmp_path / "trial")
    cli("metrics", tmp_path / "trial", "--tensorboard", out, "--kind=batch")
    expected = {
        "training/loss": [(2, 0.5), (4, math.inf)],
        "validation/m": [(2, 3)],
        "validation/by/class": [(2, 0.25)],
    }
    assert scalars(out) == expected | {"batch/loss": [(1, 0.5), (2, 0.5), (4, math.inf)]}
    assert file.read_bytes().startswith(earlier)

    cli("metrics", tmp_path / "trial", "--tensorboard", out)
    assert scalars(out) == expected

    trial.events[0] = evolve(trial.events[0], trial_id="cd" * 16)
    refused = cli("metrics", trial.save(tmp_path / "other"), "--tensorboard", out, code=2)
    assert "another trial's metrics" in refused.stderr


@pytest.mark.parametrize(
    "columns", [b"\xc1", pack([1, 2]), pack({"loss": 1}), pack({"loss": [1]}), pack({b"": [1, 2]})]
)
def test_malformed_batch_columns_are_corruption(tmp_path, columns):
    trial = Written()
    trial.log(events.WorkloadCompleted(trial.next("T2"), trained(batch_metrics=columns)))
    with pytest.raises(trialog.LogCorrupted, match=r"event 2.*verify --repair"):
        list(trialog.read(trial.save(tmp_path)).metrics("batch"))


def test_the_log_reads_as_a_story(tmp_path):
    trial = Written()
    trial.log(events.TrialResumed())
    trial.step({"loss": [0.5]}).validate({"m": 2.0})
    trial.log(events.TrialOpened(1, "/", "."))
    trial.amend({"max_restarts": 0})
    trial.start_worker()
    trial.fail(trial.next("T4"), cause := failure(batch_idx=3, message="no\n\x1b[2J"))
    trial.log(events.TrialHalted("failed", cause))
    trial.log(events.TrialHalted("paused"))
    told = cli("log", trial.save(tmp_path)).stdout.splitlines()
    assert [line.split("  ", 1)[1] for line in told[2:]] == [
        "step 1, batch 0: loss=0.5",
        "validation after 1 batch: m=2 (best so far)",
        "opened again after 1 batch; the last coordinator had died",
        "amended: max_restarts from 5 to 0",
        "worker started afresh on None, with 1 batch to repeat",
        "step 2 failed at batch 3: ValueError: no\\n\\x1b[2J",
        "failed at batch 3: ValueError: no\\n\\x1b[2J",
        "to be tried again",
    ]


def test_names_in_the_story_stay_text(tmp_path):
    trial = Written({"data.x": 1}).step({HOSTILE: [HOSTILE]})
    trial.log(events.CheckpointDropped("\n" + HOSTILE, "\n" + HOSTILE))
    told = cli("log", trial.save(tmp_path)).stdout
    assert told.count("\n") == 4
    assert "\\x1b[2J\\u202e" in told
    assert told.replace("\n", "").isprintable()
