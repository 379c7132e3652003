"""The lifecycle's three functions, each as a table."""

import functools
import math
import signal

import pytest
from attrs import evolve

from support.paper import PaperTrial, failure
from trialog._core.lifecycle import (
    Action,
    Goal,
    Input,
    Lifecycle,
    RecoveryPlan,
    WorkerStatus,
    advance,
    halt_status,
    recovery,
    transition,
)
from trialog_wire import events


def after(inputs):
    return functools.reduce(advance, (Input[name] for name in inputs.split()), Lifecycle())


# The inputs so far, and what is then true.
INPUTS = [
    ("", ""),
    ("CALL_BEGAN WORKLOAD_ISSUED WORKLOAD_ENDED CALL_ENDED", ""),
    ("PREEMPTION_REQUESTED", "preempting is_interrupted is_urgent"),
    ("PREEMPTION_REQUESTED CALL_BEGAN CALL_ENDED", "preempting is_interrupted is_urgent"),
    ("WORKLOAD_ISSUED PREEMPTION_REQUESTED", "preempting issued is_interrupted is_urgent"),
    ("PREEMPTION_REQUESTED PREEMPTED", "preempting preempted is_interrupted is_urgent"),
    ("PREEMPTION_REQUESTED PREEMPTED CALL_ENDED", ""),
    (
        "PREEMPTION_REQUESTED PREEMPTED CALL_CANCELLED CALL_ENDED",
        "preempting is_interrupted is_urgent",
    ),
    ("CALL_BEGAN CALL_CANCELLED", "cancelled is_interrupted"),
    ("CALL_BEGAN WORKLOAD_ISSUED CALL_CANCELLED", "cancelled issued"),
    ("CALL_BEGAN WORKLOAD_ISSUED CALL_CANCELLED WORKLOAD_ENDED", "cancelled is_interrupted"),
    ("CALL_BEGAN CALL_CANCELLED CALL_ENDED", ""),
    ("SLOTS_WANTED", "evicted is_urgent"),
    ("SLOTS_WANTED SLOTS_FREED", ""),
    ("SLOTS_TAKEN CALL_ENDED", "yielding is_interrupted is_urgent"),
    ("SLOTS_TAKEN SLOTS_FREED", ""),
    ("URGENT_CALL_MADE", "urgent_calls"),
    ("URGENT_CALL_MADE URGENT_CALLS_BEGAN URGENT_CALLS_ENDED", ""),
    ("HALT_REQUESTED WORKERS_ENDED", ""),
    ("PREEMPTION_REQUESTED PREEMPTED CALL_BEGAN CALL_ENDED", "preempting is_interrupted is_urgent"),
    ("PAUSED_FROM_OUTSIDE", "paused is_interrupted"),
    ("PAUSED_FROM_OUTSIDE CALL_ENDED", ""),
]


@pytest.mark.parametrize(("inputs", "true"), INPUTS)
def test_inputs(inputs, true):
    names = (*Lifecycle._fields, "is_interrupted", "is_urgent")
    lifecycle = after(inputs)
    assert [
        it for it in names if getattr(lifecycle, it) not in (False, None, math.inf)
    ] == true.split()


def test_the_earliest_deadline_holds_until_what_set_it_is_over():
    lifecycle = advance(after("CALL_BEGAN"), Input.SLOTS_TAKEN, 5)
    for deadline in (9, math.inf):
        lifecycle = advance(lifecycle, Input.PREEMPTION_REQUESTED, deadline)
    deadlines = [lifecycle.deadline]
    for each in (Input.SLOTS_FREED, Input.PREEMPTED, Input.CALL_ENDED):
        deadlines.append((lifecycle := advance(lifecycle, each)).deadline)
    assert deadlines == [5, 9, 9, math.inf]


def state_of(log):
    """A running trial. Each word of `log` is something that has happened to it."""
    trial = PaperTrial({"searcher.max_length": 5, "max_restarts": 1})
    trial.log(events.TrialResumed())
    for word in log.split():
        match word:
            case "trained" | "saved":
                trial.do("T5" if word == "trained" else "C")
            case "uncommitted":
                trial.answer(trial.next("C"), commit=False)
            case "amended":
                trial.amend({"scheduling_unit": 3})
            case "reached":
                trial.log(events.TargetReached(5, {}))
            case "paused" | "failed":
                trial.log(events.TrialHalted(word))
            case _:
                trial.fail(
                    trial.next("V" if word == "refused-in-validation" else "T1"), FAILURES[word]
                )
    return trial.state


def workers_of(name, state):
    at_end = WorkerStatus(len(state.revisions) - 1, state.position)
    return {
        "none": None,
        "restored": at_end._replace(position=state.fresh, caught_up=False),
        "ready": at_end,
        "in a burst": at_end._replace(in_burst=True),
        "out of sync": at_end._replace(in_sync=False),
        "outdated": at_end._replace(revision=0),
        "at a past boundary": at_end._replace(revision=0, position=state.fresh),
    }[name]


# The goal, the inputs, the log and the workers; then the action and the goals that remain.
STEPS = [
    ("WORK", "", "", "none", "START_WORKERS", "WORK"),
    ("WORK", "", "trained", "restored", "CATCH_UP", "WORK"),
    ("WORK", "", "trained amended", "outdated", "HAND_OVER", "WORK"),
    ("WORK", "", "trained", "ready", "ISSUE", ""),
    ("WORK", "PREEMPTION_REQUESTED", "trained", "ready", "INTERRUPT", ""),
    ("WORK", "CALL_CANCELLED", "trained", "ready", "INTERRUPT", ""),
    ("WORK", "WORKLOAD_ISSUED CALL_CANCELLED", "trained", "ready", "ISSUE", ""),
    ("WORK", "PREEMPTION_REQUESTED", "trained", "in a burst", "FOLLOW_BURST", ""),
    ("WORK", "SLOTS_TAKEN", "trained", "ready", "", "YIELD WORK"),
    ("WORK", "SLOTS_TAKEN", "trained", "restored", "", "YIELD WORK"),
    ("WORK", "SLOTS_TAKEN", "trained", "in a burst", "FOLLOW_BURST", ""),
    ("WORK", "SLOTS_TAKEN PREEMPTION_REQUESTED", "trained", "ready", "INTERRUPT", ""),
    ("WORK", "URGENT_CALL_MADE", "trained", "ready", "RUN_URGENT_CALLS", "WORK"),
    ("WORK", "URGENT_CALL_MADE", "trained", "none", "RUN_URGENT_CALLS", "WORK"),
    ("WORK", "URGENT_CALL_MADE", "trained", "restored", "CATCH_UP", "WORK"),
    ("WORK", "PAUSED_FROM_OUTSIDE", "trained", "ready", "INTERRUPT", ""),
    ("YIELD", "SLOTS_TAKEN", "trained", "restored", "TRY_TO_SAVE", "GIVE_WAY"),
    ("GIVE_WAY", "SLOTS_TAKEN", "trained", "ready", "GIVE_WAY", ""),
    ("PREPARE", "", "trained amended", "outdated", "HAND_OVER", "PREPARE"),
    ("PREPARE", "", "trained", "ready", "", ""),
    ("REACH_END", "", "trained amended", "outdated", "", ""),
    ("REACH_END", "", "trained amended trained", "at a past boundary", "HAND_OVER", "REACH_END"),
    ("COMMIT", "", "trained", "none", "", ""),
    ("COMMIT", "", "trained", "restored", "FINISH_CHECKPOINT", ""),
    ("COMMIT", "", "trained uncommitted", "none", "START_WORKERS", "COMMIT"),
    ("COMMIT", "", "trained uncommitted", "ready", "FINISH_CHECKPOINT", ""),
    ("SAVE", "", "trained", "none", "", "COMMIT SAVE_IF_NEEDED"),
    ("SAVE_IF_NEEDED", "", "trained saved", "none", "", ""),
    ("SAVE_IF_NEEDED", "", "saved trained", "none", "", "CHECKPOINT SAVE_IF_NEEDED"),
    ("CHECKPOINT", "", "trained", "none", "START_WORKERS", "CHECKPOINT"),
    ("CHECKPOINT", "", "trained amended", "outdated", "TAKE_CHECKPOINT", ""),
    ("PAUSE", "", "trained", "none", "", "SAVE HALT"),
    ("PAUSE", "", "", "ready", "", "HALT"),
    ("PAUSE", "", "trained failed", "none", "", "HALT"),
    ("PAUSE", "", "trained refused", "none", "", "HALT"),
    ("STOP", "", "trained", "ready", "", "SAVE HALT"),
    ("STOP", "", "trained failed", "none", "", ""),
    ("PREEMPT", "PREEMPTION_REQUESTED", "trained", "restored", "TRY_TO_SAVE", "HALT"),
    ("PREEMPT", "PREEMPTION_REQUESTED", "trained", "none", "", "HALT"),
    ("CLOSE", "", "trained", "ready", "", "COMMIT PAUSE"),
    ("CLOSE", "", "trained", "none", "", "HALT"),
    ("CLOSE", "", "trained paused", "none", "", ""),
    ("CLOSE_NOW", "", "trained", "ready", "TRY_TO_SAVE", "HALT"),
    ("STOP_NOW", "", "trained", "ready", "TRY_TO_SAVE", "HALT"),
    ("HALT", "", "trained", "ready", "HALT", ""),
]


@pytest.mark.parametrize(("goal", "inputs", "log", "workers", "action", "then"), STEPS)
def test_steps(goal, inputs, log, workers, action, then):
    state = state_of(log)
    step = transition(Goal[goal], after(inputs), state, workers_of(workers, state))
    assert step == (Action[action] if action else None, tuple(Goal[each] for each in then.split()))


def test_the_tables_have_every_input_goal_and_action():
    assert {name for inputs, _ in INPUTS for name in inputs.split()} == set(Input.__members__)
    assert {row[0] for row in STEPS} == set(Goal.__members__)
    assert {row[4] for row in STEPS} == {"", *Action.__members__}


@pytest.mark.parametrize(
    ("goal", "log", "status"),
    [
        ("STOP", "trained", "stopped"),
        ("PREEMPT", "trained", "preempted"),
        ("PAUSE", "trained", "paused"),
        ("CLOSE_NOW", "trained", "paused"),
        ("CLOSE", "trained reached", "completed"),
        ("CLOSE", "trained refused", "invalid_hp"),
        ("PAUSE", "trained failed", "failed"),
    ],
)
def test_the_status_at_a_halt(goal, log, status):
    assert halt_status(Goal[goal], state_of(log)) == status


FAILURES = {
    "raised": failure("exception"),
    "hung": failure("hang"),
    "killed": evolve(failure("exit"), signal=signal.SIGKILL),
    "refused": failure("invalid_hp"),
    "refused-in-validation": failure("invalid_hp"),
}
# The log, which ends with the failure; the inputs and the workers; and what follows.
RECOVERIES = [
    ("trained", "", "restored", RecoveryPlan("kill", "retry")),
    ("trained", "SLOTS_WANTED", "ready", RecoveryPlan("kill", "retry", interrupts=True)),
    ("raised", "", "ready", RecoveryPlan("shut down", "retry")),
    ("raised raised", "", "ready", RecoveryPlan("shut down", "end", "failed")),
    ("killed", "SLOTS_WANTED", "ready", RecoveryPlan("kill", "retry")),
    ("hung", "", "ready", RecoveryPlan("kill", "retry")),
    ("hung", "SLOTS_WANTED", "ready", RecoveryPlan("kill", "retry", interrupts=True)),
    ("trained amended raised raised", "", "outdated", RecoveryPlan("shut down", "skip revision")),
    ("trained amended killed killed", "", "outdated", RecoveryPlan("kill", "end", "failed")),
    ("refused", "", "ready", RecoveryPlan("shut down", "end")),
    ("trained refused-in-validation", "", "ready", RecoveryPlan("keep", "end")),
    ("trained refused-in-validation", "", "restored", RecoveryPlan("shut down", "end")),
    ("trained refused-in-validation", "", "out of sync", RecoveryPlan("shut down", "end")),
]


@pytest.mark.parametrize(("log", "inputs", "workers", "expected"), RECOVERIES)
def test_recoveries(log, inputs, workers, expected):
    state, cause = state_of(log), FAILURES.get(log.split()[-1])
    assert recovery(cause, after(inputs), state, workers_of(workers, state)) == expected


def test_a_single_attempt_is_never_repeated_and_later_restarts_wait():
    trial = PaperTrial()
    for _ in range(3):
        trial.fail(trial.next("T1"), FAILURES["killed"])
    arguments = FAILURES["killed"], Lifecycle(), trial.state, workers_of("ready", trial.state)
    assert recovery(*arguments) == RecoveryPlan("kill", "retry", delay=0.5)
    assert recovery(*arguments, single_attempt=True) == RecoveryPlan("kill", "end", "failed")
