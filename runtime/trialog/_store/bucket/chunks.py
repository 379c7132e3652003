"""Sends and fetches files in chunks, each an object that is named by its upload and its hash."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import xxhash

from trialog._store.bucket.requests import Bucket
from trialog._store.disk import Disk, File

DATA = "data"
LARGEST = 8 << 20
_STEPS = (1 << 19, 1 << 15, 1)

Chunks = list[str]
"""A file, as the names of its chunks under `DATA`. Each is `UPLOAD/HASH-SIZE`."""


class ChunkLost(Exception):
    """A chunk is not as it was sent. The message completes a sentence about its file."""


def size_of(chunk: str) -> int:
    return int(chunk.rpartition("-")[2])


def upload_of(chunk: str) -> str:
    return chunk.partition("/")[0]


def pieces(disk: Disk, path: Path, *, may_grow: bool = False) -> Iterator[bytes]:
    """Read a file in the pieces that become its chunks.

    One that `may_grow` ends in ever smaller pieces, so that an append changes few bytes of them.
    """
    with contextlib.closing(disk.open(path)) as file:
        offset, size = 0, file.size()
        while left := size - offset:
            step = next(each for each in _STEPS if each <= left) if may_grow else 1
            length = min(left - left % step, LARGEST)
            if data := file.read_at(offset, length):
                yield data
            offset += length


def send(
    bucket: Bucket,
    upload: str,
    files: Mapping[str, Iterable[bytes]],
    known: Iterable[str] = (),
    arrived: Callable[[str], None] = lambda _: None,
) -> dict[str, Chunks]:
    """Upload each file's pieces, but for those that the bucket has among the chunks `known`."""
    present = {chunk.partition("/")[2]: chunk for chunk in known}
    sent: dict[str, Chunks] = {name: [] for name in files}

    def new_chunks() -> Iterator[tuple[str, bytes]]:
        for name, content in files.items():
            for data in content:
                if (label := _label(data)) not in present:
                    present[label] = f"{upload}/{label}"
                    yield present[label], data
                sent[name].append(present[label])

    def put(new: tuple[str, bytes]) -> str:
        bucket.put(f"{DATA}/{new[0]}", new[1])
        return new[0]

    for chunk in bucket.each(put, new_chunks()):
        arrived(chunk)
    return sent


def split(data: bytes) -> list[bytes]:
    return [data[at : at + LARGEST] for at in range(0, len(data), LARGEST)]


def read(bucket: Bucket, chunks: Chunks) -> Iterator[bytes]:
    """Yield a file's content. Raises `ChunkLost`."""
    for data in bucket.each(lambda chunk: _fetch(bucket, chunk), chunks):
        if isinstance(data, ChunkLost):
            raise data
        yield data


def fetch(
    bucket: Bucket, disk: Disk, folder: Path, files: Mapping[str, Chunks], draft: Path
) -> dict[str, str]:
    """Make each file under `folder` as the bucket has it, and return why any could not be.

    A file that is right already is left alone. Any other is written at `draft` and then renamed.
    """
    wanted = {name: each for name, each in files.items() if not _holds(disk, folder / name, each)}
    fetched = bucket.each(lambda chunk: _fetch(bucket, chunk), itertools.chain(*wanted.values()))
    lost = {}
    for name, chunks in wanted.items():
        disk.remove(draft)
        with contextlib.closing(disk.open(draft, write=True)) as file:
            for data in itertools.islice(fetched, len(chunks)):
                if isinstance(data, ChunkLost):
                    lost[name] = f"{name} {data}"
                else:
                    file.append(data)
            file.sync()
        if name not in lost:
            disk.rename(draft, folder / name)
    disk.remove(draft)
    return lost


def _label(data: bytes) -> str:
    return f"{xxhash.xxh3_128_hexdigest(data)}-{len(data)}"


def _fetch(bucket: Bucket, chunk: str) -> bytes | ChunkLost:
    if (data := bucket.get(f"{DATA}/{chunk}")) is None:
        return ChunkLost("is missing")
    return data if chunk.endswith(_label(data)) else ChunkLost("does not match its hash")


def _holds(disk: Disk, path: Path, chunks: Chunks) -> bool:
    with contextlib.suppress(FileNotFoundError), contextlib.closing(disk.open(path)) as file:
        return file.size() == sum(map(size_of, chunks)) and _matches(file, chunks)
    return False


def _matches(file: File, chunks: Chunks) -> bool:
    starts = itertools.accumulate(map(size_of, chunks), initial=0)
    return all(
        chunk.endswith(_label(file.read_at(start, size_of(chunk))))
        for start, chunk in zip(starts, chunks, strict=False)
    )
