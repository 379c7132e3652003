"""The store's access to the file system, which the simulator replaces. Every call blocks."""

import contextlib
import errno
import functools
import os
import shutil
import stat
import tempfile
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from trialog._errors import StorageError
from trialog._store import lock
from trialog._store.urls import require_local

_sync_data = getattr(os, "fdatasync", os.fsync)
_CLOCK_TICK_NS = 2_000_000_000


class Stamp(NamedTuple):
    """What a path holds, as far as that shows without reading it."""

    kind: Literal["file", "folder", "link"]
    size: int = 0
    version: object = None
    """Changes whenever a file does, unless it `is_recent`."""
    is_recent: bool = False
    """The file changed so lately that it could change again within the same tick of its clock."""
    target: str = ""


class File(Protocol):
    """An open file that is read at any offset, and written only at its end."""

    def size(self) -> int: ...
    def read_at(self, offset: int, size: int) -> bytes: ...
    def is_at(self, path: Path) -> bool: ...
    def append(self, data: bytes) -> None: ...
    def truncate(self, size: int) -> None: ...
    def sync(self) -> None: ...
    def close(self) -> None: ...


class Lock(Protocol):
    """A writer's exclusive lock. `lock.Lock` is the real one, and describes the methods."""

    def reacquire(self) -> None: ...
    def unlock(self) -> None: ...
    def release(self) -> None: ...


class _LocalFile:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def read_at(self, offset: int, size: int) -> bytes:
        return os.pread(self._descriptor, size, offset)

    def is_at(self, path: Path) -> bool:
        return lock.is_at(self._descriptor, path)

    def append(self, data: bytes) -> None:
        while data:
            data = data[os.write(self._descriptor, data) :]

    def truncate(self, size: int) -> None:
        os.ftruncate(self._descriptor, size)

    def sync(self) -> None:
        _sync_data(self._descriptor)

    def close(self) -> None:
        os.close(self._descriptor)


class Disk:
    """The real file system."""

    def open(self, path: Path, *, write: bool = False) -> File:
        flags = os.O_RDWR | os.O_APPEND | os.O_CREAT if write else os.O_RDONLY
        return _LocalFile(os.open(path, flags, 0o666))

    def temporary(self) -> File:
        """A file with no name, which goes when nothing refers to it any more. Do not close it."""
        with tempfile.TemporaryFile("a+b") as unnamed:
            file = _LocalFile(descriptor := os.dup(unnamed.fileno()))
        weakref.finalize(file, os.close, descriptor)
        return file

    def exists(self, path: Path) -> bool:
        """Whether something is at `path`. Unlike `Path.exists`, this raises any other error."""
        try:
            path.stat()
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def names(self, folder: Path) -> list[str]:
        """The sorted names in a folder, or none if the folder does not exist."""
        with contextlib.suppress(FileNotFoundError):  # A running trial may remove the folder.
            return sorted(each.name for each in folder.iterdir()) if self.exists(folder) else []
        return []

    def files(self, folder: Path) -> list[str]:
        """The relative paths of the files at any depth under a folder."""
        found = []
        for name in self.names(folder):
            mode = (folder / name).lstat().st_mode
            if stat.S_ISDIR(mode):
                found += [f"{name}/{each}" for each in self.files(folder / name)]
            elif stat.S_ISREG(mode):
                found.append(name)
        return sorted(found)

    def tree(self, folder: Path) -> dict[str, Stamp]:
        """The files, folders and links at any depth under a folder, which may be changing."""
        found, recent = {}, time.time_ns() - _CLOCK_TICK_NS
        for parent, folders, files in os.walk(folder, onerror=_raise_unless_gone):
            inside = parent[len(str(folder)) + 1 :]
            for name in (*folders, *files):
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    if stamp := _stamp(f"{parent}/{name}", recent):
                        found[f"{inside}/{name}" if inside else name] = stamp
        return found

    def size(self, path: Path) -> int:
        with contextlib.closing(self.open(path)) as file:
            return file.size()

    def truncate(self, path: Path, size: int) -> None:
        with contextlib.closing(self.open(path, write=True)) as file:
            file.truncate(size)

    def make_folder(self, path: Path) -> None:
        path.mkdir(exist_ok=True)

    def sync_folder(self, path: Path) -> None:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def rename(self, source: Path, target: Path) -> None:
        source.rename(target)

    def link(self, source: Path, target: Path) -> None:
        """Hard-link a file that never changes, or copy it if that fails, as across file systems."""
        try:
            target.hardlink_to(source)
        except OSError:
            self.copy(source, target)

    def copy(self, source: Path, target: Path) -> None:
        shutil.copyfile(source, target)
        with contextlib.closing(self.open(target)) as file:
            file.sync()

    def symlink(self, source: Path, target: Path) -> None:
        """Make a symbolic link, which never needs a copy. The source must outlive the link."""
        target.symlink_to(source)

    def remove(self, path: Path) -> None:
        """Remove a file or a tree. What cannot be removed of a tree waits for the next opening."""
        with contextlib.suppress(FileNotFoundError):
            if stat.S_ISDIR(path.lstat().st_mode):
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink()

    def lock(self, path: Path, what: str) -> Lock:
        return lock.Lock(path, what)

    def is_locked(self, path: Path) -> bool:
        return lock.is_locked(path)

    def ensure_folder(self, path: Path) -> None:
        """Make a folder and its parents, durably."""
        if not self.exists(path):
            self.ensure_folder(path.parent)
            self.make_folder(path)
            self.sync_folder(path.parent)

    def sync_parents(self, path: Path) -> None:
        """Sync every folder above `path`, which a killed process may have made and never synced."""
        self.sync_folder(path.parent)
        for ancestor in path.parent.parents:
            # A folder that cannot be synced is not one that trialog could have written in.
            with contextlib.suppress(OSError):
                self.sync_folder(ancestor)

    def read(self, path: Path) -> bytes:
        with contextlib.closing(self.open(path)) as file:
            return file.read_at(0, file.size())

    def write(self, path: Path, data: bytes) -> None:
        """Write and sync a file. Its name is durable once its folder is synced."""
        with contextlib.closing(self.open(path, write=True)) as file:
            file.truncate(0)
            file.append(data)
            file.sync()

    def publish(self, source: Path, target: Path) -> None:
        """Rename `source` to `target`, and make the new name durable."""
        self.rename(source, target)
        self.sync_folder(target.parent)


def _stamp(path: str, recent: int) -> Stamp | None:
    status = os.lstat(path)
    if stat.S_ISREG(status.st_mode):
        version = status.st_ino, status.st_mtime_ns, status.st_ctime_ns
        return Stamp("file", status.st_size, version, status.st_ctime_ns >= recent)
    if stat.S_ISLNK(status.st_mode):
        return Stamp("link", target=os.readlink(path))  # noqa: PTH115
    return Stamp("folder") if stat.S_ISDIR(status.st_mode) else None


def _raise_unless_gone(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error


def storage_advice(path: object, error: OSError, verb: str = "write") -> str:
    """The message for a disk error: what failed, and what the user can do about it."""
    return (
        f"Cannot {verb} {path}: {error.strerror or error}. What was logged before is safe: "
        f"{remedy(error, verb)}, then run the same command again."
    )


def remedy(error: OSError, verb: str) -> str:
    if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        return f"let this user {'read and write' if verb == 'use' else verb} there"
    return "mend the disk" if verb == "read" else "free some space or mend the disk"


@contextlib.contextmanager
def storage_errors(verb: str, path: object = "the disk") -> Iterator[None]:
    """Raise an `OSError` as a `StorageError` that names its file, or else `path`."""
    try:
        yield
    except OSError as error:
        raise StorageError(storage_advice(error.filename or path, error, verb)) from None


reading = functools.partial(storage_errors, "read")
writing = functools.partial(storage_errors, "write")


def write_atomically(out: Path, data: bytes) -> None:
    """Write an output file that the user has named, so that it appears complete or not at all."""
    require_local(out)
    disk, draft = Disk(), out.with_name(f".{out.name}.new")
    with writing(out):
        disk.ensure_folder(out.parent)
        try:
            disk.write(draft, data)
            disk.publish(draft, out)
        finally:
            disk.remove(draft)
