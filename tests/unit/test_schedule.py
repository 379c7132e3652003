import json
from math import inf, nan

import pytest

from support import CHECKOUT
from support.paper import PaperTrial, spell
from trialog._core import schedule
from trialog._core.config.settings import Length

TRACES = CHECKOUT.parent / "shared" / "reference" / "sequencer-traces.jsonl"

UNIT, POLICY = "scheduling_unit", "checkpoint_policy"
VALIDATE, SAVE = "min_validation_period", "min_checkpoint_period"
INITIAL, SMALLER = "perform_initial_validation", "searcher.smaller_is_better"

# The config, the targets, the metrics of the validations, and the workloads to expect.
SCENARIOS = {
    "a target ends with a checkpoint, then a validation": ({}, [250], [], "T100 T100 T50 C V"),
    "a validation that is due at the target comes first": ({VALIDATE: 5}, [5], [], "T5 V C"),
    "the end is saved whatever the policy": (
        {VALIDATE: 5, POLICY: "none"},
        [10],
        [],
        "T5 V T5 V C",
    ),
    "steps do not realign to the unit": (
        {UNIT: 4, VALIDATE: 6, POLICY: "none"},
        [11],
        [],
        "T4 T2 V T4 T1 C V",
    ),
    "a checkpoint falls at each period": ({SAVE: 4}, [10], [], "T4 C T4 C T2 C V"),
    "a best checkpoint restarts the period": (
        {VALIDATE: 3, SAVE: 5},
        [9],
        [1, 2, 3],
        "T3 V C T3 V T2 C T1 V C",
    ),
    "a target restarts both periods": (
        {VALIDATE: 5, SAVE: 5},
        [2, 8],
        [],
        "T2 C V T5 V C T1 C V",
    ),
    "the policy all saves a worse result": (
        {VALIDATE: 1, POLICY: "all"},
        [3],
        [1, 2, 3],
        "T1 V C T1 V C T1 V C",
    ),
    "a tie is not better": ({VALIDATE: 2}, [5], [1, 1], "T2 V C T2 V T1 C V"),
    "larger can be better": (
        {VALIDATE: 2, SMALLER: False},
        [7],
        [2, 1, 3],
        "T2 V C T2 V T2 V C T1 C V",
    ),
    "the initial validation comes once, counts as best and is not saved": (
        {INITIAL: True, VALIDATE: 2},
        [3, 4],
        [1, 2],
        "V T2 V T1 C V T1 C V",
    ),
    "without records_per_epoch an epoch is the loader's length": (
        {VALIDATE: {"epochs": 1}},
        [15],
        [],
        "T10 V C T5 C V",
    ),
    "zero is off in any unit": (
        {VALIDATE: {"records": 0}, SAVE: {"epochs": 0}},
        [5],
        [],
        "T5 C V",
    ),
    "a first NaN is not best": ({VALIDATE: 2}, [3], [nan], "T2 V T1 C V"),
    "a NaN does not block a later best": (
        {VALIDATE: 2, SMALLER: False},
        [7],
        [1, nan, 2],
        "T2 V C T2 V T2 V C T1 C V",
    ),
    "an infinite first value is best": ({VALIDATE: 2}, [3], [inf], "T2 V C T1 C V"),
    "a target that was reached needs nothing more": ({}, [5, 5], [], "T5 C V"),
    "a tie in float64 is a tie, and a gain below float32's sight is a gain": (
        {VALIDATE: 2},
        [7],
        [0.1, 0.1, 0.1 - 1e-12],
        "T2 V C T2 V T2 V C T1 C V",
    ),
}

# Each row of ENDINGS has the fault, the workload that it strikes, all that is issued, and the final
# `last_ckpt`. The comment on EVERY_KIND shows what is issued with no fault.
EVERY_KIND = {UNIT: 2, VALIDATE: 4, SAVE: 6, POLICY: "none"}  # T2 T2 V T2 C T2 V T1 C V
ENDINGS = {
    "a stop in a step saves and does not validate": ("stop_requested", 2, "T2 T2 C", 4),
    "a stop in a validation saves": ("stop_requested", 3, "T2 T2 V C", 4),
    "a stop in a checkpoint costs no further workload": ("stop_requested", 5, "T2 T2 V T2 C", 6),
    "InvalidHP in a step saves no half-trained weights": ("invalid_hp", 2, "T2 T2", 0),
    "InvalidHP in a validation saves": ("invalid_hp", 3, "T2 T2 V C", 4),
    "InvalidHP in a checkpoint leaves last_ckpt alone": ("invalid_hp", 5, "T2 T2 V T2 C", 0),
}


@pytest.mark.parametrize(
    ("config", "targets", "metrics", "expected"), SCENARIOS.values(), ids=SCENARIOS
)
def test_schedule(config, targets, metrics, expected):
    trial = PaperTrial(config, metrics)
    for target in targets:
        assert trial.run(target)
    assert spell(trial.issued) == expected


@pytest.mark.parametrize(("fault", "at", "expected", "last_ckpt"), ENDINGS.values(), ids=ENDINGS)
def test_early_ending(fault, at, expected, last_ckpt):
    trial = PaperTrial(EVERY_KIND)
    assert not trial.run(9, fault, at)
    assert (spell(trial.issued), trial.state.last_ckpt) == (expected, last_ckpt)


def test_workloads_carry_the_step_and_the_batches_before_them():
    trial = PaperTrial({UNIT: 3})
    trial.run(5)
    numbers = [(each.step_id, each.total_batches_processed) for each in trial.issued]
    assert numbers == [(1, 0), (2, 3), (2, 5), (2, 5)]
    assert {each.origin for each in trial.issued} == {"schedule"}


def test_a_validation_that_is_due_on_resuming_comes_before_any_training():
    trial = PaperTrial(EVERY_KIND)
    trial.run(9, "preempt", 2)
    trial.run(9)
    assert spell(trial.issued) == "T2 T2 C V T2 C T2 V T1 C V"


def test_a_trial_without_validation_only_trains_and_saves():
    trial = PaperTrial({INITIAL: True, VALIDATE: 2}, validates=False)
    trial.run(5)
    assert spell(trial.issued) == "T5 C"


def test_a_suspended_step_is_finished_first_even_past_the_target():
    trial = PaperTrial()
    step = trial.next("T10")
    trial.suspend(step, 3)
    assert schedule.decide(trial.do("R").state, 5) == step


def test_a_callers_workloads_restart_the_periods():
    trial = PaperTrial({VALIDATE: 5, SAVE: 5, POLICY: "none"}).do("T3 V C")
    trial.run(9)
    assert spell(trial.issued[3:]) == "T5 V C T1 C V"


def test_a_trial_is_completed_only_at_max_length():
    state = PaperTrial({"searcher.max_length": {"epochs": 2}}).state
    assert [schedule.status_at(state, count) for count in (19, 20)] == ["paused", "completed"]


def test_epochs_are_unknown_until_a_worker_has_measured_the_loader():
    state = PaperTrial().state._replace(shape=None)
    assert schedule.resolve(state, Length(count=2, unit="epochs")) is None
    assert schedule.resolve(state, Length(count=8, unit="records")) == 2


def follow_trace(case):
    config, fault = dict(case["config"]), case["fault"] or {}
    searcher = config.pop("searcher")
    config["hyperparameters.global_batch_size"] = config.pop("global_batch_size")
    config[SMALLER] = searcher["smaller_is_better"]
    trial = PaperTrial(config, map(float, case["metrics"]))
    completed = []
    for op in case["ops"]:
        target = schedule.resolve(trial.state, Length(count=op, unit=searcher["unit"]))
        goes_on = trial.run(target, fault.get("type"), fault.get("at"))
        if trial.state.last_val == target:
            completed.append([op, trial.state.validation.metric])
        if not goes_on:
            break
    workloads = [
        [each.kind.value, each.step_id, each.num_batches, each.total_batches_processed]
        for each in trial.issued
    ]
    return {"workloads": workloads, "final": trial.counters, "ops_completed": completed}


@pytest.mark.skipif(not TRACES.exists(), reason="needs the traces of Determined's sequencer")
def test_the_schedule_matches_determineds_sequencer():
    cases = [json.loads(line) for line in TRACES.read_text().splitlines()]
    assert cases
    for case in cases:
        expected = case["expected"]
        expected["ops_completed"] = [[op, float(m)] for op, m in expected["ops_completed"]]
        actual = follow_trace(case)
        for key in actual:  # As JSON, in which NaN equals itself.
            assert json.dumps(actual[key]) == json.dumps(expected[key]), (case["id"], key)
