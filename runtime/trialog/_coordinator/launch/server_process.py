"""Starts a fork server. This module imports little, so that a command can use it first of all."""

import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence

from trialog._core.signals import PREEMPTION_SIGNALS

_BOOT = """
import gc, json, sys
gc.disable()
path, *arguments = json.loads(sys.argv.pop())
sys.path[:] = path
from trialog._worker import variables_read
variables_read.begin()
from trialog._worker.server import main
main(*arguments)
"""
KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}
"""Stops glibc from returning each batch's memory to the kernel, only to page it in for the next."""
_DEFAULTS = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", **KEEP_FREED_MEMORY}


class ForkServerProcess:
    """A running fork server, which may still be importing torch. Closing `control` ends it."""

    def __init__(
        self, inherited: Sequence[int] = (), environment: Mapping[str, str] = os.environ
    ) -> None:
        """`inherited` are descriptors that every worker gets."""
        self.control, theirs = socket.socketpair()
        # The host's own PYTHONPATH is in its `sys.path` already.
        given = environment.get("PYTHONPATH", "")
        first = given.split(os.pathsep) if given != os.environ.get("PYTHONPATH", "") else []
        path = [os.path.abspath(entry) for entry in (*filter(None, first), *sys.path)]  # noqa: PTH100
        arguments = json.dumps([path, theirs.fileno(), os.getpid()])
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, PREEMPTION_SIGNALS)
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), *inherited],
                env={**_DEFAULTS, **environment, "PYTHONHASHSEED": "0"},
                start_new_session=True,  # It must survive a kill of our group, to clean up.
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()

    def end(self) -> int:
        """Kill the server, wait for it, and return its exit code."""
        self.control.close()
        self.process.kill()
        return self.process.wait()
