"""Has workers take a snapshot, when a caller asks for a checkpoint or the timer says one is due.

The session's `Committer` then follows the snapshot's write, while the trial goes on.
"""

import uuid

from trialog._coordinator.trial.session import WorkerSession
from trialog._core.checkpoint_timer import PendingWrite
from trialog._core.schedule import next_workload
from trialog_wire import events, messages
from trialog_wire.workloads import RUNTIME, Saved, Workload


async def issue_checkpoint(
    session: WorkerSession, workload: Workload, automatic: bool = False
) -> Saved:
    """Run a checkpoint workload. It is answered once the snapshot is taken, before the write."""
    await wait_for_write(session)
    session.log.append(events.WorkloadIssued(workload))
    write = _new_write(session, automatic)
    saved = await session.committer.snapshot(write, session.mode.replaying, workload)
    session.log_answer(workload, saved)
    return saved


async def begin_save(session: WorkerSession, *, automatic: bool) -> None:
    """Take a snapshot that no caller asked for, and begin to write it."""
    if session.status.is_current(state := session.log.state):
        workload = next_workload(state, Workload.Kind.CHECKPOINT_MODEL, origin=RUNTIME)
        await issue_checkpoint(session, workload, automatic)
    else:  # A workload can be logged only at the end of the log, so this snapshot gets none.
        await _snapshot_unlogged(session, _new_write(session, automatic))


async def save(session: WorkerSession, *, even_if_fresh: bool = False) -> None:
    """Return once a checkpoint of the workers' position is committed."""
    if session.position != session.timer.saved or even_if_fresh:
        await begin_save(session, automatic=False)
    await require_commit(session)


async def between_workloads(session: WorkerSession) -> None:
    """Do what the checkpoint timer asks for, and run the hooks of any new commit."""
    wanted, session.wants_save = session.wants_save, False
    if wanted and session.position != session.timer.saved:
        await begin_save(session, automatic=True)
    match session.timer.take_due(session.log.state, session.position):
        case "urgent save":
            await begin_save(session, automatic=True)
            # The worker may not live through another batch, so the write comes first.
            await session.committer.wait_for_write(may_stall=False)
        case "save":
            await begin_save(session, automatic=True)
        case "retry":
            await session.committer.write_again()
    await _run_commit_hooks(session)


async def rewrite_if_pending(session: WorkerSession) -> None:
    """If the log has a checkpoint here that was never committed, write it under the same uuid."""
    pending = session.log.state.pending
    if pending and pending.position == session.position:
        write = PendingWrite(pending.uuid, session.position, pending.automatic)
        await _snapshot_unlogged(session, write)
        await wait_for_write(session)


async def require_commit(session: WorkerSession) -> None:
    """Return once the latest snapshot is committed, or raise `CheckpointUnwritable`."""
    await session.committer.require_commit(lambda: session.lifecycle().is_urgent)
    await _run_commit_hooks(session)


async def wait_for_write(session: WorkerSession) -> None:
    """As `require_commit`, but the trial goes on without a checkpoint that keeps failing."""
    await session.committer.wait_for_write()
    await _run_commit_hooks(session)


async def _snapshot_unlogged(session: WorkerSession, write: PendingWrite) -> None:
    await wait_for_write(session)
    await session.committer.snapshot(write, True, None)


async def _run_commit_hooks(session: WorkerSession) -> None:
    if (name := session.committer.take_new_commit()) and session.has_callbacks:
        await session.ask(messages.RunCommitHooks(name, str(session.log.folder.checkpoint(name))))


def _new_write(session: WorkerSession, automatic: bool) -> PendingWrite:
    name = str(uuid.UUID(session.platform.new_id(), version=4))
    return PendingWrite(name, session.position, automatic)
