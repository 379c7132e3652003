"""Writes scalars in TensorBoard's file format: checksummed records of `Event` protocol buffers."""

import contextlib
import math
import os
import struct
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from trialog._errors import ConfigError, StorageError
from trialog._inspect.scalars import ScalarRow
from trialog._store.disk import Disk, writing
from trialog._store.lock import is_at
from trialog._store.urls import require_local

_PREFIX = "events.out.tfevents.0.trialog-"
_VERSION, _STEP, _SUMMARY, _VALUE, _TAG = b"\x1a", b"\x10", b"\x2a", b"\x0a", b"\x0a"
_WALL_TIME, _SIMPLE_VALUE = b"\x09", b"\x15"
_METADATA, _PLUGIN, _PLUGIN_NAME = b"\x4a", b"\x0a", b"\x0a"
_TENSOR, _OF_STRINGS, _STRING = b"\x42", b"\x08\x07", b"\x42"


class EventFileWriter:
    """Writes metric rows to a TensorBoard event file, from its start.

    Records that the file already holds are left alone, so a live TensorBoard sees no step twice.
    The file is cut at the first record that differs.
    """

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file, self._path = file, path
        self._is_appending = False
        self.scalars = 0
        # Under version 2, a step that is lower than the one before it does not erase anything.
        self._put(_sized(_VERSION, b"brain.Event:2"))

    def add(self, row: ScalarRow) -> None:
        self.scalars += len(row.values)
        values = {tag: _SIMPLE_VALUE + _float32(value) for tag, value in row.values.items()}
        self._put_summary(values, row.step, row.time)

    def add_text(self, tag: str, text: str, step: int, time: float) -> None:
        """TensorBoard reads text as Markdown, so this indents it as a block of code."""
        block = textwrap.indent(text, "    ").encode(errors="backslashreplace")
        plugin = _sized(_METADATA, _sized(_PLUGIN, _sized(_PLUGIN_NAME, b"text")))
        tensor = _sized(_TENSOR, _OF_STRINGS + _sized(_STRING, block))
        self._put_summary({tag: plugin + tensor}, step, time)

    def flush(self) -> None:
        self._file.flush()
        if not is_at(self._file.fileno(), self._path):
            raise StorageError(f"{self._path} was removed while it was being written.")

    def _put_summary(self, values: dict[str, bytes], step: int, time: float) -> None:
        tagged = (_sized(_VALUE, _sized(_TAG, tag.encode()) + it) for tag, it in values.items())
        stamp = _WALL_TIME + struct.pack("<d", time) + _STEP + _varint(step)
        self._put(stamp + _sized(_SUMMARY, b"".join(tagged)))

    def _put(self, event: bytes) -> None:
        length = struct.pack("<Q", len(event))
        record = length + _checksum(length) + event + _checksum(event)
        if not self._is_appending:
            if (held := self._file.read(len(record))) == record:
                return
            self._file.truncate(self._file.seek(-len(held), os.SEEK_CUR))
            self._is_appending = True
        self._file.write(record)


@contextlib.contextmanager
def open_event_file(out: Path, trial_id: bytes) -> Iterator[EventFileWriter]:
    """Lock and open a trial's event file in the folder `out`, which must hold no other trial's."""
    require_local(out)
    disk, path = Disk(), out / f"{_PREFIX}{trial_id.hex()}"
    if out.exists() and not out.is_dir():
        raise ConfigError(f"{out} is a file. Give --tensorboard a folder.")
    with writing(out), contextlib.ExitStack() as stack:
        if _other_trials(out, trial_id):
            raise ConfigError(
                f"{out} holds another trial's metrics, which TensorBoard would mix with these. "
                "Give each trial a folder of its own."
            )
        disk.ensure_folder(out)
        stack.callback(disk.lock(path, f"The TensorBoard folder {out}").release)
        file = stack.enter_context(path.open("r+b"))
        yield EventFileWriter(file, path)
        file.truncate(file.tell())


def remove_other_trials(out: Path, trial_id: bytes) -> None:
    """Remove the event files that trialog has written into the folder `out` for other trials."""
    with writing(out):
        for path in _other_trials(out, trial_id):
            path.unlink()


def _other_trials(out: Path, trial_id: bytes) -> list[Path]:
    names = set(Disk().names(out)) - {f"{_PREFIX}{trial_id.hex()}"}
    return [out / name for name in names if name.startswith(_PREFIX)]


def _float32(value: float) -> bytes:
    try:
        return struct.pack("<f", value)
    except OverflowError:
        return struct.pack("<f", math.copysign(math.inf, value))


def _sized(key: bytes, data: bytes) -> bytes:
    """Encode a length-delimited field of a protocol buffer."""
    return key + _varint(len(data)) + data


def _varint(number: int) -> bytes:
    digits = bytearray()
    while number > 0x7F:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*digits, number])


def _remainder(byte: int) -> int:
    for _ in range(8):
        byte = byte >> 1 ^ 0x82F63B78 * (byte & 1)
    return byte


_REMAINDERS = [_remainder(byte) for byte in range(256)]


def _checksum(data: bytes) -> bytes:
    """CRC-32C, rotated and offset as the format asks."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _REMAINDERS[(crc ^ byte) & 0xFF] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
