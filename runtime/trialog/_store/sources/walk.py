"""Walks a tree for its source files, and keeps out of its data."""

# Unlike pathlib's methods, `os.path.isfile` and `isdir` return False for an unreadable path.
# ruff: noqa: PTH112, PTH113

import contextlib
import errno
import itertools
import os
import re
from collections import deque
from collections.abc import Collection, Iterator
from pathlib import Path

from attrs import frozen

from trialog._store.sources.imported import OWN_PACKAGES

_NOT_SOURCE = frozenset({"pyvenv.cfg", "conda-meta", "events.log", "trial.lock", "log.cache"})
_SKIPPED = frozenset({"__pycache__", "site-packages", "node_modules"})

_UNIMPORTABLE = (
    errno.ENOENT,
    errno.ENOTDIR,
    errno.EACCES,
    errno.EPERM,
    errno.ELOOP,
    errno.ENAMETOOLONG,
)

_SAMPLE_OF_FOLDER = 500
_SAMPLE_OF_TREE = 3_000
_SAMPLED_SIBLINGS = 50
_NO_DIGITS = re.compile(r"\D+")
"""A name with no digits. Data folders that come in great numbers have digits in their names."""


@frozen
class FolderLink:
    """A link to a folder, which a walk has passed and not followed."""

    path: Path

    def is_imported(self, modules: Collection[str]) -> bool:
        """Whether the link is a package, or one of these dotted names leads into it."""
        if _is_package(self.path):
            return True
        parts = self.path.parts
        own_names = tuple(f"{'.'.join(parts[start:])}." for start in range(1, len(parts)))
        return any(f"{module}.".startswith(own_names) for module in modules) or any(
            holds_module(self.path, module) for module in modules
        )

    @property
    def is_loop(self) -> bool:
        """Whether the link leads back to a folder on the way to it, or to one above those."""
        target = os.path.realpath(self.path)
        ways = (Path(os.path.realpath(each)) for each in self.path.parents)
        return any(way.is_relative_to(target) for way in ways)


class Walker:
    """Walks trees for source files.

    It remembers the environments and trial folders that it has met, so that a sweep does not list
    each trial's folder again for every new trial.
    """

    def __init__(self) -> None:
        self._not_source: set[str] = set()

    def everything(self, folder: Path, *, top: bool = True) -> Iterator[Path | FolderLink]:
        """Yield the source files and the links to folders, at any depth."""
        for entry in visible(listing(folder) if top else self.entries(folder)):
            if entry.is_dir(follow_symlinks=False):
                yield from self.everything(Path(entry), top=False)
            else:
                yield from _leaf(entry)

    def beside_data(self, folder: Path, *, top: bool = False) -> Iterator[Path | FolderLink]:
        """As `everything`, but a folder is taken for data if a sample of it has no source."""
        if Path(os.path.realpath(folder)) in OWN_PACKAGES.values():
            return
        data_folders = 0
        for entry in visible(listing(folder) if top else self.entries(folder)):
            if not entry.is_dir(follow_symlinks=False):
                yield from _leaf(entry)
            elif _is_package(path := Path(entry)) or (
                (data_folders < _SAMPLED_SIBLINGS or _NO_DIGITS.fullmatch(entry.name))
                and self.holds_source(path)
            ):
                yield from self.beside_data(path)
            elif entry.path not in self._not_source:
                data_folders += 1

    def holds_source(self, folder: Path) -> bool:
        """Whether a sample of the tree, nearest entries first, has a source file or a package."""
        queue, left = deque([folder]), _SAMPLE_OF_TREE
        while queue and left > 0:
            entries = self.entries(current := queue.popleft(), _SAMPLE_OF_FOLDER)
            if entries and _is_package(current):
                return True
            left -= len(entries) + 1
            for entry in visible(entries):
                if entry.is_dir(follow_symlinks=False):
                    queue.append(Path(entry))
                elif entry.name.endswith(".py") or (
                    entry.is_symlink() and _is_package(Path(entry))
                ):
                    return True
        return False

    def entries(self, folder: Path, most: int | None = None) -> list[os.DirEntry[str]]:
        """As `listing`, but an environment or a trial folder has no entries."""
        if str(folder) in self._not_source:
            return []
        entries = listing(folder, most)
        if any(entry.name in _NOT_SOURCE for entry in entries):
            self._not_source.add(str(folder))
            return []
        return entries


def listing(folder: Path, most: int | None = None) -> list[os.DirEntry[str]]:
    """A folder's entries, sorted by name: all, or the first `most` that the file system gives."""
    with unless_unimportable(), os.scandir(folder) as entries:
        return sorted(itertools.islice(entries, most), key=lambda entry: entry.name)
    return []


@contextlib.contextmanager
def unless_unimportable() -> Iterator[None]:
    """Suppress the errors of a path that Python could not import either, such as a missing one.

    Other errors are raised, so that a failing disk never leaves files out of a recording.
    """
    try:
        yield
    except OSError as error:
        if error.errno not in _UNIMPORTABLE:
            raise


def visible(entries: list[os.DirEntry[str]]) -> Iterator[os.DirEntry[str]]:
    """The entries that are not hidden, and not a folder of caches or installed packages."""
    return (each for each in entries if not each.name.startswith(".") and each.name not in _SKIPPED)


def holds_module(folder: Path, module: str) -> bool:
    """Whether importing the dotted name from this folder would run a source file in it."""
    for part in module.split("."):
        folder /= part
        if os.path.isfile(f"{folder}.py") or _is_package(folder):
            return True
        if not os.path.isdir(folder):
            break
    return False


def _is_package(folder: Path) -> bool:
    return os.path.isfile(folder / "__init__.py")


def _leaf(entry: os.DirEntry[str]) -> Iterator[Path | FolderLink]:
    if entry.is_symlink() and os.path.isdir(entry):
        yield FolderLink(Path(entry))
    elif entry.name.endswith(".py"):
        yield Path(entry)
