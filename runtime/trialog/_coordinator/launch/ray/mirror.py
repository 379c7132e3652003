"""Carries a bucket trial's local files between its coordinator and a node, which share no folder.

Both sides use this module, so it needs neither Ray nor trio.
"""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import xxhash

from trialog._store.disk import Disk, Stamp

_BLOCK = 1 << 18
_AT_ONCE = 16 << 20


class Edit(NamedTuple):
    """One step in making a path as the other side has it."""

    path: str
    stamp: Stamp | None
    """None if the path is to be removed."""
    offset: int = 0
    data: bytes = b""
    is_last: bool = True


class Watcher:
    """Finds the edits that have been made under some folders in `root` since it last looked."""

    def __init__(self, root: Path, tops: Iterable[str]) -> None:
        self._root, self._tops = root, tuple(tops)
        self._seen: dict[str, Stamp] = {}
        self._blocks: dict[str, list[int]] = {}
        self._edits: Iterator[Edit] | None = None

    def take(self, *, is_last: bool = False) -> tuple[list[Edit], bool]:
        """Some of the edits, and whether this look has more.

        The last look reads every file, since a write through a memory map may change no stamp.
        """
        self._edits, taken, size = self._edits or self._look(is_last), [], 0
        for edit in self._edits:
            taken.append(edit)
            if (size := size + len(edit.data) + len(edit.path)) >= _AT_ONCE:
                return taken, True
        self._edits = None
        return taken, False

    def skip(self) -> None:
        """Take what is there now as known to the other side."""
        for _ in self._look(True):
            pass

    def _look(self, reads_all: bool) -> Iterator[Edit]:
        trees = {top: Disk().tree(self._root / top) for top in self._tops}
        now = {f"{top}/{name}": it for top, tree in trees.items() for name, it in tree.items()}
        before, self._seen = self._seen, now
        for path, old in sorted(before.items(), reverse=True):
            if path not in now or (now[path].kind, now[path].target) != (old.kind, old.target):
                self._blocks.pop(path, None)
                yield Edit(path, None)
        for path, stamp in sorted(now.items()):
            if stamp.kind != "file" and stamp != before.get(path):
                yield Edit(path, stamp)
            elif stamp.kind == "file" and (
                reads_all or stamp.is_recent or stamp != before.get(path)
            ):
                with contextlib.suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
                    yield from self._from_first_change(path, stamp)

    def _from_first_change(self, path: str, stamp: Stamp) -> Iterator[Edit]:
        old, new, has_changed = self._blocks.get(path), list[int](), False
        with (self._root / path).open("rb") as file:
            size = 0
            while size < stamp.size and (data := file.read(_BLOCK)):
                new.append(xxhash.xxh3_64_intdigest(data))
                has_changed |= old is None or old[len(new) - 1 : len(new)] != new[-1:]
                if has_changed:
                    yield Edit(path, stamp, size, data, is_last=False)
                size += len(data)
        if new != old:
            yield Edit(path, stamp, size)
        self._blocks[path] = new


class Editor:
    """Applies edits under `root`. A file that is sent from its start appears whole, by a rename."""

    def __init__(self, root: Path, draft: Path) -> None:
        self._root, self._draft = root, draft
        self._drafting: str | None = None

    def apply(self, edits: Iterable[Edit]) -> None:
        disk = Disk()
        for edit in edits:
            path = self._root / edit.path
            if edit.stamp is None:
                disk.remove(path)
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            if edit.stamp.kind == "folder":
                disk.make_folder(path)
            elif edit.stamp.kind == "link":
                disk.remove(path)
                disk.symlink(Path(edit.stamp.target), path)
            else:
                self._write(path, edit)

    def _write(self, path: Path, edit: Edit) -> None:
        if edit.offset == 0:
            self._drafting = edit.path
        is_draft = self._drafting == edit.path
        with contextlib.closing(Disk().open(self._draft if is_draft else path, write=True)) as file:
            file.truncate(edit.offset)
            file.append(edit.data)
        if edit.is_last and is_draft:
            self._drafting = None
            self._draft.rename(path)
