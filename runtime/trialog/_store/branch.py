"""A new trial folder that shares another's history up to a batch."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from attrs import Factory, evolve, frozen

from trialog._core.amendments import check_length
from trialog._core.parsing import simplify, unparse
from trialog._core.restore import position_after
from trialog._core.state import State
from trialog._errors import ConfigError, TrialLocked
from trialog._store.checkpoints import damage
from trialog._store.code import read_recorded
from trialog._store.disk import writing
from trialog._store.folder import Folder
from trialog._store.log import create_log
from trialog._store.opening import Opener, overridden, warn_of_damage
from trialog_wire import events
from trialog_wire.codec import pack, same_bits, unpack
from trialog_wire.frames import FORMAT
from trialog_wire.workloads import Suspended, Trained

At = int | Literal["best", "latest"] | None

_NAME_CODE = (events.TrialCreated, events.TrialAmended, events.TrialForked)


@frozen
class Branching:
    at: At = None
    overrides: Mapping[str, Any] = Factory(dict)
    current_code: bool = False
    temporary: bool = False
    """The branch goes before its source does, so it need not own its checkpoint."""


@frozen
class Copying:
    """A replay's copy: the log up to `end`, with a checkpoint from no later than `start`."""

    start: int
    end: int
    current_code: Literal["from the start", "at the end"] | None


def write_branch(opener: Opener, source: Folder, target: Folder, how: Branching) -> None:
    """Fill the locked `target` anew. Its checkpoint is the nearest, and may trail its log."""
    for name in target.disk.names(target.path):
        if name != "trial.lock":
            target.disk.remove(target.path / name)
    whole = source.read_state()
    batches = batch_count(whole, how.at, source.path)
    root = source.find_root(whole)
    trial_id = opener.new_id()

    def history() -> Iterator[events.Event]:
        state = None
        for event in _prefix(source, batches):
            state = source.fold(state, event)
            yield event
        assert state, "read_state has found the first event"
        searcher = evolve(state.settings.searcher, max_length=whole.settings.searcher.max_length)
        settings = overridden(evolve(state.settings, searcher=searcher), how.overrides)
        if how.overrides:
            check_length(state._replace(suspended=None), settings)
        opener.check(settings)
        for digest in {revision.code for revision in state.revisions}:
            target.record(read_recorded(source.disk, source.code(digest)))
        code = state.revision.code
        if how.current_code or settings.entrypoint != state.settings.entrypoint:
            code = target.record(opener.current_code(source, state, root, settings))
        parent, now = os.path.relpath(source.path, target.path), opener.now()
        overrides = simplify(how.overrides)
        yield events.TrialForked(
            trial_id, unparse(settings), code, parent, overrides, batches, time=now
        )
        yield events.TrialOpened(FORMAT, str(root), os.path.relpath(root, target.path), time=now)
        for commit in _link_nearest(source, target, whole, state, batches, how.temporary):
            yield evolve(commit, time=now)

    create_log(target.disk, target.log, bytes.fromhex(trial_id), history())


def write_copy(opener: Opener, source: Folder, target: Folder, how: Copying) -> None:
    """As `write_branch`, but it stays the same trial, so it needs no new worker at the end."""
    whole = source.read_state()
    root, code = source.find_root(whole), None
    if how.current_code:
        code = target.record(opener.current_code(source, whole, root, whole.settings))

    def history() -> Iterator[events.Event]:
        state = None
        for event in _prefix(source, how.end):
            if code and how.current_code == "from the start" and isinstance(event, _NAME_CODE):
                event = evolve(event, code=code)
            state = source.fold(state, event)
            yield event
        assert state, "read_state has found the first event"
        for digest in {revision.code for revision in state.revisions} - {code}:
            target.record(read_recorded(source.disk, source.code(str(digest))))
        yield events.TrialOpened(FORMAT, str(root), os.path.relpath(root, target.path))
        if code and code != state.revision.code:
            yield events.TrialAmended(unparse(state.settings), code)
        yield from (events.CheckpointDropped(each.uuid) for each in state.checkpoints)
        yield from _link_nearest(source, target, whole, state, how.start, temporary=True)

    create_log(target.disk, target.log, bytes.fromhex(opener.new_id()), history())


def is_forked(source: Folder, target: Folder, how: Branching) -> bool:
    """Whether `target` is already this fork. If it is anything else, that is an error."""
    if not target.holds_trial():
        source.require_trial()
        target.require_vacant()
        if target.disk.names(target.path):
            raise ConfigError(f"{target.path} is not empty. Choose a new folder for the fork.")
        return False
    fork = target.read_state().forked
    if (
        fork is None
        or fork.parent != os.path.relpath(source.path, target.path)
        or (type(how.at) is int and how.at != fork.steps_completed)
        or not same_bits(sorted(fork.overrides.items()), sorted(simplify(how.overrides).items()))
    ):
        raise ConfigError(
            f"{target.path} already holds a trial, which is not this fork of {source.path}. "
            "Choose a new folder."
        )
    with writing(target.path):
        target.disk.sync_name(target.path)
    return True


@contextlib.contextmanager
def discarded_on_error(draft: Folder) -> Iterator[None]:
    try:
        yield
    except TrialLocked:
        raise  # It is somebody else's.
    except BaseException:
        draft.disk.remove(draft.path)
        raise


def batch_count(state: State, at: At, path: Path) -> int:
    if at is None or at == "latest":
        return state.steps_completed
    if at == "best":
        if state.best is None:
            raise ConfigError(
                f"{path} has no best validation: it needs searcher.metric, and a value of that "
                "which is not NaN. Give a number of batches instead."
            )
        return state.best.steps_completed
    if type(at) is not int or not 0 <= at <= state.steps_completed:
        raise ConfigError(
            f"{path} has trained {state.steps_completed} batches, so it has no state at {at!r}. "
            f"Give best, or a number from 0 to {state.steps_completed}."
        )
    return at


def _prefix(source: Folder, batches: int) -> Iterator[events.Event]:
    """The events before batch `batches` trains. A step that spans it is suspended there."""
    done = 0
    for event in source.events():
        if isinstance(event, events.Answer):
            response, reached = event.response, position_after(event).batches
            if reached > batches and isinstance(response, Trained | Suspended):
                if done < batches:
                    count = batches - event.workload.total_batches_processed
                    columns = {
                        name: each[:count] for name, each in unpack(response.batch_metrics).items()
                    }
                    cut = Suspended(count, pack(columns))
                    yield events.WorkloadSuspended(
                        event.workload, cut, seq=event.seq, time=event.time
                    )
                return
            done = reached
        yield event


def _link_nearest(
    source: Folder, target: Folder, whole: State, cut: State, latest: int, temporary: bool
) -> list[events.CheckpointCommitted]:
    disk = target.disk
    for checkpoint in reversed(whole.checkpoints):
        position = checkpoint.position
        if not cut.fresh <= position <= cut.position or not 0 < position.batches <= latest:
            continue
        original, linked = source.checkpoint(checkpoint.uuid), target.checkpoint(checkpoint.uuid)
        # The source may be running, and prune it at any moment.
        with writing(linked), contextlib.suppress(FileNotFoundError):
            if problem := damage(disk, original, checkpoint.files):
                warn_of_damage(original, problem)
                continue
            disk.ensure_folder(linked)
            for name in checkpoint.files:
                (disk.refer if temporary else disk.link)(original / name, linked / name)
            disk.sync_folder(linked)
            files = dict(checkpoint.files)
            return [events.CheckpointCommitted(checkpoint.uuid, position, checkpoint.digest, files)]
    return []
