"""Writes scalars in TensorBoard's file format: checksummed records of `Event` protocol buffers."""

import contextlib
import math
import os
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from trialog._errors import ConfigError
from trialog._inspect.history import MetricRow
from trialog._store.disk import Disk, writing
from trialog._store.urls import require_local
from trialog_wire.values import as_number

_PREFIX = "events.out.tfevents.0.trialog-"
_VERSION, _STEP, _SUMMARY, _VALUE, _TAG = b"\x1a", b"\x10", b"\x2a", b"\x0a", b"\x0a"
_WALL_TIME, _SIMPLE_VALUE = b"\x09", b"\x15"


class EventFileWriter:
    """Writes metric rows to a TensorBoard event file, from its start.

    Records that the file already holds are left alone, so a live TensorBoard sees no step twice.
    The file is cut at the first record that differs.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._is_appending = False
        self._latest: dict[str, int] = {}
        self.scalars = 0
        # Under version 2, a step that is lower than the one before it does not erase anything.
        self._put(_sized(_VERSION, b"brain.Event:2"))

    def add(self, kind: str, row: MetricRow, time: float) -> None:
        step, values = row["steps_completed"], []
        if step <= self._latest.get(kind, -1):
            return
        self._latest[kind] = step
        for tag, value in dict(_scalars(kind, row["metrics"])).items():
            name = _sized(_TAG, tag.encode(errors="backslashreplace"))
            values.append(_sized(_VALUE, name + _SIMPLE_VALUE + _float32(value)))
        if values:
            self.scalars += len(values)
            stamp = _WALL_TIME + struct.pack("<d", time) + _STEP + _varint(step)
            self._put(stamp + _sized(_SUMMARY, b"".join(values)))

    def flush(self) -> None:
        self._file.flush()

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
        if any(name.startswith(_PREFIX) and name != path.name for name in disk.names(out)):
            raise ConfigError(
                f"{out} holds another trial's metrics, which TensorBoard would mix with these. "
                "Give each trial a folder of its own."
            )
        disk.ensure_folder(out)
        stack.callback(disk.lock(path, f"The TensorBoard folder {out}").release)
        file = stack.enter_context(path.open("r+b"))
        yield EventFileWriter(file)
        file.truncate(file.tell())


def _scalars(prefix: str, metrics: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    for name, value in metrics.items():
        if (number := as_number(value)) is not None:
            yield f"{prefix}/{name}", number
        elif isinstance(value, dict):
            yield from _scalars(f"{prefix}/{name}", value)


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
