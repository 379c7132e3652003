"""What `trialog.tune` does with one trial, checked with no Ray. test_tune.py has the real Tuner."""

import contextlib
import math
import re

import pytest

import trialog
from support import NOISY, TRIALS, events, noisy, results, run
from support.embedding import troubled
from trialog._tune_iterations import Iterations, SweepPlan

TUNED = noisy({"entrypoint": "tuned:Tuned", "hyperparameters.nest": {"a": 1, "b": 2}})


@pytest.fixture
def begin(runtime, tmp_path):
    def make(parameters=None, config=TUNED, owner="a", cpus=1, **options):
        made = Iterations(
            runtime._portal,
            runtime._coordinator,
            SweepPlan.of(config, **options),
            parameters or {},
            tmp_path,
            owner,
            cpus,
        )
        return closing.enter_context(contextlib.closing(made))

    with contextlib.ExitStack() as closing:
        yield make


def to_the_end(trial):
    reports = [trial.step()]
    while not reports[-1]["done"]:
        reports.append(trial.step())
    return reports


def test_iterations_end_at_validations_and_go_on_from_an_earlier_checkpoint(
    begin, tmp_path, undisturbed
):
    trial = begin(config=noisy({"min_validation_period": {"records": 48}}))
    first = trial.step()
    trial.save(tmp_path / "12")
    second = trial.step()
    trial.load(tmp_path / "12")
    rest = to_the_end(trial)
    trial.save(tmp_path / "30")
    trial.close()

    assert rest[0] == second
    assert [(each["steps_completed"], each["error"]) for each in (first, *rest)] == [
        (row["steps_completed"], row["metrics"]["error"]) for row in undisturbed["validation"]
    ]
    assert rest[-1] == {
        "error": undisturbed["validation"][-1]["metrics"]["error"],
        "training/loss": undisturbed["training"][-1]["metrics"]["loss"],
        "status": "completed",
        "steps_completed": 30,
        "done": True,
    }
    assert results(tmp_path / "30") == undisturbed
    assert not events(tmp_path / "30", "TrialForked")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["12", "30"]
    assert len(list((tmp_path / "30" / "checkpoints").iterdir())) == 1


def test_the_checkpoint_of_another_trial_is_forked_with_the_new_parameters(
    begin, runtime, tmp_path
):
    options = {"every": {"epochs": 1}, "metrics": {"rate": "training/lr"}}
    parent = begin({"lr": 0.5, "nest": {"a": 5}, "unused": 1}, **options)
    assert parent.step() == {"rate": 0.5, "status": "paused", "steps_completed": 10, "done": False}
    parent.save(tmp_path / "parent")
    parent.close()
    nest = trialog.read(tmp_path / "parent").state.hyperparameters["nest"]
    assert nest == {"a": 5, "b": 2}

    child = begin({"lr": 0.25}, owner="b", **options)
    child.load(tmp_path / "parent")
    assert child.step() == {"rate": 0.25, "status": "paused", "steps_completed": 20, "done": False}
    child.save(tmp_path / "child")
    assert [each.steps_completed for each in events(tmp_path / "child", "TrialForked")] == [10]

    runtime.fork(tmp_path / "parent", tmp_path / "alone", overrides={"hyperparameters.lr": 0.25})
    alone = run(runtime, tmp_path / "alone", until=20)
    assert trialog.read(tmp_path / "child").state.digest == alone.digest


def test_threads_follow_the_cpus_granted_and_then_stay(begin, tmp_path):
    config = noisy({"resources.threads": None})
    begin(config=config, cpus=2).save(tmp_path / "fresh")
    moved = begin(config=config, cpus=1)
    moved.load(tmp_path / "fresh")
    moved.save(tmp_path / "moved")
    (created,) = events(tmp_path / "moved", "TrialCreated", "TrialAmended")
    assert created.config["resources"]["threads"] == 2


def test_parameters_complete_the_hyperparameters_before_they_are_checked(
    begin, tmp_path, monkeypatch
):
    monkeypatch.chdir(TRIALS)
    space = {"lr": {"type": "log", "minval": -3}, "kept": {"type": "const", "val": 1}}
    config = NOISY | {"hyperparameters": space, "min_validation_period": {"records": 48}}
    given = {"lr": 0.5, "global_batch_size": 4}
    begin(given, config).save(tmp_path / "saved")
    assert trialog.read(tmp_path / "saved").state.hyperparameters == given | {"kept": 1}
    with pytest.raises(trialog.ConfigError, match="lr is a search space"):
        begin({"global_batch_size": 4}, config).step()


@pytest.mark.parametrize("mistake", [{"max_restarts": -1}, {"hyperparameters": [1]}])
def test_what_no_parameter_can_mend_is_refused_at_once(mistake):
    with pytest.raises(trialog.ConfigError, match=f"{next(iter(mistake))} must be"):
        SweepPlan.of(NOISY | mistake)


def test_an_unknown_metric_is_refused_in_the_first_iteration(begin):
    with pytest.raises(trialog.ConfigError, match=r"'eror'.*training/loss, training/lr, error"):
        begin(metrics=["error", "eror"], every=1).step()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": []}, "metrics is []"),
        ({"metrics": 3}, "metrics is 3"),
        ({"metrics": {"a": None}}, "metrics is {'a': None}"),
        ({"metrics": "done"}, "'my_done': 'done'"),
        ({"every": 0}, "every"),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises(trialog.ConfigError, match=re.escape(message)):
        SweepPlan.of(TUNED, **options)


def test_running_out_of_memory_voids_earlier_results_and_logs_the_parameters(begin, tmp_path):
    trial = begin({"too_big_at": 3}, every=2)
    _, last = to_the_end(trial)
    assert last["status"] == "out_of_memory"
    assert math.isnan(last["error"])
    trial.save(tmp_path / "saved")
    state = trialog.read(tmp_path / "saved").state
    assert (state.status, state.failure.batch_idx) == ("out_of_memory", 3)
    assert state.hyperparameters["too_big_at"] == 3


@pytest.mark.parametrize(
    ("parameter", "status"), [("too_big_at", "out_of_memory"), ("invalid_at", "invalid_hp")]
)
def test_a_trial_that_cannot_be_built_reports_nan_for_the_chosen_metric(begin, parameter, status):
    (report,) = to_the_end(begin({parameter: "build"}, metrics="error"))
    assert report["status"] == status
    assert math.isnan(report["error"])


def test_with_no_name_to_report_a_trial_that_ends_early_is_an_error(begin):
    config = noisy({"entrypoint": "tuned:Tuned", "searcher.metric": None})
    with pytest.raises(trialog.TrialFailed, match="invalid_hp: no good"):
        begin({"invalid_at": "build"}, config).step()


def test_a_trial_that_stops_itself_keeps_its_last_validation(begin):
    before, last = to_the_end(begin(config=troubled("stop"), every=4))
    assert (last["status"], last["error"]) == ("stopped", before["error"])


def test_a_failed_trial_raises_and_leaves_its_folder(begin):
    trial = begin({"broken_at": 0}, config=noisy({"entrypoint": "tuned:Tuned", "max_restarts": 0}))
    with pytest.raises(trialog.TrialFailed, match="bad batch") as raised:
        trial.step()
    trial.close()
    assert trialog.read(re.search(r"Its folder is (.+)\.$", str(raised.value))[1]).state.failure
