"""The worker's side of the protocol, fed by hand."""

import pytest

from support.paper import failure, trained
from trialog._failures import DescribedError
from trialog._worker.protocol import WorkerProtocol
from trialog_wire.messages import Act, Execute, Reply, Request, Suspend, Trapped, Written
from trialog_wire.workloads import Workload

STEP = Workload(Workload.Kind.RUN_STEP, 1, 2, 0)


def working(traps=(), **options):
    protocol = WorkerProtocol()
    assert protocol.receive(Request(1, Execute(STEP, **options), list(traps)), now=0) == []
    return protocol


def test_a_repeated_request_gets_the_same_replies_and_is_not_done_twice():
    protocol, report = working(), Written("uuid", "digest", {})
    again = Request(1, protocol.command)
    assert protocol.is_working_on(again)
    assert protocol.receive(again, 0) == []
    reply = protocol.answer(trained(), 0)
    protocol.keep_report(report)
    assert protocol.receive(again, 0) == [reply, report]
    assert protocol.command is None


def test_a_later_request_is_taken_only_once_the_command_is_answered():
    protocol, later = working(), Request(2, Execute(STEP, replaying=True))
    protocol.receive(later, 0)
    assert protocol.answer(trained(), 0).number == 1
    protocol.receive(later, 0)
    assert protocol.command == later.command


def test_a_burst_gives_its_steps_in_turn():
    protocol, seen = working(more=2), []
    while command := protocol.command:
        reply = protocol.answer(trained(), 0)
        seen.append((command.workload.total_batches_processed, reply.index, reply.goes_on))
    assert seen == [(0, 0, True), (2, 1, True), (4, 2, False)]


@pytest.mark.parametrize(
    ("suspended", "result", "seconds", "goes_on"),
    [
        (0, trained(), 0, True),
        (1, trained(), 0, False),
        (0, trained(), 1, False),
        (0, failure(), 0, False),
    ],
    ids=["a stale suspension", "a suspension", "a slow step", "a failure"],
)
def test_what_ends_a_burst(suspended, result, seconds, goes_on):
    protocol = working(more=2)
    protocol.receive(Suspend(suspended), 0)
    assert protocol.answer(result, seconds).goes_on == goes_on == (protocol.command is not None)


def test_a_reply_that_cannot_be_sent_is_replaced_for_good():
    protocol = working(more=2)
    protocol.answer(trained(), 0)
    assert protocol.answer_instead(failure()) == Reply(1, failure())
    assert protocol.receive(Request(1, Execute(STEP)), 0) == [Reply(1, failure())]


def test_a_planned_suspension_comes_before_a_trap():
    protocol = working(traps=[1], suspend_from=1)
    assert (protocol.before_batch(0), protocol.is_suspending) == (None, False)
    assert (protocol.before_batch(1), protocol.is_suspending) == (None, True)


@pytest.mark.parametrize("action", ["go-on", "hang"])
def test_a_trap_holds_the_worker_until_the_coordinator_acts(action):
    protocol = working(traps=[1])
    assert [protocol.before_batch(0), protocol.before_batch(1)] == [None, Trapped(1)]
    protocol.receive(Suspend(1), 0)
    assert protocol.is_trapped
    protocol.receive(Act(action), 0)
    assert (protocol.is_trapped, protocol.is_hung) == (False, action == "hang")


@pytest.mark.parametrize(
    ("action", "kind"), [("raise", "exception"), ("out-of-memory", "out_of_memory")]
)
def test_an_injected_error_has_the_batch_of_its_trap(action, kind):
    protocol = working(traps=[1])
    protocol.before_batch(1)
    with pytest.raises(DescribedError) as raised:
        protocol.receive(Act(action), 0)
    assert (raised.value.failure.kind, raised.value.failure.batch_idx) == (kind, 1)
