"""Has new workers build the trial, and restore its checkpoint."""

import logging

from trialog._coordinator.trial.session import WorkerSession
from trialog._core.config.parsing import unparse
from trialog._core.skipping import with_skips
from trialog_wire import events, messages


async def start(session: WorkerSession, default_threads: int) -> None:
    """Log `WorkerStarted`, or drop a damaged checkpoint and raise `WorkerUnusable`."""
    state, folder, plan = session.log.state, session.log.folder, session.plan
    revision, checkpoint = state.revisions[plan.revision], plan.checkpoint
    threads = revision.settings.resources.threads or state.threads or default_threads
    stored = None
    if checkpoint:
        path, files = str(folder.checkpoint(checkpoint.uuid)), dict(checkpoint.files)
        chunks = folder.chunks(checkpoint.uuid)
        stored = messages.StoredCheckpoint(checkpoint.uuid, path, files, plan.start.batches, chunks)
    skipped = {each for each in state.skipped if each != session.mode.sought_nan}
    command = messages.Start(
        revision.trial_id,
        unparse(with_skips(revision.settings, skipped)),
        unparse(state.revisions[0].settings),
        state.opened.root if state.opened else str(folder.path),
        str(folder.code(revision.code)),
        str(folder.output),
        threads,
        stored,
        replaying=session.mode.replaying or not session.status.is_current(state),
        rendezvous=str(session.workers.scratch / "rendezvous"),
        probe=session.mode.probe,
        engine_scheme=state.engine_scheme,
        build=revision.build,
        has_fallen_back=state.has_fallen_back,
        side_files=session.mode.side_files
        or (str(folder.scratch / "files") if session.mode.replaying else None),
        bucket=folder.access(),
    )
    ready = await session.ask(command)
    if isinstance(ready, messages.Damaged):
        await session.drop_restored(ready)
    assert isinstance(ready, messages.Ready), ready
    _warn_if_changed(dict(state.environment or ready.environment), ready.environment)
    if state.shape and state.steps_completed and revision is state.revision:
        lengths = state.shape.loader_length, ready.shape.loader_length
        _warn_if_changed(*({"the training loader's length": str(each)} for each in lengths))
    session.has_callbacks = ready.has_callbacks
    restored, pids = stored.uuid if stored else None, session.workers.pids
    session.log.append(
        events.WorkerStarted(
            pids[0],
            plan.revision,
            restored,
            ready.shape,
            threads,
            ready.environment,
            pids,
            ready.build,
        )
    )


def _warn_if_changed(before: dict[str, str], now: dict[str, str]) -> None:
    if keys := [key for key in now if before.get(key) != now[key]]:
        changes = "; ".join(f"{key} {before.get(key)} is now {now[key]}" for key in keys)
        logging.getLogger("trialog").warning(
            "Results may differ from an undisturbed run's: %s.", changes
        )
