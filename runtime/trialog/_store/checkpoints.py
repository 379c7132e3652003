"""The files of a checkpoint, and their hashes."""

import contextlib
import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import BinaryIO

import xxhash

from trialog._core.state import Checkpoint
from trialog._store.disk import Disk, File, remedy
from trialog_wire.events import CheckpointCommitted, CheckpointDropped
from trialog_wire.workloads import Failure

REFUSED = "StorageError"
"""The type of a failure that is the disk's, so that another try may mend it."""
_CHUNK = 8 << 20
_ZIP_END, _ZIP_TAIL = b"PK\x05\x06", 22

_log = logging.getLogger("trialog")


class HashingWriter:
    """Holds back the disk's error, which torch would replace with one that hides the cause."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.hasher = xxhash.xxh3_128()
        self.error: OSError | None = None

    def write(self, data: bytes) -> int:
        try:
            if self.error is None:
                self.hasher.update(data)
                self._file.write(data)
        except OSError as error:
            self.error = error
        return len(data)

    def flush(self) -> None:
        pass


def write_file(path: Path, fill: Callable[[HashingWriter], None]) -> str:
    """Write and sync one file of a checkpoint, and return its hash."""
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        writer = HashingWriter(file)
        fill(writer)
        if writer.error:
            raise writer.error
        file.flush()
        os.fsync(file.fileno())
    Disk().sync_folder(path.parent)
    return writer.hasher.hexdigest()


def write_failure(path: Path, error: OSError) -> Failure:
    """A checkpoint that the disk refused, which is no fault of the worker's."""
    cause = f"Cannot write {path}: {error.strerror or error}."
    return Failure("transient", REFUSED, f"{cause} To save the trial, {remedy(error, 'write')}.")


def damage(disk: Disk, folder: Path, files: Mapping[str, str]) -> str | None:
    """What is wrong with a committed checkpoint, if anything. A disk that errs says nothing."""
    for name, expected in files.items():
        if (file := _open_listed(disk, folder, name)) is None:
            return f"{name} is missing"
        hasher = xxhash.xxh3_128()
        try:
            for offset in range(0, file.size(), _CHUNK):
                hasher.update(file.read_at(offset, _CHUNK))
        finally:
            file.close()
        if hasher.hexdigest() != expected:
            return f"{name} does not match its hash"
    return None


def missing(disk: Disk, folder: Path, checkpoint: Checkpoint) -> str | None:
    """What a checkpoint lacks that may yet arrive. `CheckpointDropped` knows it by its wording."""
    for name in checkpoint.files:
        if (file := _open_listed(disk, folder, name)) is None:
            return f"{name} is missing"
        with contextlib.closing(file):
            size = file.size()
            if name in checkpoint.sizes:
                is_short = size < checkpoint.sizes[name]
            else:  # Format 1 logged no sizes, but its files are zip archives.
                is_short = _ZIP_END not in file.read_at(max(size - _ZIP_TAIL, 0), _ZIP_TAIL)
        if is_short:
            return f"the end of {name} is missing"
    return None


def _open_listed(disk: Disk, folder: Path, name: str) -> File | None:
    """The name comes from a log, so it counts only if the folder itself lists it."""
    with contextlib.suppress(FileNotFoundError):
        return disk.open(folder / name) if name in disk.names(folder) else None
    return None


def warn_of_damage(checkpoint: Path, drop: CheckpointDropped) -> None:
    fate = "passed over until that turns up" if drop.may_turn_up else "dropped"
    _log.warning("The checkpoint %s is damaged (%s), so it is %s.", checkpoint, drop.damage, fate)


def commit_of(checkpoint: Checkpoint) -> CheckpointCommitted:
    """The event that lists a checkpoint again, in its own log or in a branch's."""
    files, sizes = dict(checkpoint.files), dict(checkpoint.sizes)
    return CheckpointCommitted(
        checkpoint.uuid, checkpoint.position, checkpoint.digest, files, sizes
    )
