"""The bytes of a log's objects in a bucket."""

import msgpack
import xxhash
from attrs import asdict, fields_dict, frozen

from trialog_wire.frames import FORMAT, MAGIC, DamageError, NewerFormatError

Entry = list[str] | str | dict[str, list[str]]
"""A file's chunks, a link's target, or a folder, which for a checkpoint has its files' chunks."""
Changes = dict[str, Entry | None]
"""The new entry for each path, with None for one that is removed."""

_HEAD = len(MAGIC) + 16


@frozen
class Segment:
    """What one numbered object adds to a trial, or what a pack of many adds."""

    end: int
    """The number of the object that follows."""
    writer: int
    """The number of the object with which its writer took over."""
    nonce: bytes
    """Random, so that a writer can tell its own object from any other's."""
    time: float
    frames: bytes
    size: int
    """The length of the log after `frames`, if there are any."""
    changes: Changes
    format: int = FORMAT


def encode(segment: Segment) -> bytes:
    fields = asdict(segment, recurse=False)
    body: bytes = msgpack.packb(fields, unicode_errors="surrogateescape")
    return MAGIC + xxhash.xxh3_128_digest(body) + body


def decode(data: bytes) -> Segment:
    """Raises `DamageError` or `NewerFormatError`."""
    body = memoryview(data)[_HEAD:]
    if data[:_HEAD] != MAGIC + xxhash.xxh3_128_digest(body):
        raise DamageError(0)
    fields = msgpack.unpackb(body, unicode_errors="surrogateescape")
    if fields["format"] > FORMAT:
        raise NewerFormatError(fields["format"])
    return Segment(**{name: fields[name] for name in fields_dict(Segment)})
