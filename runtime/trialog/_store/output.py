"""The files of what workers print, and their relay to the host's stderr, which may be closed."""

import codecs
import contextlib
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

LONGEST_LINE = 1 << 20
"""The most characters of an unfinished line that are held back to wait for its end."""
RECORDS = "output.jsonl"
"""Lies beside the workers' log, and has the same text with its time, rank and stream."""


def start_record(rank: int, log_size: int) -> bytes:
    # It begins a new line, in case a kill has cut the last record short.
    return b"\n" + _record(rank=rank, started_at=log_size)


def text_record(rank: int, stream: str, text: str, repeated: bool) -> bytes:
    return _record(rank=rank, stream=stream, repeated=repeated, text=text)


def _record(**fields: object) -> bytes:
    return json.dumps({"time": round(time.time(), 6), **fields}).encode() + b"\n"


class OutputTail:
    """Follows the workers' log file from where it ends now."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        with contextlib.suppress(OSError):
            self._offset = path.stat().st_size
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished = ""

    def new_lines(self, *, last: bool = False) -> Iterator[str]:
        """Yield the new output in blocks of whole lines, and hold back an unfinished line.

        Of a line that is redrawn with carriage returns, only the latest version is held. The held
        line is ended if it outgrows `LONGEST_LINE`, or if `last` is set.
        """
        # The file keeps all the output, so a failure to show it must not end the trial.
        with contextlib.suppress(OSError), self._path.open("rb") as file:
            file.seek(self._offset)
            while data := file.read(LONGEST_LINE):
                self._offset += len(data)
                lines, end, rest = (self._unfinished + self._decoder.decode(data)).rpartition("\n")
                self._unfinished = rest[rest.rfind("\r", 0, -1) + 1 :]
                if end:
                    yield lines + end
                if len(self._unfinished) > LONGEST_LINE:
                    yield self._end_line()
        if last and self._unfinished:
            yield self._end_line()

    def relay(self, *, last: bool = False) -> None:
        """Write the new lines to the host's stderr, or drop them if it cannot be written."""
        for lines in self.new_lines(last=last):
            _write_to_stderr(lines)

    def _end_line(self) -> str:
        line, self._unfinished = self._unfinished, ""
        return f"{line}\n"


def fill_closed_descriptors() -> None:
    """Put the null device on each of the descriptors 0, 1 and 2 that is closed.

    A log or a socket would otherwise get that number, here or in a worker, and be printed to.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


@contextlib.contextmanager
def tolerating_closed_stderr() -> Iterator[None]:
    """Keep a closed stderr from failing the block, or from changing the host's exit code."""
    fill_closed_descriptors()
    # `logging` passes over a stderr that is None, but raises an error on one that is closed.
    is_closed = getattr(sys.stderr, "closed", False)
    with contextlib.redirect_stderr(None) if is_closed else contextlib.nullcontext():
        try:
            yield
        finally:
            _write_to_stderr("")  # A warning that could not be written is still in the buffer.


def _write_to_stderr(text: str) -> None:
    if (stream := sys.stderr) is None:
        return
    with contextlib.suppress(OSError, ValueError):
        try:
            stream.write(text)
            stream.flush()
        except ConnectionError:
            # Python flushes stderr again at exit, and exits with 120 if that fails too.
            with Path(os.devnull).open("wb") as null:
                os.dup2(null.fileno(), stream.fileno())
