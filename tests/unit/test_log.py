"""The log as a real file: torn tails, corruption, failed writes and newer releases."""

import contextlib
import errno
import os
import re
import resource

import pytest

from trialog import ConfigError, LogCorrupted, TrialLocked, TrialogError
from trialog._store import disk
from trialog._store.log import LogReader, LogWriter, create_log
from trialog_wire import frames
from trialog_wire.codec import pack
from trialog_wire.events import Recorded
from trialog_wire.schema import WireError

DISK = disk.Disk()
LOG_ID = bytes(range(16))


@pytest.fixture
def path(tmp_path):
    create_log(DISK, tmp_path / "events.log", LOG_ID, [Recorded("first", 0)])
    return tmp_path / "events.log"


@contextlib.contextmanager
def opened(path):
    lock = DISK.lock(path.with_name("lock"), "The log")
    with contextlib.ExitStack() as stack:
        stack.callback(lock.release)
        writer = stack.enter_context(contextlib.closing(LogWriter(DISK, path, lock, repr)))
        writer.recover()
        yield writer


def append(writer, *keys, value=0):
    """Append an event for each key, and return the offset at which each frame ends."""
    ends = []
    for key in keys:
        writer.append(Recorded(key, value), 1.5)
        ends.append(writer.end.offset)
    return ends


def seal(writer):
    writer.sync()
    writer.seal(2.5)


def keys(path):
    return [event.key for event in LogReader(DISK, path).read()]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("padding", [b"", bytes(512)], ids=["cut", "cut and padded with zeros"])
def test_a_log_cut_at_any_byte_of_its_tail_reopens_and_goes_on(path, padding):
    start = path.stat().st_size
    with opened(path) as writer:
        ends = append(writer, "a", "b", value="x")
        seal(writer)
    whole = path.read_bytes()
    for size in range(start, len(whole)):
        torn = whole[:size] + padding
        path.write_bytes(torn)
        survivors = ["first", *"ab"[: sum(end <= size for end in ends)]]
        assert keys(path) == survivors
        assert path.read_bytes() == torn
        with opened(path) as writer:
            cut = writer.end.offset
            append(writer, "next")
        assert keys(path) == [*survivors, "next"]
        if cut < len(torn):
            assert path.with_name(f"events.log.torn-{cut}").read_bytes() == torn[cut:]


def test_a_hole_before_frames_that_were_never_synced_is_a_torn_tail(path):
    with opened(path) as writer:
        a, b, _ = append(writer, "a", "b", "c")
    whole = path.read_bytes()
    path.write_bytes(whole[:a] + bytes(b - a) + whole[b:])
    with opened(path) as writer:
        append(writer, "B")
    assert keys(path) == ["first", "a", "B"]


def test_any_bit_flipped_in_the_sealed_part_is_refused_with_its_offset_and_nothing_touched(path):
    created = path.stat().st_size
    with opened(path) as writer:
        *inner, sealed = append(writer, "a", "b")
        seal(writer)
    starts = [0, frames.HEADER_SIZE, created - frames.SEAL_SIZE, created, *inner]
    before = contents(path.parent)
    with path.open("r+b", buffering=0) as file:
        for offset, byte in enumerate(before[path.name][:sealed]):
            start = max(each for each in starts if each <= offset)
            for bit in range(8):
                os.pwrite(file.fileno(), bytes([byte ^ 1 << bit]), offset)
                with pytest.raises(LogCorrupted, match=f"at offset {start},"), opened(path):
                    pass
            assert os.pread(file.fileno(), 1, offset) == bytes([byte ^ 1 << 7])
            os.pwrite(file.fileno(), bytes([byte]), offset)
    assert contents(path.parent) == before


def test_a_seal_vouches_only_for_what_was_synced(path):
    with opened(path) as writer:
        append(writer, "synced")
        synced = writer.end
        append(writer, "appended during the sync")
        writer.sync(synced)
        writer.seal(2.5)
    path.write_bytes(path.read_bytes().replace(b"during", b"DURING"))
    assert keys(path) == ["first", "synced"]
    path.write_bytes(path.read_bytes().replace(b"synced", b"SYNCED"))
    with pytest.raises(LogCorrupted):
        keys(path)


def test_opening_and_sealing_an_idle_log_adds_nothing(path):
    before = path.read_bytes()
    with opened(path) as writer:
        seal(writer)
    assert path.read_bytes() == before


def test_a_reader_follows_a_writer_byte_by_byte_and_sees_each_event_once(path):
    start = path.stat().st_size
    with opened(path) as writer:
        live = [writer.append(Recorded(key, (1, 2)), 1.5) for key in "ab"]
        seal(writer)
    whole, reader, seen = path.read_bytes(), LogReader(DISK, path), []
    os.truncate(path, start)
    with path.open("ab", buffering=0) as file:
        for offset in range(start, len(whole)):
            file.write(whole[offset : offset + 1])
            seen += reader.read()
    assert repr(seen[1:]) == repr(live)
    assert [(each.seq, each.time, each.value) for each in live] == [
        (1, 1.5, [1, 2]),
        (2, 1.5, [1, 2]),
    ]


def test_a_reader_does_not_take_a_repair_under_its_eyes_for_corruption(path):
    with path.open("ab") as file:
        file.write(bytes(4096))
    reader = LogReader(DISK, path)
    reading = reader.read()
    assert next(reading).key == "first"
    with opened(path) as writer:
        append(writer, "a")
        seal(writer)
    assert [event.key for event in (*reading, *reader.read())] == ["a"]


def test_a_reader_can_start_near_any_event_also_after_reopening(path):
    def check(writer):
        for since in (0, 255, 256, 257, 600):
            numbers = [event.seq for event in writer.reader(since).read()]
            assert since - 256 < numbers[0] <= since
            assert numbers == list(range(numbers[0], 601))

    with opened(path) as writer:
        append(writer, *map(str, range(600)))
        check(writer)
    with opened(path) as writer:
        check(writer)


def test_an_event_that_would_not_read_back_never_enters_the_log(path):
    with opened(path) as writer:
        with pytest.raises(WireError):
            append(writer, 7)
        append(writer, "a")
    assert keys(path) == ["first", "a"]


@contextlib.contextmanager
def no_file_beyond(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_after_a_write_that_ran_out_of_room_nothing_is_written_until_the_log_is_reopened(path):
    with opened(path) as writer:
        size = append(writer, "a", value="x" * 1_000_000)[0] + 10
        advice = "events.log: File too large.*free some space"
        with pytest.raises(TrialogError, match=advice), no_file_beyond(size):
            append(writer, "b")
        for again in (lambda: append(writer, "c"), writer.sync):
            with pytest.raises(TrialogError, match=advice):
                again()
    assert path.stat().st_size == size
    with opened(path) as writer:
        append(writer, "d")
    assert keys(path) == ["first", "a", "d"]


def test_a_sync_that_failed_is_never_tried_again(path, monkeypatch):
    def fail(_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    with opened(path) as writer:
        append(writer, "a")
        with monkeypatch.context() as patch, pytest.raises(TrialogError, match="Input/output"):
            patch.setattr(disk, "_sync_data", fail)
            writer.sync()
        with pytest.raises(TrialogError, match="Input/output"):
            writer.sync()
        assert writer.synced == 1


def test_a_writer_that_rested_does_not_append_to_a_log_that_changed_meanwhile(path):
    with opened(path) as writer:
        writer.close_descriptors(keep_lock=False)
        append(writer, "a")
        writer.close_descriptors(keep_lock=False)
        with path.open("ab") as file:
            file.write(b"another writer")
        with pytest.raises(TrialLocked, match="Another process changed"):
            append(writer, "b")
    assert path.read_bytes().endswith(b"another writer")


def assert_refused_untouched(path, error, message):
    before = path.read_bytes()
    with pytest.raises(error, match=f"{re.escape(str(path))}.*{message}"), opened(path):
        pass
    assert path.read_bytes() == before


def test_a_newer_format_is_refused_by_its_number(path, monkeypatch):
    newer = frames.FORMAT + 1
    with monkeypatch.context() as patch:
        patch.setattr(frames, "FORMAT", newer)
        create_log(DISK, path, LOG_ID, [])
    assert_refused_untouched(path, ConfigError, f"format {newer}.*Upgrade")


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (pack({"is": "TrialTeleported"}), ConfigError, "'TrialTeleported'.*Upgrade"),
        (pack({"is": "TrialHalted", "status": "asleep"}), ConfigError, "'asleep'.*Upgrade"),
        (pack({"is": "Recorded"}), LogCorrupted, "offset 32,.*Recorded lacks its key"),
        (b"\xc1", LogCorrupted, "offset 32,.*not msgpack"),
    ],
)
def test_an_intact_frame_that_cannot_be_read_is_refused_and_not_cut_off(path, body, error, message):
    path.write_bytes(frames.header(LOG_ID) + frames.frame(LOG_ID, frames.Cursor(), 0, 0.0, body))
    assert_refused_untouched(path, error, message)


@pytest.mark.parametrize("content", [b"", b"12:00 started\n" * 9])
def test_some_other_file_is_not_taken_for_a_log(path, content):
    path.write_bytes(content)
    assert_refused_untouched(path, ConfigError, "is not a trialog log")
