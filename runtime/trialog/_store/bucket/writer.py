"""The writer of a log in a bucket."""

import contextlib
import logging
import threading
from collections.abc import Callable
from pathlib import Path

from trialog._errors import StorageError, TrialLocked, TrialogError
from trialog._store.bucket import user_files
from trialog._store.bucket.chunks import DATA
from trialog._store.bucket.objects import ObjectLog, TrialDeleted
from trialog._store.bucket.requests import Bucket
from trialog._store.disk import Disk, Lock, writing
from trialog._store.log import LogWriter
from trialog_wire.events import Event
from trialog_wire.frames import Cursor

HEARTBEATS = "heartbeats"
LAG = 1.0

_BEAT_SECONDS = 5.0
SILENT_SECONDS = 15.0
_SWEEP_AFTER = 100
"""How many files may be replaced before their old chunks are deleted."""
_PATIENCE_TO_TIDY = 1.0

_log = logging.getLogger("trialog")


class BucketLogWriter(LogWriter):
    """Appends to the cached copy of a log. A sync sends what is new as the next object."""

    lag = LAG

    def __init__(
        self,
        disk: Disk,
        copy: Path,
        lock: Lock,
        seen: Callable[[Event], None],
        bucket: Bucket,
        objects: ObjectLog,
    ) -> None:
        objects.pull()
        super().__init__(disk, copy, lock, seen)
        self._bucket, self._objects = bucket, objects
        self._user_files: user_files.UserFiles | None = None
        self._sending = threading.Lock()
        self._beat_at = 0.0
        self._has_garbage = True

    def recover(self) -> None:
        """Take over from any other writer, read what it has added, and fetch the trial's files."""
        objects, folder = self._objects, self.path.parent
        with writing(folder):
            objects.take_over()
            self._read_on()
            lost = user_files.restore(
                self._bucket, self._disk, folder, user_files.entries(objects.files)
            )
        if lost:
            objects.confirm(self._bucket)  # A later writer may have replaced them.
            user_files.warn_of_loss(self._bucket, lost)
        self._user_files = user_files.UserFiles(self._disk, folder, objects.files, lost)
        self.durable = self.end

    def sync(self, end: Cursor | None = None) -> None:
        end = end or self.end
        with self._sending:
            self._change(lambda: self._send(end))

    def confirm(self) -> None:
        self.check()
        self._change(lambda: self._objects.confirm(self._bucket))

    def tidy(self) -> None:
        """Send a heartbeat, pack objects and delete chunks, as far as each is due."""
        bucket = self._bucket.hurried(_PATIENCE_TO_TIDY)
        for chore in (self._beat, self._objects.pack, self._sweep):
            try:
                chore(bucket)
            except (TrialDeleted, TrialLocked) as error:
                self.error = self.error or error
                raise
            except (StorageError, OSError):
                continue  # It is due again the next time.

    def finish(self) -> None:
        """Delete what nobody needs. After an outage, it is not known what the bucket accepted."""
        if self.error is None:
            try:
                with self._sending:
                    self._change(lambda: self._send(self.durable, is_last=True))
            except TrialogError as error:
                _log.warning("The last changes to output/ were not sent. %s", error)
        if self.error is None or isinstance(self.error, TrialLocked):
            self._objects.files.abandon()
            self._has_garbage, bucket = True, self._bucket.hurried(_BEAT_SECONDS)
            with contextlib.suppress(StorageError, OSError):
                self._sweep(bucket, must_work=True)
                self._objects.pack(bucket)
                beats = filter(str.isdecimal, bucket.names(HEARTBEATS))
                old = [each for each in beats if int(each) <= self._objects.files.writer]
                bucket.delete([f"{HEARTBEATS}/{each}" for each in old])

    def lose_unsynced(self) -> LogWriter:
        with self._sending, writing(self.path):
            self._disk.truncate(self.path, self._objects.size)
            self._objects.files.abandon()
            survivor = BucketLogWriter(
                self._disk, self.path, self._lock, lambda _: None, self._bucket, self._objects
            )
            survivor.recover()
            return survivor

    def restore_if_deleted(self) -> None:
        """Do nothing, since the bucket has the log."""

    def _send(self, end: Cursor, *, is_last: bool = False) -> None:
        objects = self._objects
        assert self._user_files, "recover comes first"
        # The files are read after `end` was taken, so they hold all that its batches wrote.
        files = self._user_files.send(self._beating(), is_last=is_last)
        self._require_own(file := self._open())  # An emptied cache must not empty the bucket.
        if files:
            objects.files.change(files)
        changes, forget = objects.files.due(end.offset)
        if end.seq > self.durable.seq or changes:
            data = file.read_at(objects.size, max(end.offset - objects.size, 0))
            objects.push(data, changes)
            forget()
            self._has_garbage |= any(path.startswith("checkpoints/") for path in changes)
            self.durable = max(self.durable, end)

    def _beating(self) -> Bucket:
        """The bucket, for an upload that may last longer than a writer may be silent."""
        bucket = self._bucket.hurried(self._bucket.patience)
        began, quick = bucket.cloud.now(), self._bucket.hurried(0)

        def beat() -> None:
            if bucket.cloud.now() - began >= _BEAT_SECONDS:
                with contextlib.suppress(StorageError):
                    self._beat(quick)

        bucket.before_try = beat
        return bucket

    def _beat(self, bucket: Bucket) -> None:
        now = bucket.cloud.now()
        if now - max(self._beat_at, self._objects.written_at) >= _BEAT_SECONDS:
            self._beat_at = now
            self._objects.confirm(bucket)
            bucket.put(f"{HEARTBEATS}/{self._objects.files.writer}", str(now).encode())

    def _sweep(self, bucket: Bucket, *, must_work: bool = False) -> None:
        files = self._objects.files
        if not self._has_garbage and files.freed < _SWEEP_AFTER:
            return
        self._has_garbage, is_garbage = False, files.garbage()
        try:
            if garbage := [f"{DATA}/{each}" for each in bucket.names(DATA) if is_garbage(each)]:
                self._objects.require_claim(bucket)  # Or they may be those of a new trial.
                bucket.delete(garbage)
        except TrialogError as error:
            self._has_garbage = True
            if must_work and not isinstance(error, TrialDeleted):
                text = "Files that are no longer needed stay in the bucket for now. %s"
                _log.warning(text, error)
            raise


def is_alive(bucket: Bucket, objects: ObjectLog) -> bool:
    """Whether the latest writer has given a sign of life lately. Nothing depends on being right."""

    def is_recent(time: float) -> bool:
        return bucket.cloud.now() - time < SILENT_SECONDS

    if not is_recent(objects.written_at):
        objects.pull()
    if is_recent(objects.written_at):
        return True
    with contextlib.suppress(ValueError):
        return is_recent(float(bucket.get(f"{HEARTBEATS}/{objects.latest_writer}") or 0))
    return False
