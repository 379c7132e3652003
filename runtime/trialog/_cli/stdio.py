"""A stdout and a stderr whose writes never raise, so that every command reaches its own end."""

import contextlib
import errno
import io
import select
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from trialog._cli.text import say
from trialog._store.output import fill_closed_descriptors

_NO_READER = (errno.EPIPE, errno.ECONNRESET, errno.EBADF)


class _Descriptor(io.FileIO):
    """A standard stream's file, which drops what it cannot write and remembers why."""

    def __init__(self, number: int, is_closed: bool) -> None:
        super().__init__(number, "w", closefd=False)
        self.is_lost = is_closed
        self.error: OSError | None = None
        """Why a write failed, unless it was only that the reader had gone."""
        self._no_reader = (*_NO_READER, errno.EIO) if self.isatty() else _NO_READER

    def write(self, data: Any) -> int:
        try:
            # Another program on the same pipe or terminal may have made it non-blocking.
            while (written := super().write(data)) is None:
                select.select([], [self], [])
        except OSError as error:
            self.is_lost = True
            if error.errno not in self._no_reader:
                self.error = error
            return len(data)
        return written


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    """Replace stdout and stderr with streams that never raise, and run a command on them.

    A command that lost results to a write error does not exit with 0. The streams stay in place
    afterwards, since Python writes to them and flushes them as it exits.
    """
    fill_closed_descriptors()
    if sys.stdout is sys.__stdout__:
        sys.stdout = _reopen(1, sys.stdout)
    if sys.stderr is sys.__stderr__:
        sys.stderr = _reopen(2, sys.stderr)
    try:
        yield
    except SystemExit as ending:
        sys.stdout.flush()
        if (stdout := _stdout()) and stdout.error:
            cause = stdout.error.strerror
            say(f"Error: Cannot write to stdout: {cause}. Send the output elsewhere.", style="red")
            sys.exit(ending.code or 1)
        raise


def is_stdout_lost() -> bool:
    """Whether stdout was closed from the start, or a write to it has failed."""
    stdout = _stdout()
    return stdout is not None and stdout.is_lost


def _reopen(number: int, original: TextIO | None) -> TextIO:
    buffer = io.BufferedWriter(_Descriptor(number, is_closed=original is None))
    if not isinstance(original, io.TextIOWrapper):
        return io.TextIOWrapper(buffer, "utf-8", "backslashreplace")
    original.flush()
    by_line = original.line_buffering or original.write_through
    return io.TextIOWrapper(buffer, original.encoding, original.errors, line_buffering=by_line)


def _stdout() -> _Descriptor | None:
    """The file under stdout, or None if a host program has put its own stream in place."""
    raw = getattr(getattr(sys.stdout, "buffer", None), "raw", None)
    return raw if isinstance(raw, _Descriptor) else None
