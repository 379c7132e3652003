"""Runs a new workload on workers that are at the end of the log, and logs its answer."""

import logging

from attrs import evolve

from trialog._coordinator.trial import saving
from trialog._coordinator.trial.session import WorkerSession
from trialog._core.restore import rows_between
from trialog._core.schedule import next_workload
from trialog_wire import events, messages
from trialog_wire.workloads import SCRIPT, Ended, Response, Suspended, Validated, Workload

_VALIDATION = Workload.Kind.COMPUTE_VALIDATION_METRICS


async def perform(session: WorkerSession, workload: Workload, more: int = 0) -> Response | None:
    """Return the response, or None for a suspended step. `more` steps may follow in a burst."""
    if workload.kind is Workload.Kind.CHECKPOINT_MODEL:
        return await saving.issue_checkpoint(session, workload)
    if not session.workers.in_burst:
        await saving.between_workloads(session)
    session.log.append(events.WorkloadIssued(workload))
    result = await session.execute(messages.Execute(workload, session.mode.replaying, more=more))
    if isinstance(result, Suspended):
        logged = session.position.batches - workload.total_batches_processed
        if result.batches_done > logged:
            new_rows = rows_between(result, logged, result.batches_done) if logged else result
            session.log_answer(workload, new_rows)
        return None
    if isinstance(result, messages.ShortStep):
        workload, result = evolve(workload, num_batches=result.batches), result.response
    elif isinstance(result, Ended):
        workload = next_workload(session.log.state, Workload.Kind.TERMINATE, origin=SCRIPT)
    elif isinstance(result, Validated) and workload.kind is not _VALIDATION:
        workload = next_workload(session.log.state, _VALIDATION, origin=SCRIPT)
    had_nan = session.log.state.first_nan is not None
    session.log_answer(workload, result)
    if not had_nan and (batch_idx := session.log.state.first_nan) is not None:
        logging.getLogger("trialog").warning("The loss of batch %d is not finite.", batch_idx)
    return result
