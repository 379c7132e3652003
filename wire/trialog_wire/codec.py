"""attrs classes to msgpack and back, with every field checked against its annotation.

A class is a map of its fields. A member of a union also carries its name, under "is".
"""

import functools
import types
import typing
from collections.abc import Callable
from enum import Enum
from typing import Any, Generic, Literal, TypeVar

import attrs
import msgpack

from trialog_wire import events, messages

MAX_MESSAGE = 64 << 20
_TOO_SHORT_TO_HARM = 4096
_TAG = "is"

T = TypeVar("T")
_Reader = Callable[[Any], Any]


class WireError(ValueError):
    """Bytes are not what they should be, or a value is too large to become bytes."""


class UnknownTypeError(WireError):
    """Bytes name a type that this release does not have."""


def pack(value: object) -> bytes:
    data: bytes = msgpack.packb(value, unicode_errors="surrogatepass")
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


class Codec(Generic[T]):
    """Encodes and decodes the members of one union."""

    def __init__(self, union: object) -> None:
        self._read = _reader(union)

    def encode(self, value: T) -> bytes:
        data = pack(_write(value, tagged=True))
        if len(data) > MAX_MESSAGE:
            raise WireError(f"{len(data):,} bytes are over the limit of {MAX_MESSAGE:,}")
        return data

    def decode(self, data: bytes, **framed: object) -> T:
        """`framed` gives the fields that travel outside the bytes."""
        fields = unpack(data)
        if type(fields) is dict:
            fields.update(framed)
        value: T = self._read(fields)
        return value


def _write(value: Any, tagged: bool) -> dict[str, Any]:
    names, nested = _layout(value.__class__)
    fields: dict[str, Any] = {_TAG: type(value).__name__} if tagged else {}
    for name in names:
        fields[name] = getattr(value, name)
    for name, in_union in nested:
        if fields[name] is not None:
            fields[name] = _write(fields[name], in_union)
    return fields


@functools.cache
def _layout(cls: Any) -> tuple[list[str], list[tuple[str, bool]]]:
    """The names of the fields; and those that hold a class, with whether it is one of several."""
    members = {f.name: _members(f.type) for f in attrs.fields(cls) if not f.metadata.get("framed")}
    nested = [(name, len(of) > 1) for name, of in members.items() if attrs.has(of[0])]
    return list(members), nested


def _members(annotation: object) -> list[Any]:
    if typing.get_origin(annotation) in (types.UnionType, typing.Union):
        return [member for member in typing.get_args(annotation) if member is not type(None)]
    return [annotation]


def _reader(annotation: Any) -> _Reader:
    members = _members(annotation)
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation in (Any, object):
        return lambda value: value
    if len(members) > 1:
        return _union_reader(members)
    if members != [annotation]:
        read = _reader(members[0])
        return lambda value: None if value is None else read(value)
    if origin is Literal:
        return _choice_reader({choice: choice for choice in arguments})
    if origin is dict and arguments[1] is str:
        return lambda value: {
            _expect(key, str): _expect(text, str) for key, text in _expect(value, dict).items()
        }
    if origin is None and issubclass(annotation, Enum):
        return _choice_reader({choice.value: choice for choice in annotation})
    if attrs.has(annotation):
        return _class_reader(annotation)
    return lambda value: _expect(value, origin or annotation)


def _expect(value: Any, expected: type) -> Any:
    if type(value) is not expected:
        raise WireError(f"{type(value).__name__} in place of {expected.__name__}")
    return value


def _choice_reader(choices: dict[str, Any]) -> _Reader:
    def read(value: Any) -> Any:
        try:
            return choices[value]
        except (KeyError, TypeError):
            raise UnknownTypeError(repr(_expect(value, str)[:80])) from None

    return read


def _union_reader(members: list[Any]) -> _Reader:
    choose = _choice_reader({member.__name__: _class_reader(member) for member in members})
    return lambda value: choose(_expect(value, dict).get(_TAG))(value)


def _class_reader(cls: Any) -> _Reader:
    # Replay spends most of its time here, so a field of a simple type costs no call.
    plan = [
        (field.name, field.type, _reader(field.type), field.default is attrs.NOTHING)
        for field in attrs.fields(cls)
    ]

    def read(fields: Any) -> Any:
        _expect(fields, dict)
        arguments = {}
        for name, simple, read_field, required in plan:
            if name in fields:
                value = fields[name]
                arguments[name] = value if type(value) is simple else read_field(value)
            elif required:
                raise WireError(f"{cls.__name__} lacks its {name}")
        return cls(**arguments)

    return read


EVENTS: Codec[events.Event] = Codec(events.Event)
TO_WORKER: Codec[messages.ToWorker] = Codec(messages.ToWorker)
FROM_WORKER: Codec[messages.FromWorker] = Codec(messages.FromWorker)
TO_SERVER: Codec[messages.ToServer] = Codec(messages.ToServer)
FROM_SERVER: Codec[messages.FromServer] = Codec(messages.FromServer)
