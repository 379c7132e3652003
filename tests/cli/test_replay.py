"""Replay reproduces each kind of failure at its batch, or says that it did not."""

import json
import shutil

import pytest

import trialog
from support import noisy, run
from support.embedding import contents, held
from support.replays import SAMPLES, command, edit, load_weights, replay, run_doomed, trained
from trialog._engine.state.weights import read_model
from trialog.testing import FaultPlan
from trialog_wire.messages import WeightsChoice

CHILD = {"data.loader_workers": 1}
ONE_STEP = {"scheduling_unit": 16, "min_checkpoint_period": 0}
IMPATIENT = {"recovery.hang_timeout": 2}


@pytest.mark.parametrize(
    ("doom", "overrides", "kind", "function"),
    [
        ("trial raise", {}, "exception", "train_batch"),
        ("data raise", {}, "exception", "__getitem__"),
        ("data raise", CHILD, "exception", "__getitem__"),
        ("collation raise", {}, "exception", "collate"),
        ("trial memory", {}, "out_of_memory", "exhaust_memory"),
        ("trial crash", {}, "exit", "crash"),
        ("data crash", CHILD | ONE_STEP, "exit", "__getitem__"),
        ("trial hang", IMPATIENT, "hang", "hang"),
    ],
)
def test_a_failure_comes_again_after_an_edit_and_a_move(
    runtime, tmp_path, capsys, doom, overrides, kind, function
):
    folder = run_doomed(runtime, tmp_path, doom, overrides).rename(tmp_path / "moved")
    edit(tmp_path)
    before = contents(tmp_path)
    outcome = replay(runtime, folder)
    assert (outcome.result, outcome.injected, outcome.diverged_at) == ("reproduced", None, None)
    assert (outcome.batch_idx, outcome.rank, outcome.sample_indices) == (13, 0, SAMPLES)
    assert outcome.failure.kind == kind
    assert f" in {function}\n" in outcome.failure.traceback
    assert trained(capsys) == list(range(outcome.start, 13 + doom.startswith("trial")))
    assert outcome.start == max(
        (each.steps_completed for each in trialog.read(folder).state.checkpoints), default=0
    )
    assert contents(tmp_path) == before


def test_a_failure_in_validation_comes_again_in_a_read_only_folder(runtime, tmp_path, capsys):
    folder = run_doomed(runtime, tmp_path, "validation raise")
    shutil.move(tmp_path / "doomed.py", tmp_path / "gone")
    paths = [folder, *folder.rglob("*")]
    for path in paths:
        path.chmod(path.stat().st_mode & 0o555)
    before = [path.stat().st_ctime_ns for path in paths], contents(tmp_path)
    assert command(runtime, f"trialog replay {folder}") == 0
    shown, progress = capsys.readouterr()
    assert "reproduced outside training, on rank 0\n" in shown
    assert "  failure  ValueError: bad \\x1b[31m luck\n  samples  [0, 1, 2, 3]\n" in shown
    assert "\x1b" not in shown + progress
    assert "training 15" not in progress
    assert ([path.stat().st_ctime_ns for path in paths], contents(tmp_path)) == before


def test_a_failure_that_stays_away_is_not_reproduced(runtime, tmp_path, capsys):
    reprieve = tmp_path / "reprieve"
    folder = run_doomed(runtime, tmp_path, "trial crash", {"data.reprieve": reprieve})
    assert command(runtime, f"trialog replay {folder}") == 0
    stack = capsys.readouterr().out.partition("reproduced at batch 13")[0]
    assert stack.endswith(" in train_batch\n"), "the runtime's own frames are left out"
    reprieve.touch()
    assert command(runtime, f"trialog replay {folder} --json") == 1
    outcome = json.loads(capsys.readouterr().out)
    assert (outcome["result"], outcome["failure"]) == ("not_reproduced", None)
    assert (outcome["batch_idx"], outcome["sample_indices"]) == (13, SAMPLES)
    assert outcome["logged_failure"]["type"] == "WorkerExit"


def test_an_injected_failure_is_named(runtime, tmp_path, capsys):
    folder = run_doomed(runtime, tmp_path, faults=FaultPlan.parse(["raise@batch=5"]))
    assert command(runtime, f"trialog replay {folder}") == 1
    shown = capsys.readouterr().out
    assert shown.startswith("not reproduced: nothing fails at batch 5")
    assert "injected, by the fault raise@batch=5" in shown


@pytest.fixture(scope="module")
def finished(runtime, tmp_path_factory):
    """The folder of a trial that did not fail, with checkpoints after 8 and 16 batches."""
    return run_doomed(runtime, tmp_path_factory.mktemp("finished"))


@pytest.mark.parametrize(
    ("wishes", "batches"), [({}, range(16)), ({"start": 10, "end": 14}, range(8, 14))]
)
def test_with_no_failure_the_batches_asked_for_are_identical(
    runtime, finished, capsys, wishes, batches
):
    outcome = replay(runtime, finished, **wishes)
    assert (outcome.result, outcome.batch_idx) == ("identical", None)
    assert trained(capsys) == list(batches) == list(range(outcome.start, outcome.end))


@pytest.mark.parametrize(
    ("wishes", "message"),
    [
        ({"end": 17}, "from 0 to 16"),
        ({"start": 9, "end": 8}, "in order"),
        ({"start": -1}, "whole number"),
        ({"rank": 1}, "no rank 1"),
        ({"first_nan": True}, "Leave out --first-nan"),
    ],
)
def test_what_the_log_does_not_hold_is_refused(runtime, finished, wishes, message):
    with pytest.raises(trialog.ConfigError, match=message):
        replay(runtime, finished, **wishes)


def test_code_that_trains_differently_has_diverged(runtime, tmp_path):
    folder = run_doomed(runtime, tmp_path)
    edit(tmp_path, "scale = 1.0\n        if", "scale = 1.0 + (batch_idx == 11)\n        if")
    outcome = replay(runtime, folder, start=8, current_code=True)
    assert (outcome.result, outcome.batch_idx, outcome.diverged_at) == ("diverged", 11, 11)


def test_a_running_trial_can_be_replayed(runtime, undisturbed, tmp_path):
    folder = tmp_path / "trial"
    with runtime.open_trial(folder, noisy({"data.cues": tmp_path})) as trial:
        trial.train(4)
        with held(tmp_path, 5, trial.run):
            outcome = replay(runtime, folder)
    assert (outcome.result, outcome.end) == ("identical", 4)
    assert trial.state.digest == undisturbed["digest"]


def test_weights_at_any_batch_are_those_of_a_run_that_stopped_there(runtime, tmp_path):
    keep_one = {"checkpoint_storage": {"save_trial_latest": 1, "save_trial_best": 0}}
    stops, stopped = (3, 13), {}
    with runtime.open_trial(tmp_path / "stopping", noisy()) as trial:
        for batches in stops:
            trial.train(batches - trial.state.steps_completed)
            stopped[batches] = read_model(trial.checkpoint().path, WeightsChoice())[1]
    state = run(runtime, tmp_path / "pruned", noisy(keep_one))
    assert [each.steps_completed for each in state.checkpoints] == [30]
    for batches in stops:
        weights = load_weights(runtime, tmp_path / "pruned", batches)
        assert weights.keys() == stopped[batches].keys()
        assert all(weights[name].equal(each) for name, each in stopped[batches].items())
