"""Which checkpoints are kept, which one is restored, and what counts as a divergence."""

from math import inf, nan

import pytest

from support.paper import PaperTrial, losses, trained
from trialog._core.restore import divergence, position_after, restore_plan
from trialog._core.retention import expired
from trialog_wire import events
from trialog_wire.codec import pack
from trialog_wire.workloads import Suspended, Validated

LATEST, BEST = "checkpoint_storage.save_trial_latest", "checkpoint_storage.save_trial_best"
NEW_CODE = "beef" * 4

# The config, the workloads, the metrics of the validations, and the batch counts that are kept.
RETENTION = {
    "two latest and one best by default": ({}, "T1 V C " * 5, [3, 1, 4, 5, 6], [2, 4, 5]),
    "the latest stays when none is asked for": ({LATEST: 0, BEST: 0}, "T1 V C " * 2, [1, 2], [2]),
    "several best": ({LATEST: 1, BEST: 2}, "T1 V C " * 4, [2, 3, 1, 4], [1, 3, 4]),
    "the best may be the largest": (
        {LATEST: 1, "searcher.smaller_is_better": False},
        "T1 V C " * 3,
        [1, 3, 2],
        [2, 3],
    ),
    "a validation scores the checkpoint before it": ({LATEST: 1}, "T1 C V T1 C", [1], [1, 2]),
    "of equals the first is best": ({LATEST: 1}, "T1 V C " * 3, [1, 1, 2], [1, 3]),
    "two at one count take one place": (
        {LATEST: 1, BEST: 2},
        "T1 C V C " * 3,
        [1, 2, 3],
        [1, 2, 3],
    ),
    "NaN is passed over": ({LATEST: 1}, "T1 V C " * 5, [nan, 0.5, nan, 0.4, inf], [4, 5]),
    "with only NaN the latest stays": ({LATEST: 1}, "T1 V C " * 3, [nan] * 3, [3]),
}


def kept(state):
    return [each.position.batches for each in state.checkpoints if each not in expired(state)]


def span(plan):
    return plan.revision, plan.start.batches, plan.end.batches


@pytest.mark.parametrize(
    ("config", "workloads", "metrics", "expected"), RETENTION.values(), ids=RETENTION
)
def test_retention(config, workloads, metrics, expected):
    assert kept(PaperTrial(config, metrics).do(workloads).state) == expected


@pytest.mark.parametrize(
    ("live", "expected"), [([0, 0, 1, 1], [2, 4]), ([0, 1, 1, 0], [4]), ([1, 1], [2])]
)
def test_a_checkpoint_with_a_pending_graph_keeps_the_last_without_one(live, expected):
    trial = PaperTrial({LATEST: 1})
    for number, is_live in enumerate(live):
        position = trial.do("T1").state.position
        fields = {"digest": "d", "files": {}, "has_live_graph": bool(is_live)}
        trial.log(events.CheckpointCommitted(uuid=str(number), position=position, **fields))
    assert kept(trial.state) == expected


def test_the_last_checkpoint_before_a_first_nan_is_kept():
    trial = PaperTrial({LATEST: 1}).do("T2 C T2 C")
    trial.answer(trial.next("T2"), first_nan=5)
    trial.do("C").answer(trial.next("T2"), first_nan=6)
    assert kept(trial.do("C").state) == [4, 8]


def test_a_checkpoint_that_is_not_committed_displaces_none_and_is_not_restored():
    trial = PaperTrial({LATEST: 1}).do("T2 C T2")
    trial.answer(trial.next("C"), commit=False)
    assert kept(trial.state) == [2]
    assert span(restore_plan(trial.state)) == (0, 2, 4)


def test_each_lost_checkpoint_sends_the_plan_further_back_until_it_starts_afresh():
    trial = PaperTrial().do("T2 C T2 R T2")
    for start in (4, 2):
        plan = restore_plan(trial.state)
        assert span(plan) == (0, start, 6)
        trial.log(events.CheckpointDropped(uuid=plan.checkpoint.uuid, damage="gone"))
    plan = restore_plan(trial.state)
    assert (plan.checkpoint, span(plan)) == (None, (0, 0, 6))


def test_a_validation_after_the_checkpoint_is_repeated():
    trial = PaperTrial().do("T2 C")
    validation = trial.answer(trial.next("V"))
    plan = restore_plan(trial.state)
    assert plan.start < position_after(validation) == plan.end


def test_the_plan_ends_inside_a_suspended_step():
    trial = PaperTrial().do("T2 C")
    suspension = trial.suspend(trial.next("T9"), 3)
    plan = restore_plan(trial.state)
    assert (plan.end, plan.end.batches) == (position_after(suspension), 5)


def test_a_checkpoint_that_catch_up_wrote_late_does_not_hide_a_newer_one():
    trial = PaperTrial().do("T2")
    earlier = trial.state.position
    trial.do("T2 C").commit("late", earlier)
    assert span(restore_plan(trial.state)) == (0, 4, 4)


def test_batches_repeat_under_the_revision_that_first_ran_them():
    trial = PaperTrial().do("T2 C T2")
    trial.amend(code=NEW_CODE)
    plan = restore_plan(trial.do("T2").state)
    assert span(plan) == (0, 2, 4)
    assert span(restore_plan(trial.state, broken_revisions={0})) == (1, 2, 6)
    trial.commit("crossing", plan.end)
    assert span(restore_plan(trial.state)) == (1, 4, 6)


def test_an_amendment_before_any_training_starts_afresh():
    trial = PaperTrial().do("V C")
    trial.amend({"hyperparameters.width": 8})
    plan = restore_plan(trial.state)
    assert (plan.checkpoint, plan.start) == (None, plan.end)
    assert (kept(trial.state), trial.state.best) == ([], None)


def completed(word, response):
    return events.WorkloadCompleted(workload=PaperTrial().do("T10").next(word), response=response)


# Each row has the logged response for batches 10 to 12, the repeated response, and the batch and
# metric that differ.
REPEATS = {
    "NaN is itself": (
        trained([1, nan, inf], avg_metrics={"loss": nan}),
        trained([1, float("nan"), inf], avg_metrics={"loss": float("nan")}),
        None,
    ),
    "the first batch is named": (trained([1, 2, 3]), trained([1, 5, 6]), (11, "loss")),
    "one bit counts": (trained([1.0, 1, 1]), trained([1 + 2**-52, 1, 1]), (10, "loss")),
    "the sign of zero counts": (trained([1, 1, 0.0]), trained([1, 1, -0.0]), (12, "loss")),
    "a new metric counts": (
        trained([1, 2, 3]),
        trained(batch_metrics=pack({"loss": [1, 2, 3], "extra": [None, 7, 7]})),
        (11, "extra"),
    ),
    "the order of names does not count": (
        trained(batch_metrics=pack({"a": [1, 1, 1], "b": [2, 2, 2]})),
        trained(batch_metrics=pack({"b": [2, 2, 2], "a": [1, 1, 1]})),
        None,
    ),
    "a reduced metric is charged to the last batch": (
        trained(avg_metrics={"f1": 1}),
        trained(avg_metrics={"f1": 2}),
        (12, "f1"),
    ),
    "a stop counts": (trained(), trained(stop_requested=True), (12, "stop_requested")),
    "the inputs count": (trained(), trained(num_inputs=1), (12, "num_inputs")),
}


@pytest.mark.parametrize(("logged", "repeated", "expected"), REPEATS.values(), ids=REPEATS)
def test_divergence(logged, repeated, expected):
    found = divergence(completed("T3", logged), repeated)
    assert (found and (found.batch_idx, found.metric)) == expected


def test_a_validation_that_differs_gives_both_values():
    old, new = (Validated(validation_metrics={"a": nan, "m": m}, num_inputs=1) for m in (1, 2))
    found = divergence(completed("V", old), new)
    assert (found.batch_idx, found.metric, found.logged, found.repeated) == (10, "m", 1, 2)


def test_a_suspended_step_is_compared_as_far_as_it_got():
    trial = PaperTrial()
    logged = trial.suspend(trial.next("T9"), 2)
    assert divergence(logged, logged.response) is None
    assert (
        divergence(logged, Suspended(batches_done=2, batch_metrics=losses([0.5, 1]))).batch_idx == 1
    )


def test_a_later_suspension_is_compared_from_its_first_row():
    logged = events.WorkloadSuspended(PaperTrial().next("T9"), Suspended(4, losses([3, 4]), 2))
    assert divergence(logged, Suspended(4, losses([1, 2, 3, 4]))) is None
    assert divergence(logged, Suspended(4, losses([1, 2, 3, 5]))).batch_idx == 3
