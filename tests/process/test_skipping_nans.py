"""`recovery.on_nan: skip`, and what a run says of a non-finite loss under `warn`."""

import shlex

import pytest

import trialog
from support import events, noisy, results, run, scripting
from support.buckets import command
from support.replays import replay
from trialog._cli.status import summary

SKIP = {"recovery.on_nan": "skip"}


def poisoned(overrides):
    return noisy({"entrypoint": "researched:Poisoned"} | overrides)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_that_skips_has_the_bits_of_one_that_listed_the_batches(runtime, tmp_path, ranks):
    size = {"resources.slots_per_trial": ranks}
    faults = ["kill-worker@batch=3", "preempt@batch=13", "kill-worker@batch=14"]
    state = scripting.run_through(runtime, tmp_path / "a", poisoned(size | SKIP), faults)
    assert (state.status, state.skipped_batches, state.restarts) == ("completed", (2, 12, 13), 2)
    assert (state.first_nan, state.ends_on_nan) == (None, False)
    run(runtime, tmp_path / "b", poisoned(size | {"skip_batches": [2, 12, 13]}))
    assert results(tmp_path / "a") == results(tmp_path / "b")
    assert len(events(tmp_path / "a", "BatchSkipped")) == 3
    assert "3 batches whose loss was not finite: 2, 12, 13\n" in command("status", tmp_path / "a")


def test_a_run_that_skipped_replays_and_its_first_nan_can_be_traced(runtime, tmp_path):
    run(runtime, tmp_path, poisoned(SKIP | {"data.asserts": True}))
    assert not events(tmp_path, "WorkloadFailed")
    assert replay(runtime, tmp_path).result == "identical"
    traced = replay(runtime, tmp_path, first_nan=True)
    assert (traced.result, traced.batch_idx) == ("reproduced", 2)
    assert traced.sample_indices == [8, 9, 10, 11]


def test_past_max_skips_the_trial_fails_and_goes_on_when_that_is_raised(runtime, tmp_path):
    failure = scripting.failure_of(runtime, tmp_path, poisoned(SKIP | {"recovery.max_skips": 2}))
    assert (failure.type, failure.batch_idx) == ("NonFiniteLoss", 13)
    assert "recovery.max_skips (2) is used up" in failure.message
    assert replay(runtime, tmp_path).result == "reproduced"
    traced = replay(runtime, tmp_path, first_nan=True)
    assert (traced.result, traced.batch_idx) == ("reproduced", 13)
    state = run(runtime, tmp_path, poisoned(SKIP), retry=True)
    assert (state.status, state.skipped_batches) == ("completed", (2, 12, 13))


def test_a_fork_with_sound_data_does_not_inherit_a_skip_that_lies_ahead(runtime, tmp_path):
    run(runtime, tmp_path / "a", poisoned(SKIP | {"data.poisoned": [9]}), 8)
    runtime.fork(tmp_path / "a", tmp_path / "b", 1, overrides={"data.poisoned": []})
    assert run(runtime, tmp_path / "b", until=8).skipped_batches == ()
    rows = trialog.read(tmp_path / "b").metrics("batch")
    assert all(row["metrics"]["loss"] for row in rows)


def test_a_script_skips_too_even_if_the_nan_makes_it_raise(runtime, tmp_path):
    source = """
    loader = new_loader(shuffle=False)
    loader.dataset.x[3] = torch.nan
    for epoch in trialog.epochs(range(3)):
        for batch in trialog.batches(loader):
            step(model, optimizer, batch)
        assert error_of(model) >= 0
        trialog.log_validation({"error": error_of(model)})
    """
    config = scripting.written(tmp_path / "code", source, scheduling_unit=100, **SKIP)
    state = run(runtime, tmp_path / "a", config, faults=["kill-worker@batch=6"])
    assert (state.skipped_batches, state.restarts) == ((1, 5, 9), 1)
    listed = scripting.written(
        tmp_path / "code", source, scheduling_unit=100, skip_batches=[1, 5, 9]
    )
    run(runtime, tmp_path / "b", listed)
    assert results(tmp_path / "a") == results(tmp_path / "b")


def test_weights_that_an_unlogged_batch_has_spoilt_fail_the_trial(runtime, tmp_path):
    source = """
    for index, batch in trialog.batches(enumerate(loader)):
        optimizer.zero_grad()
        (loss := loss_of(model, batch) * (torch.nan if index == 1 else 1)).backward()
        optimizer.step()
        trialog.log({"loss": loss} if index == 3 else {})
    """
    config = scripting.written(tmp_path / "code", source, **SKIP)
    message = scripting.failure_of(runtime, tmp_path / "a", config).message
    assert message.startswith("The weights are not finite before batch 3")


def test_a_summary_says_that_a_run_ended_on_a_nan_and_how_to_find_it(runtime, tmp_path):
    state = run(runtime, folder := tmp_path / "a b", poisoned({}))
    lines = "\n".join(summary(state, folder))
    assert "NOT FINITE   the latest loss. The first such was in batch 2\n" in lines
    assert f"trialog replay {shlex.quote(str(folder))} --first-nan" in lines


def test_a_loss_that_was_not_finite_only_once_is_not_said_to_end_so(runtime, tmp_path):
    source = """
    for index in trialog.batches(range(5)):
        trialog.log({"loss": torch.inf if index == 3 else 1.0})
    """
    state = run(runtime, tmp_path / "a", scripting.written(tmp_path / "code", source))
    assert (state.first_nan, state.ends_on_nan) == (3, False)
