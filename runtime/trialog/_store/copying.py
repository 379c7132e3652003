"""Makes a consistent copy of a trial, which may be running."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

from trialog._core.state import State
from trialog._errors import ConfigError, LogCorrupted
from trialog._store.bucket.cache import CacheFolder
from trialog._store.bucket.requests import Cloud
from trialog._store.checkpoints import warn_of_damage
from trialog._store.disk import storage_errors
from trialog._store.folder import Folder
from trialog._store.log import create_log
from trialog._store.urls import Url
from trialog_wire import events

_ROUNDS = 5


def copy_trial(source: Folder, target: Folder, *, intact_part: bool = False) -> State:
    """Copy `source` to `target`, which appears whole or not at all, and return the copy's state."""
    source.require_trial()
    if target.path.is_relative_to(source.path):
        raise ConfigError(f"{target.path} lies in the trial itself. Choose a place outside it.")
    if target.holds_trial() or not target.is_empty():
        raise ConfigError(f"{target.path} is not empty. Choose a new place for the copy.")
    with storage_errors("use", target.path), draft_for(target, Cloud(), "copy") as draft:
        lock = draft.lock()
        try:
            draft.clear()
            state = _fill(source, draft, intact_part)
            if not isinstance(source.path, Url) and not isinstance(target.path, Url):
                _own_checkpoints(draft, state)
            target.adopt(draft)
        except BaseException:
            draft.disk.remove(draft.path)
            raise
        finally:
            lock.release()
    return state


@contextlib.contextmanager
def draft_for(target: Folder, cloud: Cloud, purpose: str) -> Iterator[Folder]:
    """A local folder in which to make a trial for `target.adopt`: beside it, or in the cache."""
    if not isinstance(target.path, Url):
        yield Folder(target.disk, target.path.with_name(f".{target.path.name}.{purpose}"))
        return
    cache = CacheFolder(target.disk, cloud, target.path)
    try:
        yield Folder(target.disk, cache.path / "scratch")
    finally:
        with contextlib.suppress(OSError):
            target.disk.remove(cache.path / "scratch")
        cache.release()


def _fill(source: Folder, draft: Folder, intact_part: bool) -> State:
    """Take the checkpoints of some moment, then the other files, and then the log up to there.

    A running trial may prune a checkpoint at any time. Then the copy moves on to a later moment.
    """
    problems: dict[str, str | None] = {}
    for _ in range(_ROUNDS):
        state, count, log_id = _read(source, intact_part)
        new = [each for each in state.checkpoints if each.uuid not in problems]
        problems |= {each.uuid: draft.take_checkpoint(source, each) for each in new}
        if not any(problems[each.uuid] for each in new):
            break
    drops: list[events.Event] = []
    for each in state.checkpoints:
        if problem := problems[each.uuid]:
            drops.append(drop := events.CheckpointDropped(each.uuid, problem, time=state.worked_at))
            warn_of_damage(source.shown(each.uuid), drop)
    for digest in {revision.code for revision in state.revisions}:
        if draft.record(source.read_code(digest)) != digest:
            raise LogCorrupted(
                f"The recorded code {digest:.16} in {source.path} was changed or lost, so a copy "
                "could not run. `trialog verify` says how to mend that."
            )
    source.copy_user_files(draft.path)
    if state.opened and not isinstance(source.path, Url):
        root = source.find_root(state)
        if str(root) != state.opened.root:  # The source has found it only by its own place.
            drops.append(draft.opened_event(root, state.worked_at))
    history = itertools.chain(itertools.islice(source.events(), count), drops)
    create_log(draft.disk, draft.log, log_id, history)
    state = draft.read_state()
    draft.sweep_checkpoints(state._replace(missing=()))
    return state


def _read(source: Folder, intact_part: bool) -> tuple[State, int, bytes]:
    """The state of a trial now, with its number of events and its log's id."""
    reader, state, count = source.reader(), None, 0
    try:
        for event in reader.read():
            state, count = source.fold(state, event), count + 1
    except LogCorrupted:
        if not intact_part or state is None:
            raise
    if state is None:
        raise source.no_events()
    if state.revision.trial_id != reader.log_id.hex():
        raise LogCorrupted(
            f"{source.path} is damaged before the point at which it was forked. Fork it again."
        )
    return state, count, reader.log_id


def _own_checkpoints(draft: Folder, state: State) -> None:
    """Replace hard links to the source by copies, since damage to one would be damage to both."""
    disk, copies = draft.disk, dict[str, Path]()
    for checkpoint in state.checkpoints:
        folder = draft.checkpoint(checkpoint.uuid)
        for name, digest in checkpoint.files.items():
            (disk.link if digest in copies else disk.copy)(
                copies.get(digest, folder / name), folder / "copied"
            )
            disk.publish(folder / "copied", folder / name)
            copies[digest] = folder / name
