"""A worker's part: it uploads its checkpoints, and fetches the one that it restores."""

import contextlib
import errno
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from trialog._errors import StorageError, TrialogError
from trialog._failures import DescribedError
from trialog._store import checkpoints
from trialog._store.bucket import chunks
from trialog._store.bucket.chunks import Chunks
from trialog._store.bucket.requests import Bucket, Outage
from trialog._store.disk import Disk, storage_advice
from trialog_wire import messages
from trialog_wire.events import TENSORS
from trialog_wire.workloads import Failure

_PATIENCE = 5.0
"""The coordinator has a failed upload tried again later, and training goes on meanwhile."""


class Transfer:
    """Moves one worker's checkpoints between the bucket and `checkpoints/` in its cache."""

    def __init__(self, disk: Disk, bucket: Bucket) -> None:
        self._disk, self._bucket = disk, bucket
        bucket.is_known = True  # The coordinator has reached it.
        self._sent: tuple[str, set[str]] = "", set()
        """The latest upload and its chunks so far, which another try need not send."""

    def upload(
        self, save: messages.Save, names: Sequence[str], is_given_up: Callable[[], bool]
    ) -> dict[str, Chunks]:
        """Upload the files of `save` and move them into the cache. Raises `StorageError`.

        The cache keeps only this checkpoint and the previous one.
        """
        assert save.upload, "only a trial in a bucket has a transfer"
        upload, earlier = save.upload.name, save.upload.previous
        if self._sent[0] != upload:
            self._sent = upload, set()
        sent = self._sent[1]
        reused = {it: earlier[it] for it in names if it.startswith(TENSORS) and it in earlier}
        files = {
            name: chunks.pieces(self._disk, Path(save.path, name))
            for name in names
            if name not in reused
        }
        known = [*sent, *(chunk for each in earlier.values() for chunk in each)]

        def arrived(chunk: str) -> None:
            sent.add(chunk)
            if is_given_up():
                raise OSError(errno.ECANCELED, "A later write took its place")

        try:
            new = chunks.send(self._bucket.hurried(_PATIENCE), upload, files, known, arrived)
        except Outage as outage:
            raise StorageError(f"Cannot upload to {self._bucket.url}: {outage.cause}.") from None
        kept = Path(save.upload.cached)
        with contextlib.suppress(OSError):
            if not is_given_up():
                self._disk.ensure_folder(kept)
                for name in names:
                    self._disk.rename(Path(save.path, name), kept / name)
                self._remove_all_but(kept, Path(save.previous or kept))
        return reused | new

    def fetch(self, stored: messages.StoredCheckpoint, names: Iterable[str]) -> str | None:
        """Get the files that the cache lacks, and return what is wrong with them, if anything."""
        folder = Path(stored.path)
        self._disk.ensure_folder(folder)
        problem = fetch(self._bucket, self._disk, folder, stored.chunks, names)
        self._remove_all_but(folder)
        return problem

    def _remove_all_but(self, *kept: Path) -> None:
        for name in self._disk.names(kept[0].parent):
            if (path := kept[0].parent / name) not in kept:
                self._disk.remove(path)


def damage(
    disk: Disk,
    stored: messages.StoredCheckpoint,
    files: Mapping[str, str],
    transfer: Transfer | None,
) -> str | None:
    """Check the files that a worker is to restore, after fetching them if there is a bucket."""
    folder = Path(stored.path)
    try:
        problem = transfer.fetch(stored, files) if transfer else None
        return problem or checkpoints.damage(disk, folder, files)
    except OSError as error:
        advice = storage_advice(error.filename or folder, error, "use" if transfer else "read")
    except TrialogError as error:
        advice = str(error)
    raise DescribedError(Failure("transient", checkpoints.DISK_ERROR, advice))


def fetch(
    bucket: Bucket, disk: Disk, folder: Path, stored: Mapping[str, Chunks], names: Iterable[str]
) -> str | None:
    """Fetch a checkpoint's files, but link the tensors that a checkpoint beside it has already."""
    files = {}
    for name in names:
        if name not in stored or "/" in name:
            return f"{name} is missing"
        files[name] = stored[name]
    wanted = {name for name in files if name.startswith(TENSORS)}.difference(disk.names(folder))
    for other in (folder.with_name(each) for each in disk.names(folder.parent)):
        for name in sorted(wanted.intersection(disk.names(other))):
            disk.link(other / name, folder / name)
            wanted.remove(name)
    lost = chunks.fetch(bucket, disk, folder, files, folder / "fetched")
    return next(iter(lost.values()), None)
