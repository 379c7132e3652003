"""Has torch imported on another core while a training command loads the rest of trialog."""

import contextlib
import signal
from collections.abc import Iterator

from trialog._coordinator.launch.server_process import ForkServerProcess
from trialog._core.signals import PREEMPTION_SIGNALS

_NO_TRAINING = {"-h", "--help", "--test"}
_ELSEWHERE = {"ray", "--launcher=ray"}
_waiting: list[ForkServerProcess] = []


@contextlib.contextmanager
def given(arguments: list[str]) -> Iterator[None]:
    """A wrong guess costs only time: the launcher starts a server when it has none."""
    if arguments[:1] not in (["run"], ["resume"]) or not _NO_TRAINING.isdisjoint(arguments):
        yield
        return
    # They wait for `Preemption`, so that a job which is signalled as it starts is requeued too.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, PREEMPTION_SIGNALS)
    try:
        if _ELSEWHERE.isdisjoint(arguments):
            _waiting.append(ForkServerProcess())
        yield
    finally:
        while _waiting:
            _waiting.pop().end()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def take() -> ForkServerProcess | None:
    return _waiting.pop() if _waiting else None
