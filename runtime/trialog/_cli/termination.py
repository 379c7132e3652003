"""SIGTERM ends a command as Ctrl-C does, so that it removes its temporary folders first."""

import contextlib
import signal
from collections.abc import Iterator
from types import FrameType


@contextlib.contextmanager
def in_good_order() -> Iterator[None]:
    """The process still dies of the signal, and of a second one at once."""
    received = False

    def interrupt(_: int, frame: FrameType | None) -> None:
        nonlocal received
        received = True
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        on_ctrl_c = signal.getsignal(signal.SIGINT)  # trio's picks a safe moment.
        (on_ctrl_c if callable(on_ctrl_c) else signal.default_int_handler)(signal.SIGINT, frame)

    before = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        if received:
            signal.raise_signal(signal.SIGTERM)
        if signal.getsignal(signal.SIGTERM) is interrupt:
            signal.signal(signal.SIGTERM, before)
