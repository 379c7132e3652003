"""Starts the fork server early, so that it imports torch while the command imports trialog."""

import contextlib
import signal
from collections.abc import Iterator

from trialog._coordinator.launch.server_process import ForkServerProcess
from trialog._core.signals import PREEMPTION_SIGNALS

_NO_TRAINING = {"-h", "--help", "--test"}
_ON_RAY = {"ray", "--launcher=ray"}
_waiting: list[ForkServerProcess] = []


@contextlib.contextmanager
def start_if_training(arguments: list[str]) -> Iterator[None]:
    """If the arguments look like training, block the preemption signals and start a fork server.

    The arguments are not parsed yet. A wrong guess costs only time, since the launcher starts a
    server if it has none, and a server that nobody takes is ended with the block.
    """
    arguments = arguments[: arguments.index("--")] if "--" in arguments else arguments
    if arguments[:1] not in (["run"], ["resume"]) or not _NO_TRAINING.isdisjoint(arguments):
        yield
        return
    # The signals stay pending until `Preemption` handles them, so that a job that is signalled
    # during start-up also exits as preempted, and is requeued.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, PREEMPTION_SIGNALS)
    try:
        if _ON_RAY.isdisjoint(arguments):
            _waiting.append(ForkServerProcess())
        yield
    finally:
        while _waiting:
            _waiting.pop().end()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def take() -> ForkServerProcess | None:
    """Hand over the server that was started early, if there is one. The caller must end it."""
    return _waiting.pop() if _waiting else None
