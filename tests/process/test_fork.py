"""A fork goes on from any batch of another trial, and is independent of it afterwards."""

import shutil

import pytest

import trialog
from support import cli, events, noisy, results, run
from support.embedding import contents, held, workers


@pytest.fixture(scope="module")
def finished(runtime, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    run(runtime, folder, noisy())
    return folder


@pytest.fixture
def parent(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "parent")


@pytest.fixture
def child(tmp_path):
    return tmp_path / "child"


@pytest.mark.parametrize("at", [0, 13, 24, None])
def test_with_no_change_it_has_the_parents_bits_and_outlives_it(
    runtime, undisturbed, parent, child, at
):
    runtime.fork(parent, child, at)
    shutil.rmtree(parent)
    assert trialog.read(child).state.steps_completed == (30 if at is None else at)
    assert run(runtime, child).status == "completed"
    assert results(child) == undisturbed


def test_its_pruning_leaves_the_parent_whole(runtime, parent, child):
    before = contents(parent)
    keep_one = {"checkpoint_storage": {"save_trial_latest": 1, "save_trial_best": 0}}
    runtime.fork(parent, child, overrides=keep_one | {"searcher.max_length": 40})
    inherited = trialog.read(child).state.checkpoints[-1]
    assert inherited.uuid == trialog.read(parent).state.checkpoints[-1].uuid
    assert run(runtime, child).steps_completed == 40
    assert not inherited.path.exists()
    assert contents(parent) == before


@pytest.mark.parametrize(
    ("halve_every", "rates"),
    [(0, [0.01] * 6 + [0.08] * 4), (4, [0.01] * 4 + [0.005] * 2 + [0.04] * 2 + [0.02] * 2)],
    ids=["alone", "under a scheduler"],
)
def test_a_changed_learning_rate_takes_effect(runtime, tmp_path, child, halve_every, rates):
    changes = {"entrypoint": "embedded:Telling", "data.halve_every": halve_every}
    run(runtime, tmp_path / "parent", noisy(changes), until=8)
    runtime.fork(tmp_path / "parent", child, at=6, overrides={"hyperparameters.lr": 0.08})
    run(runtime, child, until=9)
    run(runtime, child, until=10)  # From the fork's own checkpoint, the rate is not scaled again.
    assert [row["metrics"]["lr"] for row in results(child)["batch"]] == pytest.approx(rates)


def test_the_same_fork_again_does_nothing_and_another_is_refused(runtime, parent, child, tmp_path):
    overrides = {"hyperparameters.lr": 0.5}
    runtime.fork(parent, child, 30, overrides=overrides)
    before = contents(tmp_path)
    runtime.fork(parent, child, 30, overrides=overrides)
    for source, at, changes in [(parent, 24, overrides), (parent, 30, {}), (child, 30, overrides)]:
        with pytest.raises(trialog.ConfigError, match="not this fork"):
            runtime.fork(source, child, at, overrides=changes)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("at", "overrides", "message"),
    [
        (31, {}, "no state at 31"),
        (-1, {}, "no state at -1"),
        (24, {"searcher.max_length": 20}, "max_length"),
        (24, {"schedulng_unit": 1}, "scheduling_unit"),
    ],
)
def test_a_fork_that_cannot_be_leaves_nothing(runtime, parent, child, at, overrides, message):
    before = contents(parent.parent)
    with pytest.raises(trialog.ConfigError, match=message):
        runtime.fork(parent, child, at, overrides=overrides)
    assert contents(parent.parent) == before


def test_a_running_trial_can_be_forked(runtime, undisturbed, tmp_path, child):
    with runtime.open_trial(tmp_path / "parent", noisy({"data.cues": tmp_path})) as trial:
        with held(tmp_path, 21, trial.run):
            runtime.fork(trial.path, child, at=18)
        assert len(workers(trial.path)) == 1
    run(runtime, child)
    assert results(child) == results(trial.path) == undisturbed


def test_a_stopped_trial_goes_on_as_a_fork(runtime, undisturbed, tmp_path, child):
    with runtime.open_trial(tmp_path / "parent", noisy()) as trial:
        trial.run(12)
        trial.stop()
    runtime.fork(trial.path, child)
    assert run(runtime, child).digest == undisturbed["digest"]


def test_the_command_makes_a_fork_with_changes(runtime, parent, child):
    changes = "--set", "hyperparameters.lr=1e-3", "--set", "searcher.max_length=32"
    made = cli("fork", "parent", "child", "--at", 30, *changes, cwd=parent.parent)
    assert made.stdout == "child: after 30 batches\n"
    assert "trialog resume child" in made.stderr
    (forked,) = events(child, "TrialForked")
    assert forked.config["hyperparameters"]["lr"] == 0.001
    assert forked.trial_id != events(parent, "TrialCreated")[0].trial_id
    assert run(runtime, child).steps_completed == 32
    assert "not this fork" in cli("fork", parent, child, "--at", "best", code=2).stderr
