"""The files of a checkpoint, and their hashes."""

import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import BinaryIO

import xxhash

from trialog._core.state import Checkpoint
from trialog._store.disk import Disk, remedy
from trialog_wire.events import CheckpointCommitted, CheckpointDropped
from trialog_wire.workloads import Failure

REFUSED = "StorageError"
"""The type of a failure that another try at the write may mend."""
_CHUNK = 8 << 20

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
    if gone := missing(disk, folder, files):
        return gone
    for name, expected in files.items():
        hasher, file = xxhash.xxh3_128(), disk.open(folder / name)
        try:
            for offset in range(0, file.size(), _CHUNK):
                hasher.update(file.read_at(offset, _CHUNK))
        finally:
            file.close()
        if hasher.hexdigest() != expected:
            return f"{name} does not match its hash"
    return None


def missing(
    disk: Disk, folder: Path, files: Mapping[str, str], sizes: Mapping[str, int] = {}
) -> str | None:
    """What a checkpoint lacks that may yet arrive. `CheckpointDropped` knows it by its wording."""
    present = disk.names(folder)
    for name in files:
        if name not in present:
            return f"{name} is missing"
        if name in sizes and disk.size(folder / name) < sizes[name]:
            return f"the end of {name} is missing"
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
