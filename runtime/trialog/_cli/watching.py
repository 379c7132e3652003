"""What the commands that go on until Ctrl-C share."""

import contextlib
import select
import shutil
import sys
from collections.abc import Callable, Iterator
from typing import NoReturn

from trialog._cli.text import say, show

_TO_TOP_AND_CLEAR = "\x1b[H\x1b[J"


def keep_showing(look: Callable[[], tuple[list[str], list[str]]], seconds: float) -> NoReturn:
    """Print the lines and errors whenever they change. On a terminal, they replace the last."""
    shown = None
    with quiet_on_ctrl_c():
        while True:
            if (seen := look()) != shown:
                lines, errors = shown = seen
                if sys.stdout.isatty():
                    sys.stdout.write(_TO_TOP_AND_CLEAR)
                    if len(lines) >= (height := shutil.get_terminal_size().lines) > 2:
                        lines = [*lines[: height - 2], f"and {len(lines) - height + 2} more"]
                for line in lines:
                    show(line)
                sys.stdout.flush()
                for error in errors:
                    say(error, style="red")
            wait(seconds)


def wait(seconds: float) -> None:
    """Sleep, but exit with 0 if stdout's reader goes away in the meantime."""
    watcher = select.poll()
    with contextlib.suppress(OSError):  # A replaced stdout may have no file descriptor.
        watcher.register(sys.stdout.fileno(), 0)
    ready = watcher.poll(seconds * 1000)
    if any(flags & (select.POLLERR | select.POLLHUP) for _, flags in ready):
        sys.exit(0)


@contextlib.contextmanager
def quiet_on_ctrl_c() -> Iterator[None]:
    """Exit with 130 on Ctrl-C, with no message."""
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(130)
