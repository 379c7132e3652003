"""Makes SIGTERM end a command as Ctrl-C does, so that it removes its temporary folders first."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType

_GRACE_SECONDS = 10


@contextlib.contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """Turn a SIGTERM during the block into a `KeyboardInterrupt`.

    The process still dies of the signal: when the block has unwound, on a second SIGTERM, or after
    `_GRACE_SECONDS`. Outside the main thread this does nothing.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    deadline = threading.Timer(_GRACE_SECONDS, os.kill, (os.getpid(), signal.SIGTERM))

    def interrupt(_: int, frame: FrameType | None) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        deadline.start()
        on_ctrl_c = signal.getsignal(signal.SIGINT)  # trio's handler raises at a safe moment.
        (on_ctrl_c if callable(on_ctrl_c) else signal.default_int_handler)(signal.SIGINT, frame)

    before = signal.signal(signal.SIGTERM, interrupt)
    try:
        with _sigint_blocked_if_ignored():
            yield
    finally:
        if deadline.is_alive():
            signal.raise_signal(signal.SIGTERM)
        if signal.getsignal(signal.SIGTERM) is interrupt:
            signal.signal(signal.SIGTERM, before)


@contextlib.contextmanager
def _sigint_blocked_if_ignored() -> Iterator[None]:
    """Give an ignored SIGINT Python's handler, and block it so that it still has no effect.

    trio installs its own handler only in place of Python's. Without trio's, the interrupt is raised
    inside the event loop itself, which then abandons its tasks before they can clean up.
    """
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        yield
        return
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # This also discards one that is pending.
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
