"""Brings restored workers to the end of the log, and checks that they get the logged results."""

import itertools
import logging

from attrs import evolve

from trialog._coordinator.trial import saving
from trialog._coordinator.trial.session import WorkerSession
from trialog._coordinator.trial.worker_group import Interrupted
from trialog._core.bursts import logged_bursts
from trialog._core.restore import divergence, position_after
from trialog_wire import events, messages
from trialog_wire.workloads import Failure, Saved, Suspended


async def catch_up(session: WorkerSession) -> None:
    """Repeat the logged workloads of the session's plan. If interrupted, it can be run again."""
    await saving.rewrite_if_pending(session)
    logged = session.log.read(session.position.seq + 1)
    planned = itertools.takewhile(lambda event: event.seq <= session.plan.end.seq, logged)
    for answer, more in logged_bursts(e for e in planned if isinstance(e, events.Answer)):
        if isinstance(answer.response, Saved):
            continue
        while session.position < position_after(answer):
            if not session.workers.in_burst:
                if session.lifecycle().is_interrupted:
                    raise Interrupted
                await saving.between_workloads(session)
            await _repeat(session, answer, more)
        await saving.rewrite_if_pending(session)
    if session.has_diverged:  # The log cannot rebuild these weights, so they must be saved.
        if session.position != session.timer.saved:
            await saving.begin_save(session, automatic=False)
        await saving.wait_for_write(session)
    session.caught_up = True


async def _repeat(session: WorkerSession, answer: events.Answer, more: int) -> None:
    """Run one logged workload again and compare its result, unless it is suspended on the way."""
    goal = position_after(answer)
    suspend_at = goal.batches if isinstance(answer.response, Suspended) else None
    result = await session.execute(messages.Execute(answer.workload, True, suspend_at, more))
    if isinstance(result, Suspended):
        batches = answer.workload.total_batches_processed + result.batches_done
        if batches < goal.batches:
            session.position = evolve(session.position, batches=batches)
            return
    session.position = goal
    difference = divergence(answer, result)
    session.log.append(events.WorkloadRepeated(answer.workload, difference is None))
    if difference and not session.has_diverged:
        session.has_diverged = True
        _report(session, difference)


def _report(session: WorkerSession, difference: events.Diverged) -> None:
    if session.cut_at is not None and difference.batch_idx < session.cut_at:
        text = (
            f"The config or the code changes after {session.cut_at} batches, between a forward "
            "pass and its backward pass, and no checkpoint can hold that graph. Fork the trial "
            "just after a backward pass, and make the change there."
        )
        session.fail(None, Failure("misuse", "InvalidTrial", text, session.cut_at))
    session.log.append(difference)
    message = (
        f"The trial does not repeat itself: at batch {difference.batch_idx}, "
        f"{difference.metric} was {difference.logged!r:.80} and is now "
        f"{difference.repeated!r:.80}. The usual causes are state that could not be saved, "
        "and changed data or hardware."
    )
    strict = session.log.state.settings.reproducibility.deterministic == "strict"
    if strict or session.mode.refuse_divergence:
        session.fail(None, Failure("misuse", "Diverged", message, difference.batch_idx))
    logging.getLogger("trialog").warning("%s It goes on from the new weights.", message)
