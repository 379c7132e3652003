"""The bytes of a log: a header, then checksummed frames.

Each frame has a `durable` mark: how many bytes of the log were known to be on disk when it was
written. Damage below any such mark is corruption. Other damage is a torn tail, which is safe to
cut, since no caller was told of the events in it.
"""

import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple
from zlib import crc32

from trialog_wire.codec import MAX_MESSAGE

FORMAT = 2
MAGIC = b"\x89trialog"
MARKER = b"\xc1tl\xfe"

_HEADER = struct.Struct("<8sI16s")  # magic, format, log id
_HEAD = struct.Struct("<4sIQQd")  # marker, length, seq, durable, time
_SUM = struct.Struct("<I")
_CHECKED_HEAD = struct.Struct(_HEAD.format + "II")  # then the head's checksum and the body's
_CHUNK = 1 << 18

HEADER_SIZE = _HEADER.size + _SUM.size
SEAL_SIZE = _CHECKED_HEAD.size

ReadAt = Callable[[int, int], bytes]
"""Reads a file, given an offset and a size. It returns fewer bytes only at the file's end."""


class NotALogError(ValueError):
    """The file does not begin with a log's magic."""


class NewerFormatError(ValueError):
    """The log is of a later format than this release reads. The argument is that format."""


class DamageError(ValueError):
    """The header, or a frame that had reached the disk, is damaged. It begins at `offset`."""

    def __init__(self, offset: int) -> None:
        super().__init__(offset)
        self.offset = offset


class Cursor(NamedTuple):
    """Where a frame starts, and the number of the next event."""

    offset: int = HEADER_SIZE
    seq: int = 0


Frame = tuple[int, float, bytes, int]
"""A frame's seq, time, body and end offset. A seal is a frame with no body, and uses up no seq."""


def header(log_id: bytes) -> bytes:
    """The bytes with which a new log begins."""
    fields = _HEADER.pack(MAGIC, FORMAT, log_id)
    return fields + _SUM.pack(crc32(fields))


def read_header(data: bytes) -> bytes:
    """Return the log's id, or raise `NotALogError`, `DamageError` or `NewerFormatError`."""
    # One wrong byte in the magic is damage to a log of ours; more is some other file.
    if sum(a == b for a, b in zip(data, MAGIC, strict=False)) < len(MAGIC) - 1:
        raise NotALogError
    fields = data[: _HEADER.size]
    if data[_HEADER.size : HEADER_SIZE] != _SUM.pack(crc32(fields)):
        raise DamageError(0)
    _, version, log_id = _HEADER.unpack(fields)
    if version > FORMAT:
        raise NewerFormatError(version)
    return bytes(log_id)


def frame(log_id: bytes, at: Cursor, durable: int, time: float, body: bytes) -> bytes:
    """The bytes of one frame. Its checksums make it valid only in this log and at this offset."""
    head = _HEAD.pack(MARKER, len(body), at.seq, durable, time)
    head_sum = crc32(head, crc32(log_id))
    body_sum = crc32(body, (head_sum + at.offset) & 0xFFFFFFFF)
    return b"".join((head, _SUM.pack(head_sum), _SUM.pack(body_sum), body))


def scan(log_id: bytes, read_at: ReadAt, start: Cursor, size: int) -> Iterator[Frame]:
    """Yield the intact frames from `start` up to `size`, or up to a torn tail.

    Raises `DamageError` at a damaged frame that is known to have reached the disk.
    """
    salt = crc32(log_id)
    offset, expected = start
    buffer, base, buffered = b"", offset, offset
    unpack_head, head_size = _CHECKED_HEAD.unpack_from, _HEAD.size
    while (body_at := offset + SEAL_SIZE) <= size:
        if body_at > buffered:
            buffer, base = read_at(offset, max(_CHUNK, SEAL_SIZE)), offset
            if body_at > (buffered := base + len(buffer)):
                return
        at = offset - base
        _, length, seq, _, time, head_sum, body_sum = unpack_head(buffer, at)
        end, head = body_at + length, buffer[at : at + head_size]
        if crc32(head, salt) != head_sum or length > MAX_MESSAGE or end > size:
            break
        body = buffer[body_at - base : end - base] if end <= buffered else read_at(body_at, length)
        if crc32(body, (head_sum + offset) & 0xFFFFFFFF) != body_sum or seq != expected:
            break
        yield seq, time, body, end
        offset = end
        expected += length > 0
    else:
        return
    # If the head has changed since it was read, a new writer has replaced the torn tail.
    if _is_marked_durable(salt, read_at, offset, size) and read_at(offset, _HEAD.size) == head:
        raise DamageError(offset)


def _is_marked_durable(salt: int, read_at: ReadAt, damage: int, size: int) -> bool:
    """Whether a later frame's head says that the byte at offset `damage` had reached the disk.

    A head's checksum leaves out its offset, so it is valid even if bytes before it were lost.
    """
    for base in range(damage, size, _CHUNK):
        buffer = read_at(base, min(_CHUNK + SEAL_SIZE, size - base))
        at = buffer.find(MARKER)
        while 0 <= at <= len(buffer) - SEAL_SIZE:
            _, _, _, durable, _, head_sum, _ = _CHECKED_HEAD.unpack_from(buffer, at)
            if durable > damage and crc32(buffer[at : at + _HEAD.size], salt) == head_sum:
                return True
            at = buffer.find(MARKER, at + 1)
    return False
