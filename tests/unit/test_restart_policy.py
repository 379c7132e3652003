import pytest

from support.paper import PaperTrial, failure
from trialog._core.restarts import delay, verdict
from trialog._core.state import FailureStreak
from trialog_wire import events


def at(kind, *batches):
    return [failure(kind, batch_idx) for batch_idx in batches]


# Two restarts are allowed. Each row has the failures, and the status with which the last of them
# ends the trial, if it does.
SCENARIOS = {
    "two restarts are allowed": (at("exit", 3, 3), None),
    "a third failure is the end": (at("exit", 3, 3, 3), "failed"),
    "failures at no batch count too": (at("hang", None, None, None), "failed"),
    "a new batch starts the count again": (at("exit", 1, 1, 2, 2, 3, 3), None),
    "a batch that was reached before is no progress": (at("exit", 5, 1, 2), "failed"),
    "one exception twice at one batch is reproducible": (at("exception", 3, 3), "failed"),
    "its message may differ": ([failure(message="at 0x1"), failure(message="at 0x2")], "failed"),
    "another batch is another failure": (at("exception", 3, 2), None),
    "another type is another failure": ([failure(), failure(type="KeyError")], None),
    "an error of the world is never reproducible": (at("transient", 3, 3), None),
    "misuse is not tried again": (at("misuse", 3), "failed"),
    "running out of memory twice has its own status": (at("out_of_memory", 3, 3), "out_of_memory"),
}


def lose(trial, cause):
    trial.log(events.WorkerLost(failure=cause))
    return verdict(trial.state.streak, trial.state.settings)


@pytest.mark.parametrize(("failures", "ending"), SCENARIOS.values(), ids=SCENARIOS)
def test_restart_policy(failures, ending):
    trial = PaperTrial({"max_restarts": 2})
    assert [lose(trial, each) for each in failures] == [None] * (len(failures) - 1) + [ending]
    assert trial.state.restarts == len(failures) - bool(ending)


def test_with_no_restarts_the_first_failure_is_the_end():
    assert lose(PaperTrial({"max_restarts": 0}), failure("exit")) == "failed"


@pytest.mark.parametrize(("between", "ending"), [("T1", None), ("V", None), ("R", "failed")])
def test_only_work_that_was_asked_for_ends_a_streak(between, ending):
    trial = PaperTrial({"max_restarts": 1})
    lose(trial, failure("exit"))
    assert lose(trial.do(between), failure("exit")) == ending


def test_a_new_writer_starts_with_a_clean_slate():
    trial = PaperTrial()
    lose(trial, failure())
    trial.log(events.TrialOpened(format=1, root="/", root_from_trial=".."))
    assert lose(trial, failure()) is None


def test_the_first_restart_is_immediate_and_later_ones_back_off_to_a_limit():
    delays = [delay(FailureStreak(count=count)) for count in (1, 2, 3, 4, 100, 10**6)]
    assert delays == [0, 0.25, 0.5, 1, 30, 30]
