"""The files of a checkpoint, and their hashes."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import BinaryIO

import xxhash

from trialog._store.disk import Disk

_CHUNK = 8 << 20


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


def missing(disk: Disk, folder: Path, files: Mapping[str, str]) -> str | None:
    present = disk.names(folder)
    return next((f"{name} is missing" for name in files if name not in present), None)
