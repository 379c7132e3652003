"""Which chunks make up each file of a trial, and so which chunks may be deleted."""

import re
import threading
from collections.abc import Callable, Iterator

from trialog._store.bucket.chunks import upload_of
from trialog_wire.segments import Changes, Entry

_CHUNK = re.compile(r"(\d+)-(\d+)/[0-9a-f]{32}-\d+")


class FileIndex:
    """The files that the log's objects list, and the changes that wait for the next object.

    An **upload** is named `WRITER-NUMBER`, and no name is given out twice. So a deletion that
    arrives late can never hit a chunk that is in use.
    """

    def __init__(self) -> None:
        self.accepted: dict[str, Entry] = {}
        self.writer = 0
        self.freed = 0
        """How many entries were replaced or removed since the last `garbage`."""
        self._guard = threading.Lock()
        self._waiting: list[tuple[int, Changes]] = []
        self._uploads = 0
        self._under_way: dict[str, str] = {}

    def get(self, path: str) -> Entry | None:
        """A path's entry, once the waiting changes are accepted."""
        with self._guard:
            later = (changes for _, changes in reversed(self._waiting) if path in changes)
            return next(later, self.accepted).get(path)

    def under(self, top: str) -> dict[str, Entry]:
        """The accepted entries of a folder and of all that lies in it."""
        with self._guard:
            return {k: v for k, v in self.accepted.items() if k.partition("/")[0] == top}

    def new_upload(self, purpose: str) -> str:
        """Name an upload. Its chunks are safe until the next one for the same purpose begins."""
        with self._guard:
            self._uploads += 1
            name = self._under_way[purpose] = f"{self.writer}-{self._uploads}"
            return name

    def change(self, changes: Changes, at: int = 0) -> None:
        """Have changes go with the first object that holds the log up to the offset `at`."""
        with self._guard:
            self._waiting.append((at, changes))

    def due(self, size: int) -> tuple[Changes, Callable[[], None]]:
        """The changes for an object that ends at `size`, and what to call once it is accepted."""
        with self._guard:
            taken = [each for each in self._waiting if each[0] <= size]

        def forget() -> None:
            with self._guard:
                self._waiting = [it for it in self._waiting if not any(it is t for t in taken)]

        return {path: entry for _, each in taken for path, entry in each.items()}, forget

    def accept(self, changes: Changes) -> None:
        with self._guard:
            for path, entry in changes.items():
                old = self.accepted.pop(path, None)
                self.freed += bool(old)
                if entry is not None:
                    self.accepted[path] = entry

    def abandon(self) -> None:
        """Give up all that is not accepted, since this writer will add no more objects."""
        with self._guard:
            self._waiting, self._under_way = [], {}

    def garbage(self) -> Callable[[str], bool]:
        """A test of whether no writer can ever need a chunk. It stays true as the trial goes on.

        Later objects refer only to chunks that are in use now, or that belong to later uploads.
        """
        with self._guard:
            entries: list[Entry | None] = [*self.accepted.values()]
            entries += [entry for _, changes in self._waiting for entry in changes.values()]
            latest, under_way = (self.writer, self._uploads), {*self._under_way.values()}
            self.freed = 0
        used = {chunk for entry in entries for chunk in chunks_of(entry)}

        def is_garbage(chunk: str) -> bool:
            ours = _CHUNK.fullmatch(chunk)
            if ours is None or chunk in used or upload_of(chunk) in under_way:
                return False
            return (int(ours[1]), int(ours[2])) <= latest

        return is_garbage


def chunks_of(entry: Entry | None) -> Iterator[str]:
    if isinstance(entry, list):
        yield from entry
    elif isinstance(entry, dict):
        for chunks in entry.values():
            yield from chunks
