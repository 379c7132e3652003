"""Compares two trials: their configs, code, environments and results."""

import difflib
from collections.abc import Iterator
from typing import Any

from attrs import frozen

from trialog._core.config.amendments import bears_on_results, changes
from trialog._core.state import Revision, State
from trialog._errors import ConfigError
from trialog._inspect.difference import Difference, first_difference
from trialog._inspect.following import transitions
from trialog._inspect.history import History
from trialog._store.code import CLASS_FILE
from trialog._store.folder import Folder
from trialog._store.sources.layout import LAYOUT_FILE, stored_name
from trialog_wire.events import WorkerStarted


@frozen
class Comparison:
    """All that differs between two trials. A pair has the first's value, then the second's."""

    config: dict[str, tuple[Any, Any]]
    code: dict[str, list[str]]
    """The lines of a unified diff, by file."""
    environment: dict[str, tuple[list[str], list[str]]]
    """For each key that differs, all the values that each trial's workers ran under."""
    steps_completed: tuple[int, int]
    results: Difference | None
    code_batch_idx: int | None
    """The first batch that other code trained. If there is none, `code` is of the latest code."""
    is_code_latest: bool
    earlier_config: dict[str, int]
    """The keys of `config` that are now the same, each with the first batch that differed."""

    @property
    def is_same(self) -> bool:
        first, second = self.steps_completed
        return first == second and not (
            self.config or self.code or self.environment or self.results
        )


def compare(a: Folder, b: Folder) -> Comparison:
    (state_a, used_a), (state_b, used_b) = _read(a), _read(b)
    config = changes(state_a.settings, state_b.settings)
    config.pop("name", None)
    code: dict[str, list[str]] = {}
    code_batch_idx, earlier = None, {}
    for batch_idx, first, second in _in_force(state_a, state_b):
        if not code and (code := _patches(a, first, b, second)):
            code_batch_idx = batch_idx
        for key, values in changes(first.settings, second.settings).items():
            if key not in config and bears_on_results(key):
                config[key], earlier[key] = values, batch_idx
    latest = _patches(a, state_a.revision, b, state_b.revision)
    return Comparison(
        config,
        code or latest,
        {
            key: (used_a.get(key, []), used_b.get(key, []))
            for key in used_a | used_b
            if used_a.get(key) != used_b.get(key)
        },
        (state_a.steps_completed, state_b.steps_completed),
        first_difference(History(a), History(b)),
        code_batch_idx,
        not code or code == latest,
        earlier,
    )


def _in_force(a: State, b: State) -> Iterator[tuple[int, Revision, Revision]]:
    """Each batch that both trained and that begins a revision in either, with those that ran it."""

    def at(state: State, batch_idx: int) -> Revision:
        return next(it for it in reversed(state.revisions) if it.since.batches <= batch_idx)

    for batch_idx in sorted({each.since.batches for each in a.revisions + b.revisions}):
        if batch_idx < min(a.steps_completed, b.steps_completed):
            yield batch_idx, at(a, batch_idx), at(b, batch_idx)


def _patches(a: Folder, first: Revision, b: Folder, second: Revision) -> dict[str, list[str]]:
    old, new = _files(a, first), _files(b, second)
    names = (name for name in sorted(old | new) if old.get(name) != new.get(name))
    return {name: _patch(name, old.get(name), new.get(name)) for name in names}


def _read(folder: Folder) -> tuple[State, dict[str, list[str]]]:
    """Return a trial's state, and the values that each environment key has had in its workers."""
    used: dict[str, list[str]] = {}
    for transition in transitions(folder):
        if isinstance(event := transition.event, WorkerStarted):
            for key, value in (event.environment | {"threads": str(event.threads)}).items():
                used[key] = sorted({*used.get(key, ()), value})
    return transition.after, used


def _files(folder: Folder, revision: Revision) -> dict[str, bytes]:
    try:
        code = folder.read_code(revision.code)
    except OSError as error:
        raise ConfigError(f"Cannot read {error.filename}: {error.strerror}.") from None
    paths = {stored_name(path): path for path in code.layout.included}
    return {paths.get(name, name): each for name, each in code.files.items() if name != LAYOUT_FILE}


def _patch(name: str, old: bytes | None, new: bytes | None) -> list[str]:
    if old is None or new is None:
        return [f"only in the {'second' if old is None else 'first'} trial"]
    if name == CLASS_FILE:
        return ["the pickled class differs"]
    if b"\0" in old or b"\0" in new:
        return ["the binary files differ"]
    lines = (each.decode(errors="backslashreplace").splitlines() for each in (old, new))
    patch = difflib.unified_diff(next(lines), next(lines), lineterm="", n=1)
    return list(patch)[2:] or ["only its line ends differ"]
