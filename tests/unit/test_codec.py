import enum
import functools
import struct
import tracemalloc
import types
import typing
from pathlib import Path

import attrs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trialog_wire import codec, events, messages
from trialog_wire.codec import pack, same_bits, unpack
from trialog_wire.schema import UnknownTypeError, WireError
from trialog_wire.values import MAX_DEPTH, MAX_ITEMS, MAX_TEXT, UnstorableError, plain
from trialog_wire.workloads import Workload

CODECS = {
    "events": (codec.EVENTS, events.Event),
    "to worker": (codec.TO_WORKER, messages.ToWorker),
    "from worker": (codec.FROM_WORKER, messages.FromWorker),
    "to server": (codec.TO_SERVER, messages.ToServer),
    "from server": (codec.FROM_SERVER, messages.FromServer),
}
each_codec = pytest.mark.parametrize(("wire", "union"), CODECS.values(), ids=CODECS)

INTEGERS = st.integers(-(2**63), 2**64 - 1)
TEXT = st.text("a\0é\udc80\U0001f600", max_size=3)
PLAIN = st.recursive(
    st.none() | st.booleans() | INTEGERS | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT | INTEGERS, inner, max_size=2),
    max_leaves=3,
)
LEAVES = {int: INTEGERS, str: TEXT, typing.Any: PLAIN, object: PLAIN}
ODD_VALUES = [None, True, -1, 0.5, "", "RUN_STEP", b"", [], [[]], {}, {1: 1}, {"is": []}]


@functools.cache
def instances(annotation):
    """Return a strategy built from annotations, so that a new event or field is covered at once."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        return st.one_of([instances(each) for each in arguments])
    if origin is dict:
        return st.dictionaries(*map(instances, arguments), max_size=2)
    if origin is list:
        return st.lists(instances(*arguments), max_size=2)
    if attrs.has(annotation):
        fields = (each for each in attrs.fields(annotation) if not each.metadata.get("framed"))
        return st.builds(annotation, **{each.name: instances(each.type) for each in fields})
    return LEAVES[annotation] if annotation in LEAVES else st.from_type(annotation)


def with_one_field_changed(fields):
    for name, value in fields.items():
        yield {key: item for key, item in fields.items() if key != name}
        inner = with_one_field_changed(value) if isinstance(value, dict) else ()
        for replacement in (*ODD_VALUES, *inner):
            yield fields | {name: replacement}


def decodes_or_is_refused(wire, union, data):
    try:
        value = wire.decode(data)
    except WireError as error:
        assert 0 < len(str(error)) < 200
    else:
        assert isinstance(value, union)


@each_codec
@settings(max_examples=8)
@given(data=st.data())
def test_every_message_reads_back_unchanged(wire, union, data):
    for member in typing.get_args(union):
        value = data.draw(instances(member))
        decoded = wire.decode(wire.encode(value))
        assert repr(decoded) == repr(value)  # In a repr, NaN equals itself and 1 is not True.


@settings(max_examples=2)
@given(data=st.data())
def test_an_event_is_known_by_how_it_opens(data):
    members = typing.get_args(events.Event)
    for member in members:
        encoded = codec.EVENTS.encode(data.draw(instances(member)))
        assert [each for each in members if encoded.startswith(codec.opening(each))] == [member]


def test_what_is_read_is_frozen_and_shares_no_default():
    done = {"is": "Reply", "number": 1, "result": {"is": "Validated"}}
    done["result"] |= {"validation_metrics": {}, "num_inputs": 0}
    first, second = (codec.FROM_WORKER.decode(pack(done)).result for _ in range(2))
    assert first.timed == [] and first.timed is not second.timed
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        first.num_inputs = 1


@each_codec
@settings(max_examples=20)
@given(data=st.data(), random=st.randoms(use_true_random=True))
def test_damaged_bytes_give_a_message_or_a_short_error(wire, union, data, random):
    encoded = wire.encode(data.draw(instances(union)))
    for fields in with_one_field_changed(unpack(encoded)):
        decodes_or_is_refused(wire, union, pack(fields))
    for at in range(len(encoded)):
        with pytest.raises(WireError):
            wire.decode(encoded[:at])
        noise = random.randbytes(random.choice((0, 1, 1, 4)))
        decodes_or_is_refused(wire, union, encoded[:at] + noise + encoded[at + 1 :])


HOSTILE = {
    "a list of four billion": b"\xdd\xff\xff\xff\xff",
    "a map of four billion": b"\xdf\xff\xff\xff\xff",
    "four gigabytes of text": b"\xdb\xff\xff\xff\xff",
    "lists that each claim the whole input": (b"\xdd" + struct.pack(">I", 50_000)) * 500
    + bytes(50_000),
    "deep nesting": b"\x91" * 100_000,
    "a list as a key": b"\x81\x90\x00",
    "a time beyond any calendar": b"\xc7\x0c\xff" + b"\xff" * 12,
    "text that is not UTF-8": b"\xbf" + b"\xff" * 31,
    "a long text that is not UTF-8": b"\xda\x10\x00" + b"\xff" * 4096,
    "bytes after the end": pack({"is": "TrialResumed"}) + bytes(4096),
    "a long name": pack({"is": "x" * 4096}),
}


@pytest.mark.parametrize("data", HOSTILE.values(), ids=HOSTILE)
def test_hostile_bytes_cost_little_memory_and_a_short_error(data):
    tracemalloc.start()
    try:
        with pytest.raises(WireError) as raised:
            codec.EVENTS.decode(data)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()
    assert len(str(raised.value)) < 200


def issued(**workload):
    return pack({"is": "WorkloadIssued", "workload": workload})


def test_an_unknown_field_is_ignored_and_a_missing_one_takes_its_default():
    decoded = codec.EVENTS.decode(issued(kind="RUN_STEP", colour="red"), seq=7, time=1.5)
    assert decoded.workload == Workload(Workload.Kind.RUN_STEP)
    assert (decoded.seq, decoded.time) == (7, 1.5)


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        (pack({"is": "TrialTeleported"}), UnknownTypeError, "TrialTeleported"),
        (issued(kind="DISTIL"), UnknownTypeError, "DISTIL"),
        (issued(), WireError, "Workload lacks its kind"),
        (issued(kind="RUN_STEP", step_id=True), WireError, "bool in place of int"),
        (pack([]), WireError, "list in place of dict"),
    ],
)
def test_what_cannot_be_read_is_named(data, error, message):
    with pytest.raises(error, match=message):
        codec.EVENTS.decode(data)


def test_a_message_over_the_limit_is_not_encoded():
    with pytest.raises(WireError, match="over the limit"):
        codec.EVENTS.encode(events.Recorded("key", bytes(codec.MAX_MESSAGE)))


@given(PLAIN)
def test_a_plain_value_stays_as_it_is_and_reads_back(value):
    assert repr(plain(value, "m")) == repr(unpack(pack(value))) == repr(value)


Mode = enum.StrEnum("Mode", "FAST")
Level = enum.IntEnum("Level", "LOW")


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ((np.float16(0.5), np.float64(1), np.longdouble(2)), [0.5, 1.0, 2.0]),
        ((np.int8(-1), np.uint64(2**64 - 1), np.bool_(1)), [-1, 2**64 - 1, True]),
        (np.complex64(1j), {"real": 0.0, "imag": 1.0}),
        (np.array(3), 3),
        (np.eye(2, dtype=np.longdouble), [[1.0, 0.0], [0.0, 1.0]]),
        ({np.int64(3): np.str_("a")}, {3: "a"}),
        ((Mode.FAST, Level.LOW, Path("a/b")), ["fast", 1, "a/b"]),
    ],
)
def test_arrays_scalars_enums_and_paths_become_plain(value, expected):
    assert same_bits(plain(value, "m"), expected)
    assert repr(plain(value, "m")) == repr(expected)


def nested(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), 0)


UNSTORABLE = {
    "an object": ({"a": [1, object()]}, r"m\.a\[1\] is of type object"),
    "a float as a key": ({0.5: 1}, r"m has the key 0\.5"),
    "too large": (2**64, "m does not fit in 64 bits"),
    "too small": (-(2**63) - 1, "m does not fit in 64 bits"),
    "too deep": (nested(MAX_DEPTH + 1), "m nests over 32 levels"),
    "too long": (["a" * MAX_TEXT, "a"], "m holds over"),
    "too many": ([0] * MAX_ITEMS, "m holds over"),
    "an array too large to list": (np.broadcast_to(0, (10**6, 10**6)), "m holds over"),
    "an empty array too long to list": (np.empty((10**12, 0)), "m holds over"),
}


@pytest.mark.parametrize(("value", "message"), UNSTORABLE.values(), ids=UNSTORABLE)
def test_what_cannot_be_stored_is_named(value, message):
    with pytest.raises(UnstorableError, match=message):
        plain(value, "m")


def test_a_value_at_the_limits_reads_back_from_an_event():
    event = events.Recorded("key", plain([nested(MAX_DEPTH - 1), "a" * MAX_TEXT], "m"))
    assert codec.EVENTS.decode(codec.EVENTS.encode(event)) == event
