"""Unchanged scripts end with the same weights, logged values, files and stopping point."""

import csv
import json
import random

import pytest
import safetensors.torch
import torch

import trialog
from support import events
from support.frameworks import files_of, outcome, same_as_calm
from support.scripting import work_of

STYLES = {
    "lightning": "everything, averaged, crowded, manual, streamed, command_line, "
    "everything pytorch_lightning",
    "transformers": "everything, adapted, streamed",
    "accelerate": "indexed, streamed, endless",
}
EACH = [(library, style) for library, styles in STYLES.items() for style in styles.split(", ")]
each_style = pytest.mark.parametrize(("library", "style"), EACH)


def batches_of(folder):
    return trialog.read(folder).state.steps_completed


def same_weights(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


def test_lightning_survives_a_preemption_and_a_kill_in_a_validation(runtime, calm, tmp_path):
    folder, expected = tmp_path / "trial", calm("lightning", "everything")
    files_of(folder).mkdir()
    (files_of(folder) / "die from").write_text("11")
    state = same_as_calm(runtime, expected, folder, "lightning", "everything", ["preempt@batch=3"])
    assert (state.steps_completed, state.restarts) == (17, 1)
    found = outcome(folder)
    rows = list(csv.DictReader(found["tables"][0].splitlines()))
    logged = [each["metrics"]["error"] for each in found["validation"][:-1]]
    assert logged == [float(each["error"]) for each in rows if each["error"]]
    assert list(found["validation"][-1]["metrics"]) == ["test"]
    assert [each["seen"] for each in found["batch"]] == list(range(2, 36, 2))
    assert [i for i, each in enumerate(found["batch"]) if "train_epoch" in each] == [4, 9, 14, 16]
    shape = events(folder, "WorkerStarted")[0].shape
    assert (shape.loader_length, shape.expected_batches) == (5, 45)


def test_so_does_transformers(runtime, calm, tmp_path):
    folder, expected = tmp_path / "trial", calm("transformers", "everything")
    files_of(folder).mkdir()
    (files_of(folder) / "die from").write_text("10")
    faults = ["preempt@batch=1"]
    state = same_as_calm(runtime, expected, folder, "transformers", "everything", faults)
    assert (state.steps_completed, state.restarts) == (8, 1)
    own = json.loads((files_of(folder) / "files/checkpoint-4/trainer_state.json").read_text())
    (logged,) = (each for each in own["log_history"] if "loss" in each)
    assert outcome(folder)["batch"][2] | {"step": 3} == logged
    best = safetensors.torch.load_file(files_of(folder) / "files/checkpoint-4/model.safetensors")
    assert same_weights(best, {key: trialog.load_weights(folder, "latest")[key] for key in best})
    shape = events(folder, "WorkerStarted")[0].shape
    assert (shape.loader_length, shape.expected_batches) == (3, 27)


@pytest.mark.parametrize("style", STYLES["accelerate"].split(", "))
def test_so_does_a_loop_with_accelerate(runtime, calm, tmp_path, style):
    expected = calm("accelerate", style)
    faults = ["preempt@batch=3", "preempt@batch=5"]
    same_as_calm(runtime, expected, tmp_path / "trial", "accelerate", style, faults)
    stepped = [each["stepped"] for each in outcome(expected)["batch"]]
    assert stepped[:8] == [False, False, True, True] * 2


@pytest.mark.slow
@each_style
def test_a_preemption_at_every_batch_repeats_no_work(
    runtime, calm, tmp_path, caplog, library, style
):
    expected, folder = calm(library, style), tmp_path / "trial"
    faults = [f"preempt@batch={each}" for each in range(1, batches_of(expected))]
    same_as_calm(runtime, expected, folder, library, style, faults)
    assert work_of(folder)["batch"] == work_of(expected)["batch"]
    assert [each.message for each in caplog.records if each.name == "trialog"] == []


@pytest.mark.slow
@each_style
def test_kills_at_random_change_nothing(runtime, calm, tmp_path, library, style):
    expected, folder, rng = calm(library, style), tmp_path / "trial", random.Random(style)
    count = batches_of(expected)
    limits = {"batch": count, "event": 3 * count, "checkpoint": 3}
    faults = [f"kill-worker@{place}={rng.randrange(1, limit)}" for place, limit in limits.items()]
    files_of(folder).mkdir()
    (files_of(folder) / "die from").write_text(str(rng.randrange(count)))
    options = {"min_checkpoint_period": 3, "max_restarts": 9}
    assert same_as_calm(runtime, expected, folder, library, style, faults, **options).restarts


@pytest.mark.slow
def test_each_validation_loader_is_recorded_and_an_inner_trainer_is_not(calm):
    found = outcome(calm("lightning", "crowded"))
    assert [each["seen"] for each in found["batch"]] == [2, 4, 6, 8]
    names = {f"{name}/dataloader_idx_{i}" for name in ("mean output", "epochs") for i in (0, 1)}
    assert [set(each["metrics"]) for each in found["validation"]] == [names] * 2
    assert len(found["checkpoints"]) == 2


@pytest.mark.slow
def test_the_export_has_the_averaged_weights(calm):
    folder = calm("lightning", "averaged")
    assert same_weights(
        trialog.load_weights(folder, "latest"), torch.load(files_of(folder) / "averaged.pt")
    )
