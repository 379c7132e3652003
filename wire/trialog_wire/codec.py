"""Messages and events to msgpack and back."""

from typing import Any, Generic, TypeVar

import attrs
import msgpack

from trialog_wire import events, messages, schema
from trialog_wire.schema import WireError

MAX_MESSAGE = 64 << 20
_TOO_SHORT_TO_HARM = 4096

T = TypeVar("T")


def pack(value: object) -> bytes:
    data: bytes = msgpack.Packer(unicode_errors="surrogatepass").pack(value)
    return data


def unpack(data: bytes) -> Any:
    try:
        if len(data) > _TOO_SHORT_TO_HARM:
            _require_whole(data)
        return msgpack.unpackb(data, strict_map_key=False, unicode_errors="surrogatepass")
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        raise WireError(f"not msgpack ({str(error) or type(error).__name__:.120})") from None


def _require_whole(data: bytes) -> None:
    """Unpacking makes room for each list that is announced, before seeing that it is there."""
    walker = msgpack.Unpacker(max_buffer_size=len(data))
    walker.feed(data)
    walker.skip()


def same_bits(a: object, b: object) -> bool:
    """Equality of plain values under which NaN is itself and 1 is not 1.0."""
    return pack(a) == pack(b)


def batch_rows(columns: bytes, count: int) -> list[dict[str, Any]]:
    """Turn the packed columns of `count` batches into one dict for each batch."""
    unpacked = unpack(columns)
    return [{name: column[i] for name, column in unpacked.items()} for i in range(count)]


def opening(member: type) -> bytes:
    """How the bytes of a union's member begin."""
    fields = [each for each in attrs.fields(member) if not each.metadata.get("framed")]
    size: bytes = msgpack.Packer().pack_map_header(1 + len(fields))
    return size + pack(schema.TAG) + pack(member.__name__)


class Codec(Generic[T]):
    """Encodes and decodes the members of one union."""

    def __init__(self, union: object) -> None:
        self._write = schema.writer(union)
        self._read = schema.reader(union)

    def encode(self, value: T) -> bytes:
        data = pack(self._write(value))
        if len(data) > MAX_MESSAGE:
            raise WireError(f"{len(data):,} bytes are over the limit of {MAX_MESSAGE:,}")
        return data

    def decode(self, data: bytes) -> T:
        value: T = self._read(unpack(data))
        return value


class EventCodec(Codec[events.Event]):
    def decode(self, data: bytes, seq: int = 0, time: float = 0.0) -> events.Event:
        """An event's number and time travel outside its bytes, in its frame."""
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
