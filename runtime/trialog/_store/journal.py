"""Opens a runtime's journal: a log of the same kind as a trial's, in a file or in a bucket."""

import contextlib
import itertools
from collections.abc import Callable
from pathlib import Path

from trialog._store.bucket.folder import JOURNAL, BucketFolder
from trialog._store.bucket.requests import Cloud
from trialog._store.disk import Disk, writing
from trialog._store.log import LogReader, LogWriter, create_log
from trialog._store.urls import Url
from trialog_wire.events import Event


def lock_file(journal: Path) -> Path:
    return journal.with_name(f"{journal.name}.lock")


def open_journal(
    disk: Disk, cloud: Cloud, path: Path, new_id: Callable[[], str], seen: Callable[[Event], None]
) -> LogWriter:
    """Create the journal if there is none, call `seen` with each event, and return its writer."""
    with contextlib.ExitStack() as on_error:
        if isinstance(path, Url):
            folder = BucketFolder(disk, cloud, path, JOURNAL)
            if is_new := not folder.holds_trial():
                folder.require_vacant()
            on_error.callback((lock := folder.lock()).release)
            if is_new:
                folder.create_log(bytes.fromhex(new_id()), [])
            writer = folder.writer(lock, seen)
        else:
            if disk.exists(path):  # Refuse a foreign file before leaving a lock file beside it.
                with contextlib.closing(LogReader(disk, path).read()) as events:
                    for event in itertools.islice(events, 1):
                        seen(event)
            with writing(path):
                disk.ensure_folder(path.parent)
                lock = disk.lock(lock_file(path), f"The journal {path}")
            on_error.callback(lock.release)
            if not disk.exists(path):
                create_log(disk, path, bytes.fromhex(new_id()), [])
            writer = LogWriter(disk, path, lock, seen)
        on_error.callback(writer.close)
        writer.recover()
        on_error.pop_all()
    return writer
