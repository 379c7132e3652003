"""Sends and restores the files that workers write besides checkpoints, such as `output/`."""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from trialog._store.bucket import chunks
from trialog._store.bucket.index import FileIndex, chunks_of
from trialog._store.bucket.requests import Bucket
from trialog._store.disk import Disk, Stamp
from trialog._store.folder import USER_FOLDERS
from trialog_wire.segments import Changes, Entry

_REMOVAL_SECONDS = 30.0
"""A removal waits this long, since it may be the start of someone's deleting the whole cache."""
_FREE_BYTES, _BYTES_A_SECOND, _LEAST_COST = 4 << 20, 20 << 20, 32 << 10


def stamps(disk: Disk, folder: Path) -> dict[str, Stamp]:
    """The stamp of each path in a trial's folder that workers write."""
    return {
        f"{top}/{name}": it for top in USER_FOLDERS for name, it in disk.tree(folder / top).items()
    }


class UserFiles:
    """Finds what has changed in a trial's folder since the bucket last got it."""

    def __init__(
        self, disk: Disk, folder: Path, index: FileIndex, lost: Iterable[str] = ()
    ) -> None:
        """`lost` are the files that could not be fetched. The bucket keeps what it has of them."""
        self._disk, self._folder, self._index = disk, folder, index
        self._seen: dict[str, Stamp | None] = dict.fromkeys(entries(index).keys() - set(lost))
        self._gone_since: dict[str, float] = {}
        # A write through a memory map changes a file's stamp only the first time. So the files
        # that have changed since the opening are read again, as often as their size allows.
        self._as_opened = stamps(disk, folder)
        self._read_again_at = 0.0

    def send(self, bucket: Bucket, upload: str | None = None, *, is_last: bool = False) -> Changes:
        """Upload the chunks that are new, and return the changes for the index."""
        now, index, time = stamps(self._disk, self._folder), self._index, bucket.cloud.now()
        gone = dict.fromkeys(self._seen, time) | self._gone_since
        gone = {path: since for path, since in gone.items() if path not in now}
        # If a whole folder has gone, it is far more likely the cache that was cleaned.
        tops = {top for top in USER_FOLDERS if gone and self._disk.exists(self._folder / top)}
        due = [
            path
            for path, since in gone.items()
            if path.partition("/")[0] in tops and (is_last or time - since >= _REMOVAL_SECONDS)
        ]
        changes: Changes = dict.fromkeys(sorted(due))
        self._gone_since = {path: since for path, since in gone.items() if path not in changes}
        files, failed = {}, set[str]()
        doubtful = self._doubtful(now, time, is_last)
        for path, stamp in now.items():
            if stamp.is_recent or stamp != self._seen.get(path) or path in doubtful:
                if stamp.kind == "file":
                    files[path] = self._pieces(path, failed)
                else:
                    changes[path] = stamp.target if stamp.kind == "link" else {}
        if files:
            known = [chunk for path in files for chunk in chunks_of(index.get(path))]
            sent = chunks.send(bucket, upload or index.new_upload("files"), files, known)
            changes |= {path: each for path, each in sent.items() if path not in failed}
        self._seen = {path: None if path in failed else stamp for path, stamp in now.items()}
        return {path: entry for path, entry in changes.items() if entry != index.get(path)}

    def _doubtful(self, now: Mapping[str, Stamp], time: float, is_last: bool) -> set[str]:
        if time < self._read_again_at and not is_last:
            return set()
        before = {path: stamp.version for path, stamp in self._as_opened.items()}
        changed = {path for path, stamp in now.items() if stamp.version != before.get(path)}
        size = sum(max(now[path].size, _LEAST_COST) for path in changed)
        self._read_again_at = time + (size - _FREE_BYTES) / _BYTES_A_SECOND
        return changed

    def _pieces(self, path: str, failed: set[str]) -> Iterator[bytes]:
        try:
            yield from chunks.pieces(self._disk, self._folder / path, may_grow=True)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            failed.add(path)  # The trial has just removed it, which the next look will show.


def entries(index: FileIndex, tops: Iterable[str] = USER_FOLDERS) -> dict[str, Entry]:
    return {path: entry for top in tops for path, entry in index.under(top).items()}


def restore(
    bucket: Bucket, disk: Disk, folder: Path, wanted: Mapping[str, Entry]
) -> dict[str, str]:
    """Make the files in `folder` those of the bucket, and return what is wrong with any."""
    # A path that passes through a link or a `..` could lead out of the folder.
    wanted = {
        path: entry
        for path, entry in sorted(wanted.items())
        if ".." not in path.split("/")
        and ((parent := path.rpartition("/")[0]) in USER_FOLDERS or wanted.get(parent) == {})
    }
    for path, stamp in stamps(disk, folder).items():
        kept_as = list if stamp.kind == "file" else dict
        if stamp.kind == "link" or not isinstance(wanted.get(path), kept_as):
            with contextlib.suppress(NotADirectoryError):
                disk.remove(folder / path)
    for path, entry in wanted.items():
        disk.ensure_folder(folder / path if entry == {} else (folder / path).parent)
    files = {path: entry for path, entry in wanted.items() if isinstance(entry, list)}
    lost = chunks.fetch(bucket, disk, folder, files, folder / "fetched")
    for path, entry in wanted.items():
        if isinstance(entry, str):
            disk.symlink(Path(entry), folder / path)
    return lost


def warn_of_loss(bucket: Bucket, lost: Mapping[str, str]) -> None:
    for problem in lost.values():
        logging.getLogger("trialog").warning("In %s, %s, so it is left out.", bucket.url, problem)
