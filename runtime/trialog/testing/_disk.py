"""A disk in memory, on which a power loss may drop, tear or reorder whatever was not synced."""

import errno
import os
import random
from collections.abc import Callable
from pathlib import Path

from attrs import Factory, define

from trialog._errors import TrialLocked
from trialog._store.disk import Disk, File, Lock, Stamp

_SECTOR = 64  # Smaller than a real one, so that small frames tear too.


@define(eq=False)
class _Data:
    """A file's contents, of which the first `synced` bytes are durable."""

    now: bytearray = Factory(bytearray)
    synced: int = 0
    pre_truncation: bytes | None = None
    """The synced contents from before a truncation, until the truncation itself is synced."""

    def surviving(self, rng: random.Random | None) -> "_Data":
        """The contents after a power loss that `rng` decides, or with None after a mere kill."""
        if rng is None:
            return _Data(self.now.copy(), self.synced, self.pre_truncation)
        if self.pre_truncation is not None and rng.random() < 0.5:
            return _Data(bytearray(self.pre_truncation), len(self.pre_truncation))
        size = len(self.now)
        kept = self.now[: rng.choice((self.synced, size, rng.randint(self.synced, size)))]
        for sector in range(self.synced - self.synced % _SECTOR, len(kept), _SECTOR):
            if rng.random() < 0.2:
                start, end = max(sector, self.synced), min(sector + _SECTOR, len(kept))
                kept[start:end] = bytes(end - start)
        return _Data(kept, len(kept))


@define(eq=False)
class _Directory:
    """A folder's entries as they are now, and as they were at its last sync."""

    now: dict[str, "_Node"] = Factory(dict)
    synced: dict[str, "_Node"] = Factory(dict)


_Node = _Data | _Directory


@define
class _OpenFile:
    disk: "MemoryDisk"
    data: _Data

    def size(self) -> int:
        return len(self.data.now)

    def read_at(self, offset: int, size: int) -> bytes:
        return bytes(self.data.now[offset : offset + size])

    def is_at(self, path: Path) -> bool:
        self.disk.before_stat(path)
        return self.disk.find(path) is self.data

    def append(self, data: bytes) -> None:
        self.disk.before_change()
        if self.disk.refusals:
            self.disk.refusals -= 1
            self.data.now += data[: len(data) // 2]
            raise _error(errno.ENOSPC)
        self.data.now += data

    def truncate(self, size: int) -> None:
        self.disk.before_change()
        data = self.data
        if size < data.synced:
            data.pre_truncation = data.pre_truncation or bytes(data.now[: data.synced])
            data.synced = size
        del data.now[size:]

    def sync(self) -> None:
        self.disk.before_change()
        self.data.synced, self.data.pre_truncation = len(self.data.now), None

    def close(self) -> None:
        pass


@define(eq=False)
class _Lock:
    holders: dict[Path, "_Lock"]
    path: Path

    def reacquire(self) -> None:
        if self.holders.setdefault(self.path, self) is not self:
            raise TrialLocked(f"{self.path} is in use by another process.")

    def unlock(self) -> None:
        pass

    def release(self) -> None:
        if self.holders.get(self.path) is self:
            del self.holders[self.path]


class MemoryDisk(Disk):
    """The `Disk` of a simulation. It calls `before_change` before each change, to inject faults."""

    def __init__(self, root: _Directory | None = None) -> None:
        self._root = root or _Directory()
        self._locks: dict[Path, _Lock] = {}
        self.before_change: Callable[[], None] = lambda: None
        self.refusals = 0
        """The disk is full for this many more writes."""
        self.stats_until_failure: int | None = None
        """How many more `stat` calls succeed before one fails. With None, all succeed."""

    def before_stat(self, path: Path) -> None:
        if self.stats_until_failure is not None:
            self.stats_until_failure -= 1
            if self.stats_until_failure < 0:
                self.stats_until_failure = None
                raise _error(errno.EIO, path)

    def lose_locks(self) -> list[Path]:
        """Drop every lock, as when a lease runs out. Return the files that were locked."""
        lost = list(self._locks)
        self._locks.clear()
        return lost

    def replace_with_copy(self, path: Path) -> None:
        """Replace a file with a copy, as rsync does. Whoever has it open keeps the old file."""
        if isinstance(node := self.find(path), _Data):
            directory = self._directory(path.parent)
            directory.now[path.name] = copy = _Data(node.now.copy(), len(node.now))
            directory.synced[path.name] = copy

    def after_crash(self, power_loss: random.Random | None) -> "MemoryDisk":
        """The disk that the next process finds.

        `power_loss` decides which unsynced changes survive. With None they all do, in the page
        cache.
        """
        copies: dict[_Node, _Node] = {}

        def survivors(names: dict[str, _Node]) -> dict[str, _Node]:
            return {name: survivor(node) for name, node in names.items()}

        def survivor(node: _Node) -> _Node:
            if isinstance(node, _Directory) and power_loss:
                sides = (node.synced, node.now)
                chosen = {name: power_loss.choice(sides) for name in node.now | node.synced}
                kept = survivors({name: of[name] for name, of in chosen.items() if name in of})
                return _Directory(kept, dict(kept))
            if node not in copies:
                copies[node] = (
                    node.surviving(power_loss)
                    if isinstance(node, _Data)
                    else _Directory(survivors(node.now), survivors(node.synced))
                )
            return copies[node]

        root = survivor(self._root)
        assert isinstance(root, _Directory)
        return MemoryDisk(root)

    def open(self, path: Path, *, write: bool = False) -> File:
        if write and self.find(path) is None:
            self._link(path, _Data())
        node = self.find(path)
        if not isinstance(node, _Data):
            raise _error(errno.EISDIR if node else errno.ENOENT, path)
        return _OpenFile(self, node)

    def temporary(self) -> File:
        return _OpenFile(MemoryDisk(), _Data())

    def tree(self, folder: Path) -> dict[str, Stamp]:
        node, found = self.find(folder), {}
        for name, each in node.now.items() if isinstance(node, _Directory) else ():
            if isinstance(each, _Data):
                found[name] = Stamp("file", len(each.now), is_recent=True)
            else:
                found[name] = Stamp("folder")
                found |= {f"{name}/{path}": it for path, it in self.tree(folder / name).items()}
        return found

    def exists(self, path: Path) -> bool:
        self.before_stat(path)
        return self.find(path) is not None

    def names(self, folder: Path) -> list[str]:
        return sorted(self._directory(folder).now) if self.exists(folder) else []

    def files(self, folder: Path) -> list[str]:
        found = []
        for name in self.names(folder):
            is_file = isinstance(self.find(folder / name), _Data)
            found += [name] if is_file else [f"{name}/{each}" for each in self.files(folder / name)]
        return found

    def make_folder(self, path: Path) -> None:
        if not self.exists(path):
            self._link(path, _Directory())

    def sync_folder(self, path: Path) -> None:
        directory = self._directory(path)
        if directory.synced != directory.now:
            self.before_change()
            directory.synced = dict(directory.now)

    def rename(self, source: Path, target: Path) -> None:
        replaced = self.find(target)
        if isinstance(replaced, _Directory) and replaced.now:
            raise _error(errno.ENOTEMPTY, target)
        self.link(source, target)
        del self._directory(source.parent).now[source.name]

    def link(self, source: Path, target: Path) -> None:
        if (node := self.find(source)) is None:
            raise _error(errno.ENOENT, source)
        self._link(target, node)

    symlink = copy = link

    def remove(self, path: Path) -> None:
        if self.exists(path):
            self.before_change()
            self._directory(path.parent).now.pop(path.name, None)

    def lock(self, path: Path, what: str) -> Lock:
        if path in self._locks:
            raise TrialLocked(f"{what} is already open in this program. Use that handle.")
        self.open(path, write=True)
        lock = self._locks[path] = _Lock(self._locks, path)
        return lock

    def is_locked(self, path: Path) -> bool:
        return path in self._locks

    def find(self, path: Path) -> _Node | None:
        node: _Node | None = self._root
        for name in path.parts[1:]:
            node = node.now.get(name) if isinstance(node, _Directory) else None
        return node

    def _directory(self, path: Path) -> _Directory:
        node = self.find(path)
        if not isinstance(node, _Directory):
            raise _error(errno.ENOTDIR if node else errno.ENOENT, path)
        return node

    def _link(self, path: Path, node: _Node) -> None:
        self.before_change()
        self._directory(path.parent).now[path.name] = node


def _error(number: int, path: Path | None = None) -> OSError:
    return OSError(number, os.strerror(number), path and str(path))
