"""A trial's source files, as they were when it ran."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import xxhash
from attrs import frozen

from trialog._core.settings import Settings
from trialog._core.state import State
from trialog._errors import ConfigError
from trialog._store.disk import Disk

MAX_FILES = 10_000
MAX_BYTES = 64 << 20

ENTRYPOINT_FILE = ".entrypoint.py"
"""Holds an entrypoint's file that the scan of the config's folder does not reach."""
CLASS_FILE = ".class.pickle"

_NOT_SOURCE = frozenset({"pyvenv.cfg", "conda-meta", "events.log", "trial.lock"})
_SKIPPED = frozenset({"__pycache__", "site-packages", "node_modules"})


@frozen
class Code:
    files: Mapping[str, bytes]

    @property
    def digest(self) -> str:
        hasher = xxhash.xxh3_64()
        for name, content in sorted(self.files.items()):
            hasher.update(b"%b\0%d\0%b" % (os.fsencode(name), len(content), content))
        return hasher.hexdigest()


@frozen
class Earlier:
    """A trial that has code already: the folder of its latest recording, and its state."""

    recorded: Path
    state: State


def read_recorded(disk: Disk, folder: Path) -> Code:
    names = [name for name in disk.files(folder) if name.endswith(".py") or name == CLASS_FILE]
    return Code({name: disk.read(folder / name) for name in names})


class CodeScanner:
    """Remembers which folders hold no source, so a sweep does not look into each trial again."""

    def __init__(self) -> None:
        self._not_source: set[str] = set()

    def scan(
        self, root: Path, settings: Settings, pickled_class: bytes | None, earlier: Earlier | None
    ) -> Code:
        files = {} if pickled_class is None else {CLASS_FILE: pickled_class}
        room = MAX_BYTES - len(pickled_class or b"")
        for path in self._sources(str(root), top=True):
            if room < 0 or len(files) > MAX_FILES:
                break
            with contextlib.suppress(OSError):  # Python could not import it either.
                if path.is_file():
                    content = files[path.relative_to(root).as_posix()] = _read(path, room)
                    room -= len(content)
        location = settings.entrypoint.rpartition(":")[0]
        if (
            pickled_class is None
            and location.endswith(".py")
            and (name := os.path.relpath(root / location, root)) not in files
        ):
            files[ENTRYPOINT_FILE] = _read_entrypoint(root / name, room)
            room -= len(files[ENTRYPOINT_FILE])
        if room < 0 or len(files) > MAX_FILES:
            raise ConfigError(
                f"The code under {root} is over {MAX_FILES:,} files or {MAX_BYTES >> 20} MiB, too "
                "much to record. Give the config and the trial's code a folder of their own, "
                "and have the trial load its data from files."
            )
        return Code(files)

    def _sources(self, folder: str, *, top: bool = False) -> Iterator[Path]:
        try:
            with os.scandir(folder) as listing:
                entries = list(listing)
        except OSError:
            return  # Python could not import from there either.
        if not top and any(entry.name in _NOT_SOURCE for entry in entries):
            self._not_source.add(folder)
            return
        for entry in entries:
            if entry.name.startswith(".") or entry.name in _SKIPPED:
                continue
            if entry.is_dir(follow_symlinks=False):
                if entry.path not in self._not_source:
                    yield from self._sources(entry.path)
            elif entry.name.endswith(".py"):
                yield Path(entry.path)


def _read(path: Path, room: int) -> bytes:
    """Read no more than it takes to show that `room` is too small."""
    with path.open("rb") as file:
        return file.read(min(path.stat().st_size, max(room, 0)) + 1)


def _read_entrypoint(path: Path, room: int) -> bytes:
    try:
        return _read(path, room)
    except OSError as error:
        raise ConfigError(
            f"Cannot read the entrypoint's file {path}: {error.strerror}. "
            "Its path is taken from the config's folder."
        ) from None
