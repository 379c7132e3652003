"""A wrong call gets an error that names the mistake, and changes nothing."""

import asyncio
import shutil

import pytest

import trialog
from support import cli, noisy, run
from support.embedding import contents
from trialog import ConfigError, TrialLocked, TrialogError, workload


@pytest.fixture(scope="module")
def paused(runtime, tmp_path_factory):
    folder = tmp_path_factory.mktemp("paused")
    run(runtime, folder, noisy(), until=8)
    return folder


@pytest.fixture
def folder(paused, tmp_path):
    return shutil.copytree(paused, tmp_path / "trial")


def yielding(*items):
    yield from items


def started():
    stream = yielding(None, (workload.train_workload(), print))
    next(stream)
    return stream


WRONG_CALLS = {
    "a target behind": (lambda trial: trial.run(5), "past batch 5"),
    "a target beyond": (lambda trial: trial.run(31), "beyond searcher.max_length"),
    "a negative target": (lambda trial: trial.run(-1), "until"),
    "a target in no unit": (lambda trial: trial.run({"days": 1}), "until"),
    "no batches": (lambda trial: trial.train(0), "num_batches"),
    "negative batches": (lambda trial: trial.train(-1), "num_batches"),
    "a fraction of a batch": (lambda trial: trial.train(1.5), "num_batches"),
    "a flag for batches": (lambda trial: trial.train(True), "num_batches"),
    "a function for a stream": (lambda trial: trial.drive(yielding), "Call the function"),
    "a stream that has begun": (lambda trial: trial.drive(started()), "new generator"),
    "a reserved stream name": (lambda trial: trial.drive(yielding(), "schedule"), "named"),
    "a workload with no function": (
        lambda trial: trial.drive(yielding(workload.train_workload())),
        "Yield a workload and a function",
    ),
    "a stream's step of no batches": (
        lambda trial: trial.drive(yielding((workload.train_workload(num_batches=0), print))),
        "num_batches",
    ),
}


@pytest.mark.parametrize(("call", "message"), WRONG_CALLS.values(), ids=WRONG_CALLS)
def test_a_wrong_call_is_refused(runtime, folder, call, message):
    with runtime.open_trial(folder) as trial:
        before = contents(folder)
        with pytest.raises(ConfigError, match=message):
            call(trial)
        assert trial.run(8).status == "paused"
    assert contents(folder) == before


def test_a_closed_handle_refuses_every_call(runtime, folder):
    with runtime.open_trial(folder) as trial:
        pass
    before = contents(folder)
    calls = trial.run, trial.validate, trial.checkpoint, trial.pause, trial.stop
    for call in (*calls, lambda: trial.train(1), lambda: trial.drive(yielding())):
        with pytest.raises(TrialogError, match=r"handle .* is closed"):
            call()
    trial.preempt()
    assert trial.state.steps_completed == 8
    assert contents(folder) == before


def test_a_folder_is_open_once_by_any_name_and_in_any_process(runtime, folder, tmp_path):
    (tmp_path / "alias").symlink_to(folder)
    with runtime.open_trial(folder), trialog.sync.open_runtime(1) as other:
        # The lock file is not read, since closing it would release this process's lock.
        log = (folder / "events.log").read_bytes()
        for opener, path in [(runtime, folder), (runtime, tmp_path / "alias"), (other, folder)]:
            with pytest.raises(TrialLocked, match="already open"), opener.open_trial(path):
                pass
        assert "in use by another process" in cli("resume", folder, code=2).stderr
        assert (folder / "events.log").read_bytes() == log


def test_a_change_that_the_results_depend_on_is_refused(runtime, folder):
    before = contents(folder)
    with pytest.raises(ConfigError, match=r"hyperparameters\.lr .* fork"):
        run(runtime, folder, overrides={"hyperparameters.lr": 0.5})
    assert contents(folder) == before


def test_a_new_trial_needs_a_config(runtime, tmp_path):
    with pytest.raises(ConfigError, match="no trial in"):
        run(runtime, tmp_path / "new")
    assert not contents(tmp_path)


def test_a_trial_with_no_validation_says_so_and_goes_on(runtime, tmp_path):
    config = noisy({"entrypoint": "embedded:Unvalidated", "searcher.metric": None})
    with runtime.open_trial(tmp_path, config, overrides={"min_validation_period": 0}) as trial:
        with pytest.raises(ConfigError, match="no validation"):
            trial.validate()
        assert trial.run(2).metric is None


def test_a_closed_runtime_refuses_every_call(folder, tmp_path):
    async def closed():
        async with trialog.aio.open_runtime(1) as runtime:
            pass
        await runtime.fork(folder, tmp_path / "fork")

    with trialog.sync.open_runtime(1, journal=tmp_path / "journal") as runtime:
        pass
    before = contents(tmp_path)
    for call in (
        lambda: run(runtime, folder),
        lambda: runtime.record("key", 1),
        lambda: asyncio.run(closed()),
    ):
        with pytest.raises(TrialogError, match="runtime is closed"):
            call()
    assert contents(tmp_path) == before


@pytest.mark.parametrize("slots", [0, -1, True, 1.5, "cuda:0", [], ["gpu"]], ids=repr)
def test_slots_that_mean_nothing_are_refused(slots):
    with pytest.raises(ConfigError, match="slots is"), trialog.sync.open_runtime(slots):
        pass
