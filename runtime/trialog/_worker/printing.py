"""Carries what a worker prints to the trial's folder, through two pipes that its fork server reads.

The server outlives the worker, so it also gets the last words of one that has crashed.
"""

import codecs
import contextlib
import fcntl
import functools
import io
import mmap
import os
import sys
import termios
import time
from pathlib import Path
from typing import Any

from trialog._store import output

_STREAMS = {1: "stdout", 2: "stderr"}
_IS_REPEATING, _IS_WRITING = range(2)
_CHUNK = 1 << 16
"""As much as a pipe holds."""
_LONGEST_WAIT = 1.0


class Pipes:
    """One worker's stdout and stderr. Create this before the fork."""

    def __init__(self) -> None:
        self._ends = {number: os.pipe() for number in _STREAMS}
        self._flags = mmap.mmap(-1, 2)
        self._decoders = {n: codecs.getincrementaldecoder("utf-8")("replace") for n in _STREAMS}
        self._files: list[int] = []
        self._rank = 0
        self._latest = 1

    # These methods are the server's.

    def after_fork(self) -> None:
        for reading, writing in self._ends.values():
            os.close(writing)
            os.set_blocking(reading, False)

    def open(self, log: Path, rank: int) -> dict[int, int]:
        """Begin to relay to `log`, and return the stream's number for each descriptor to watch."""
        self._rank, flags = rank, os.O_WRONLY | os.O_APPEND | os.O_CREAT
        with contextlib.suppress(OSError):  # The coordinator has checked that they can be written.
            for path in (log, log.with_name(output.RECORDS)):
                self._files.append(os.open(path, flags, 0o666))
            os.write(self._files[1], output.start_record(rank, os.fstat(self._files[0]).st_size))
        return {reading: number for number, (reading, _) in self._ends.items()}

    def relay(self, number: int) -> bytes | None:
        """Move what a pipe holds. Return that, which is empty at its end, or None for nothing."""
        self._flags[_IS_WRITING] = True
        try:
            data = os.read(self._ends[number][0], _CHUNK)
            text = self._decoders[number].decode(data, not data)
            is_repeated = bool(self._flags[_IS_REPEATING])
            record = output.text_record(self._rank, _STREAMS[number], text, is_repeated)
            for file, content in zip(self._files, (data, record if text else b""), strict=False):
                with contextlib.suppress(OSError):  # A full disk is for the log to report.
                    os.write(file, content)
        except BlockingIOError:
            return None
        finally:
            self._flags[_IS_WRITING] = False
        return data

    def relay_rest(self) -> None:
        """Move what a worker has left in the pipes, before its exit is reported."""
        for number in self._ends:
            self.relay(number)

    def close(self) -> None:
        for descriptor in (*self._files, *(reading for reading, _ in self._ends.values())):
            os.close(descriptor)
        self._files, self._ends = [], {}

    # These are the worker's.

    def attach(self) -> None:
        for number, (reading, writing) in self._ends.items():
            os.dup2(writing, number)
            os.close(reading)
        sys.stdout, sys.stderr = (
            io.TextIOWrapper(
                io.BufferedWriter(_Stream(number, self)), "utf-8", "backslashreplace", None, True
            )
            for number in _STREAMS
        )
        for stream in (sys.stdout, sys.stderr):
            vars(stream)["mode"] = "w"  # `open` adds this, and some libraries look for it.

    def before_write(self, number: int) -> None:
        """Keep the order of what goes to the two streams."""
        if number != self._latest:
            self._latest = number
            self.drain()

    def drain(self) -> None:
        """Wait until the server has written all that was printed so far."""
        give_up_at = time.monotonic() + _LONGEST_WAIT
        with contextlib.suppress(OSError):  # The trial may have closed the descriptors.
            while self._is_waiting() and time.monotonic() < give_up_at:
                time.sleep(0.00005)

    def set_repeating(self, is_repeating: bool) -> None:
        if is_repeating != self._flags[_IS_REPEATING]:
            self.drain()
            self._flags[_IS_REPEATING] = is_repeating

    def _is_waiting(self) -> bool:
        counts = (fcntl.ioctl(end, termios.FIONREAD, bytes(4)) for _, end in self._ends.values())
        return any(map(any, counts)) or bool(self._flags[_IS_WRITING])


class _Stream(io.FileIO):
    def __init__(self, number: int, pipes: Pipes) -> None:
        super().__init__(number, "w", closefd=False)
        self._before_write = functools.partial(pipes.before_write, number)

    def write(self, data: Any, /) -> int:
        self._before_write()
        return super().write(data)
