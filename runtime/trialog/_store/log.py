"""An append-only file of events: any number of readers, and one writer."""

import bisect
import contextlib
import copy
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path

from trialog._errors import ConfigError, LogCorrupted, StorageError, TrialLocked
from trialog._store.disk import Disk, File, Lock, storage_advice, writing
from trialog_wire import frames
from trialog_wire.codec import EVENTS, opening
from trialog_wire.events import Event
from trialog_wire.frames import Cursor
from trialog_wire.schema import UnknownTypeError, WireError

_INDEX_EVERY = 256


class LogReader:
    """Reads on from where it last stopped, so it can follow a live writer. It never repairs."""

    def __init__(self, disk: Disk, path: Path, start: Cursor | None = None) -> None:
        self._disk = disk
        self._path = path
        self.offset, self.seq = start or Cursor()
        self.log_id = b""
        self.sealed = True

    def read(self, but: Iterable[type[Event]] = ()) -> Generator[Event, None, None]:
        """Yield the events that are whole now and were not read before.

        Those of the types in `but` may be passed over, once their checksums are found right.
        """
        try:
            with contextlib.closing(self._disk.open(self._path)) as file:
                yield from self._read(file, tuple(map(opening, but)))
        except OSError as error:
            raise ConfigError(f"Cannot read {self._path}: {error.strerror}.") from None
        except frames.NotALogError:
            raise ConfigError(f"{self._path} is not a trialog log. Choose another path.") from None
        except (frames.NewerFormatError, UnknownTypeError) as error:
            what = "format" if isinstance(error, frames.NewerFormatError) else "the event or value"
            raise ConfigError(
                f"{self._path} has {what} {error}, from a newer trialog. Upgrade to open it."
            ) from None
        except frames.DamageError as error:
            raise self._corrupted(error.offset, "its checksum does not match") from None
        except WireError as error:
            raise self._corrupted(self.offset, str(error)) from None

    def _read(self, file: File, unwanted: tuple[bytes, ...]) -> Iterator[Event]:
        self.log_id = frames.read_header(file.read_at(0, frames.HEADER_SIZE))
        start, decode = Cursor(self.offset, self.seq), EVENTS.decode
        for seq, time, body, end in frames.scan(self.log_id, file.read_at, start, file.size()):
            if not body:
                self.offset, self.sealed = end, True
            elif body.startswith(unwanted):
                self.offset, self.seq, self.sealed = end, seq + 1, False
            else:
                event = decode(body, seq, time)
                self.offset, self.seq, self.sealed = end, seq + 1, False
                yield event

    def _corrupted(self, offset: int, cause: str) -> LogCorrupted:
        repair = ", or go back to its intact part with `trialog verify --repair`"
        return LogCorrupted(
            f"{self._path} is damaged at offset {offset}, in a part that had reached the disk: "
            f"{cause}. It was not touched. Put back a copy of it from a backup"
            f"{repair if self._path.name == 'events.log' else ''}."
        )


def create_log(disk: Disk, path: Path, log_id: bytes, events: Iterable[Event]) -> None:
    """Make a log appear whole, by one rename. Its events keep their times."""
    draft = path.with_name(f"{path.name}.new")
    with writing(draft), contextlib.closing(disk.open(draft, write=True)) as file:
        file.truncate(0)
        chunk, at = bytearray(frames.header(log_id)), Cursor()
        time = 0.0
        for event in events:
            time = event.time
            frame = frames.frame(log_id, at, 0, time, EVENTS.encode(event))
            chunk += frame
            at = Cursor(at.offset + len(frame), at.seq + 1)
            if len(chunk) > 1 << 20:
                file.append(bytes(chunk))
                chunk.clear()
        file.append(bytes(chunk) + frames.frame(log_id, at, at.offset, time, b""))
        file.sync()
        disk.publish(draft, path)


class LogWriter:
    """Appends to a log, under its lock.

    `sync` may run on another thread beside `append`. After one write or sync fails, all do:
    the kernel may have dropped the pages, and a second try would report a false success.
    """

    def __init__(self, disk: Disk, path: Path, lock: Lock, seen: Callable[[Event], None]) -> None:
        """Read the log into `seen`, changing nothing yet."""
        self.path = path
        self._disk = disk
        self._lock = lock
        self._file: File | None = None
        self.error: StorageError | None = None
        self._index = [Cursor()]
        reader = LogReader(disk, path)
        for event in reader.read():
            seen(event)
            if reader.seq % _INDEX_EVERY == 0:
                self._index.append(Cursor(reader.offset, reader.seq))
        self._log_id = reader.log_id
        self.end = Cursor(reader.offset, reader.seq)
        self.durable = Cursor(0, 0)
        self._sealed = reader.seq if reader.sealed else 0

    @property
    def count(self) -> int:
        return self.end.seq

    @property
    def synced(self) -> int:
        """How many events are known to be on disk."""
        return self.durable.seq

    def recover(self) -> None:
        """Set a torn tail aside, and make sure of the rest."""
        self._change(self._cut_torn_tail)
        self.sync()

    def append(self, event: Event, time: float) -> Event:
        """Return the event as a reader will see it."""
        body = EVENTS.encode(event)
        stamped = EVENTS.decode(body, self.count, time)
        self._write(body, time)
        if self.count % _INDEX_EVERY == 0:
            self._index.append(self.end)
        return stamped

    def sync(self, end: Cursor | None = None) -> None:
        """`end` is how far to call durable afterwards: by default, all that was appended."""
        end = end or self.end
        self._change(lambda: self._open().sync())
        self.durable = max(self.durable, end)

    def seal(self, time: float) -> None:
        """Vouch for what is synced, so that damage to it is never taken for a torn tail."""
        if self._sealed < self.synced:
            self._sealed = self.synced
            self._write(b"", time)

    def reader(self, since: int) -> LogReader:
        """A reader that starts at event `since`, or a little before it."""
        nearest = bisect.bisect_right(self._index, since, key=lambda cursor: cursor.seq) - 1
        return LogReader(self._disk, self.path, self._index[max(nearest, 0)])

    def reopened(self) -> "LogWriter":
        """A second writer of the file as it is now, for when this one has stopped."""
        writer = LogWriter(self._disk, self.path, self._lock, lambda _: None)
        writer.recover()
        return writer

    def rest(self, *, keep_lock: bool) -> None:
        """Give back descriptors until the next write."""
        if self._file is not None:
            self._file.close()
            self._file = None
        if not keep_lock:
            self._lock.loosen()

    def close(self) -> None:
        self.rest(keep_lock=True)
        self._lock.release()

    def _cut_torn_tail(self) -> None:
        file = self._file = self._disk.open(self.path, write=True)
        end = self.end.offset
        if torn := file.read_at(end, file.size() - end):
            self._disk.write(self.path.with_name(f"{self.path.name}.torn-{end}"), torn)
            self._disk.sync_folder(self.path.parent)
            file.truncate(end)
        self._disk.sync_name(self.path)

    def _write(self, body: bytes, time: float) -> None:
        end = self.end
        frame = frames.frame(self._log_id, end, self.durable.offset, time, body)
        self._change(lambda: self._open().append(frame))
        self.end = Cursor(end.offset + len(frame), end.seq + bool(body))

    def _open(self) -> File:
        if self._file is None:
            self._lock.retake()
            file = self._disk.open(self.path, write=True)
            if file.size() != self.end.offset:
                file.close()
                raise TrialLocked(f"Another process changed {self.path}. Open it again.")
            self._file = file
        return self._file

    def _change(self, change: Callable[[], None]) -> None:
        if self.error is None:
            try:
                return change()
            except OSError as error:
                self.error = StorageError(storage_advice(self.path, error))
        raise copy.copy(self.error)
