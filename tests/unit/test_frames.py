import contextlib
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trialog_wire import frames
from trialog_wire.frames import HEADER_SIZE, MARKER, SEAL_SIZE, Cursor, DamageError

LOG_ID = bytes(range(16))
BODIES = st.lists(st.binary(max_size=20) | st.just(MARKER * 12), min_size=1, max_size=6)
RANDOMS = st.randoms(use_true_random=True)


def build(bodies, synced=0, log_id=LOG_ID):
    """Return a log's bytes and frames. Later frames mark the first `synced` ones as durable."""
    data, written, at, durable = frames.header(log_id), [], Cursor(), 0
    for index, body in enumerate(bodies):
        durable = at.offset if index == synced else durable
        data += frames.frame(log_id, at, durable, index / 2, body)
        written.append((at.seq, index / 2, body, len(data)))
        at = Cursor(len(data), at.seq + bool(body))
    return data, written


def build_sealed(bodies):
    return build([*bodies, b""], synced=len(bodies))


def scan(data, start=None):
    """Read the frames, and check that this takes a bounded number of passes over the bytes."""
    allowance = 4 * len(data)

    def read_at(offset, size):
        nonlocal allowance
        chunk = data[offset : offset + size]
        allowance -= len(chunk)
        assert allowance >= 0 and size <= len(data) + (1 << 20)
        return chunk

    return list(frames.scan(LOG_ID, read_at, start or Cursor(), len(data)))


def flip(data, offset, bit=0):
    return data[:offset] + bytes([data[offset] ^ 1 << bit]) + data[offset + 1 :]


@given(BODIES)
def test_frames_read_back_from_the_start_and_from_any_frame(bodies):
    data, written = build(bodies)
    assert frames.read_header(data) == LOG_ID
    assert scan(data) == written
    for index, (seq, _, body, end) in enumerate(written):
        assert scan(data, Cursor(end, seq + bool(body))) == written[index + 1 :]


@pytest.mark.parametrize("shift", range(-2 * SEAL_SIZE, SEAL_SIZE, 3))
def test_frames_and_seals_may_straddle_the_readers_chunks(shift):
    data, written = build_sealed([bytes(frames._CHUNK - SEAL_SIZE + shift), b"a"])
    assert scan(data) == written
    with pytest.raises(DamageError):
        scan(flip(data, HEADER_SIZE))


@given(BODIES, st.integers(0, 6), RANDOMS)
def test_damage_is_corruption_exactly_if_a_later_frame_calls_it_durable(bodies, synced, random):
    data, written = build(bodies, synced)
    starts = [HEADER_SIZE, *(end for *_, end in written)]
    for index in range(len(bodies)):
        damaged = flip(data, random.randrange(*starts[index : index + 2]), random.randrange(8))
        if index < synced < len(bodies):
            with pytest.raises(DamageError) as raised:
                scan(damaged)
            assert raised.value.offset == starts[index]
        else:
            assert scan(damaged) == written[:index]


@given(BODIES, RANDOMS)
def test_bytes_lost_from_or_added_to_a_sealed_part_are_corruption(bodies, random):
    data, _ = build_sealed([*bodies, b"last"])
    at = random.randrange(HEADER_SIZE, len(data) - SEAL_SIZE)
    with pytest.raises(DamageError):
        scan(data[:at] + data[at + 1 :])
    with pytest.raises(DamageError):
        scan(data[:at] + bytes([data[at] ^ 1]) + data[at:])


def test_a_frame_is_not_taken_out_of_its_place_or_from_another_log():
    data, written = build([b"a", b"b"])
    second = written[0][3]
    foreign, _ = build([b"a", b"b", b""], synced=2, log_id=bytes(16))
    assert scan(data + data[second:]) == written
    assert scan(data[:second] + foreign[second:]) == written[:1]
    for wrong in (Cursor(second + 1, 1), Cursor(second, 2)):
        assert scan(data[:second] + frames.frame(LOG_ID, wrong, 0, 0.5, b"b")) == written[:1]


@given(BODIES, st.integers(0, 6), RANDOMS)
def test_any_bytes_give_a_prefix_of_what_was_written_or_a_refusal(bodies, synced, random):
    data, written = build(bodies, synced)
    for _ in range(40):
        start, end, a, b = (random.randrange(len(data) + 1) for _ in range(4))
        noise = random.choice([random.randbytes(a), bytes(a), MARKER * a, data[a:b]])
        mangled = data[:start] + noise + data[end:]
        with contextlib.suppress(frames.NotALogError, DamageError):
            assert frames.read_header(mangled) == LOG_ID
            read = scan(mangled)
            assert read == written[: len(read)]


def test_a_length_beyond_the_file_is_not_asked_for():
    data, _ = build([bytes(2 << 20)])
    assert scan(data[:1000]) == []


@pytest.mark.parametrize("tail", [bytes(16 << 20), MARKER * 20_000], ids=["zeros", "markers"])
def test_a_long_tail_of_rubbish_is_searched_in_little_memory(tail):
    data, written = build([b"a"])
    data += tail
    tracemalloc.start()
    try:
        assert scan(data) == written
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()
