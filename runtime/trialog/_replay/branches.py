"""Forks and exports. Each opens a branch of a trial at some batch, and trains it up to there."""

import contextlib
import functools
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

import trio

from trialog._coordinator.launch.variables import checked_changes
from trialog._coordinator.runtime import Coordinator, OpenTrial
from trialog._coordinator.trial.mode import RunMode
from trialog._core.lifecycle import Goal
from trialog._core.state import State
from trialog._errors import TrialLocked
from trialog._store.branch import At, BranchOptions, is_forked, write_branch
from trialog._store.config import StrPath
from trialog._store.copying import draft_for
from trialog._store.folder import Folder


async def fork(
    coordinator: Coordinator,
    source: StrPath,
    target: StrPath,
    options: BranchOptions,
    env: Mapping[str, str | None] | None = None,
) -> None:
    """Make the fork in a draft, and put that in place once it has a checkpoint."""
    coordinator.require_open()
    changes = checked_changes(env)
    parent, child = coordinator.folder(source), coordinator.folder(target)
    offload = coordinator.platform.offload
    if await offload(lambda: is_forked(parent, child, options)):
        return
    with draft_for(child, coordinator.platform.cloud, "fork") as draft:
        try:
            async with _open(coordinator, parent, draft, options, child, changes) as trial:
                await trial.pursue(Goal.PAUSE)
            with trio.CancelScope(shield=True):
                await offload(lambda: child.adopt(draft))
        except BaseException as error:
            if not isinstance(error, TrialLocked):  # A locked draft belongs to another process.
                await coordinator.clean_up(draft.path)
            raise


@contextlib.asynccontextmanager
async def rebuild(
    coordinator: Coordinator, path: StrPath, at: At, root: Path | None = None
) -> AsyncIterator[tuple[Path, State]]:
    """Yield a temporary checkpoint and the state after `at` batches. The trial is not changed."""
    async with coordinator.scratch("trialog-") as scratch:
        source, branch = coordinator.folder(path), coordinator.folder(scratch)
        how = BranchOptions(at, temporary=True, root=root)
        async with _open(coordinator, source, branch, how, branch, {}) as trial:
            saved = await trial.calls.call(trial.save)
        yield saved.path, trial.log.state


def _open(
    coordinator: Coordinator,
    source: Folder,
    draft: Folder,
    how: BranchOptions,
    target: Folder,
    env: dict[str, str | None],
) -> OpenTrial:
    parent = target.name_of(source)
    write = functools.partial(write_branch, coordinator.opener, source, draft, how, parent)
    return coordinator.open_branch(
        draft, write, RunMode(replaying=True, refuse_divergence=True, env=env)
    )
