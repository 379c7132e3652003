"""Encodes messages and events as msgpack, and decodes them."""

from typing import Any, Generic, TypeVar

import attrs
import msgpack

from trialog_wire import events, messages, schema
from trialog_wire.schema import WireError

MAX_MESSAGE = 64 << 20
_MAX_UNCHECKED_BYTES = 4096

T = TypeVar("T")


def pack(value: object) -> bytes:
    """Encode a plain value as msgpack."""
    data: bytes = msgpack.Packer(unicode_errors="surrogatepass").pack(value)
    return data


def unpack(data: bytes) -> Any:
    """Decode msgpack as a plain value, or raise `WireError`."""
    try:
        if len(data) > _MAX_UNCHECKED_BYTES:
            _require_whole(data)
        return msgpack.unpackb(data, strict_map_key=False, unicode_errors="surrogatepass")
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        raise WireError(f"not msgpack ({str(error) or type(error).__name__:.120})") from None


def _require_whole(data: bytes) -> None:
    """Raise if the data is cut short, without building any value.

    Unpacking allocates each list at its announced length before it reads the items, so bytes that
    announce huge lists could exhaust memory.
    """
    walker = msgpack.Unpacker(max_buffer_size=len(data))
    walker.feed(data)
    walker.skip()


def same_bits(a: object, b: object) -> bool:
    """Whether two plain values encode alike, so that NaN equals itself and 1 differs from 1.0."""
    return pack(a) == pack(b)


def batch_rows(columns: bytes, count: int) -> list[dict[str, Any]]:
    """Turn the packed columns of `count` batches into one dict for each batch."""
    unpacked = unpack(columns)
    return [{name: column[i] for name, column in unpacked.items()} for i in range(count)]


def opening(member: type) -> bytes:
    """The bytes with which the encoding of this member of a union always begins."""
    fields = [each for each in attrs.fields(member) if not each.metadata.get("framed")]
    size: bytes = msgpack.Packer().pack_map_header(1 + len(fields))
    return size + pack(schema.TAG) + pack(member.__name__)


class Codec(Generic[T]):
    """Encodes and decodes the members of one union."""

    def __init__(self, union: object) -> None:
        self._write = schema.writer(union)
        self._read = schema.reader(union)

    def encode(self, value: T) -> bytes:
        """The bytes of a value. Raises `WireError` if they are over `MAX_MESSAGE`."""
        data = pack(self._write(value))
        if len(data) > MAX_MESSAGE:
            raise WireError(f"{len(data):,} bytes are over the limit of {MAX_MESSAGE:,}")
        return data

    def decode(self, data: bytes) -> T:
        """The value that these bytes hold. Raises `WireError` if they hold none."""
        value: T = self._read(unpack(data))
        return value


class EventCodec(Codec[events.Event]):
    """The codec of events, whose number and time are stored in the frame and not in the body."""

    def decode(self, data: bytes, seq: int = 0, time: float = 0.0) -> events.Event:
        """The event in a frame's body, with the `seq` and `time` of that frame."""
        fields = unpack(data)
        if type(fields) is dict:
            fields["seq"], fields["time"] = seq, time
        event: events.Event = self._read(fields)
        return event


EVENTS = EventCodec(events.Event)
TO_WORKER: Codec[messages.ToWorker] = Codec(messages.ToWorker)
FROM_WORKER: Codec[messages.FromWorker] = Codec(messages.FromWorker)
TO_SERVER: Codec[messages.ToServer] = Codec(messages.ToServer)
FROM_SERVER: Codec[messages.FromServer] = Codec(messages.FromServer)
