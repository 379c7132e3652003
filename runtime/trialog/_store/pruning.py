"""Drops checkpoints of a trial that no coordinator has open."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from trialog._core.config.amendments import changes
from trialog._core.config.parsing import unparse
from trialog._core.fold import apply
from trialog._core.retention import expired
from trialog._core.state import Checkpoint, State
from trialog._errors import ConfigError, LogCorrupted, TrialLocked
from trialog._store.disk import writing
from trialog._store.folder import Folder
from trialog._store.log import LogWriter
from trialog._store.opening import Folded, overridden
from trialog_wire import events


def prune(
    folder: Folder, overrides: Mapping[str, Any], now: float
) -> tuple[list[Checkpoint], State]:
    """Log a new retention, and drop what it does not keep. Return those, and the state after."""
    folder.require_log()
    if folder.presence():  # A bucket's lock would not refuse.
        raise TrialLocked(f"The trial in {folder.path} is in use{folder.holder()}. Pause it first.")
    with contextlib.ExitStack() as stack:
        stack.callback((lock := folder.lock()).release)
        writer = folder.writer(lock, (folded := Folded(folder)).add)
        stack.callback(writer.close)
        settings = overridden(folded.state.settings, overrides)
        changed = changes(folded.state.settings, settings)
        if other := [key for key in changed if not key.startswith("checkpoint_storage.")]:
            raise ConfigError(f"prune sets only keys of checkpoint_storage. Leave out {other[0]}.")
        writer.recover()
        state = folded.state
        if changed:
            amended = events.TrialAmended(unparse(settings), state.revision.code)
            state = apply(state, writer.append(amended, now))
        dropped = expired(state)
        drops = [events.CheckpointDropped(each.uuid) for each in dropped]
        drop_checkpoints(folder, writer, drops, now)
    for drop in drops:
        state = apply(state, drop)
    return dropped, state


def drop_checkpoints(
    folder: Folder, writer: LogWriter, drops: Sequence[events.CheckpointDropped], now: float
) -> None:
    for drop in drops:
        writer.append(drop, now)
    writer.sync()
    writer.seal(now)
    for drop in drops:
        with writing(folder.path), contextlib.suppress(LogCorrupted, NotADirectoryError):
            if not drop.may_turn_up:
                folder.remove_checkpoint(drop.uuid)
    writer.sync()  # A bucket learns of the removals in this way.
    writer.finish()
