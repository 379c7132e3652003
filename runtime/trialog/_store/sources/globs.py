"""Matches the globs of `code.include`.

The standard library's `**` would follow links, and enter environments and trial folders, whose
files change with every run.
"""

# ruff: noqa: PTH112, PTH113

import fnmatch
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from trialog._store.sources.walk import Walker, listing, visible

_WILDCARD = re.compile(r"[*?[]")


def matches(walker: Walker, folder: Path, glob: str) -> Iterator[Path]:
    """Yield the files that a glob matches from a folder. A folder's name stands for its files."""
    return _match(walker, folder, Path(glob).parts, named=True)


def _match(walker: Walker, path: Path, parts: Sequence[str], *, named: bool) -> Iterator[Path]:
    """Yield the files under `path` that match the remaining `parts` of a glob.

    `named` means that no wildcard led to `path`, so it is entered even if it is an environment or a
    trial folder.
    """
    if not parts:
        if os.path.isfile(path):
            yield Path(os.path.normpath(path))
        elif named:
            yield from _match(walker, path, ["**"], named=True)
        return
    part, *rest = parts
    if not os.path.isdir(path) or not (named or walker.entries(path)):
        return
    if part == "**":
        yield from _match(walker, path, rest or ["*"], named=named)
        for entry in visible(listing(path)):
            if entry.is_dir(follow_symlinks=False):
                yield from _match(walker, Path(entry), parts, named=False)
    elif _WILDCARD.search(part):
        for entry in listing(path) if part.startswith(".") else visible(listing(path)):
            if fnmatch.fnmatchcase(entry.name, part):
                yield from _match(walker, Path(entry), rest, named=False)
    else:
        yield from _match(walker, path / part, rest, named=named)
