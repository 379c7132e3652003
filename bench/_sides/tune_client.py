"""Hands jobs to on_tune.py, which keeps one Ray up from the first job until `stop`."""

import contextlib
import functools
import os
import runpy
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from subprocess import CompletedProcess
from typing import TextIO

_HERE = Path(__file__).resolve().parent
_LOOPBACK_RAY = _HERE.parents[1] / "tests" / "support" / "loopback_ray.py"
_VARIABLES = {"TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1"}
_LIFETIME = 6 * 3600
_cleanup = contextlib.ExitStack()


@contextlib.contextmanager
def submitted(folder: Path) -> Iterator[tuple[float, Callable[[], int | None]]]:
    """Yield the time of the launch, and a function that answers as `Popen.poll` does."""
    launched = time.monotonic()
    requests, server = _server()

    def poll() -> int | None:
        if server.done():
            (folder / "output").write_text(server.result().stdout + server.result().stderr)
            return 1
        return 0 if (folder / "done").exists() else None

    print(folder, file=requests, flush=True)
    try:
        yield launched, poll
    finally:
        (folder / "stop").touch()
        while poll() is None:
            time.sleep(0.05)


def stop() -> None:
    _server.cache_clear()
    _cleanup.close()


@functools.cache
def _server() -> tuple[TextIO, Future[CompletedProcess[str]]]:
    """Start on_tune.py, and return the pipe for its requests and the future of its process.

    The server ends when the pipe closes, so it cannot outlive this process for long.
    """
    confined_python = runpy.run_path(str(_LOOPBACK_RAY))["python"]
    pipe = Path(_cleanup.enter_context(tempfile.TemporaryDirectory())) / "requests"
    os.mkfifo(pipe)
    thread = _cleanup.enter_context(ThreadPoolExecutor(1))
    requests = _cleanup.enter_context(os.fdopen(os.open(pipe, os.O_RDWR), "w"))
    script = _HERE / "on_tune.py"
    return requests, thread.submit(confined_python, script, pipe, env=_VARIABLES, timeout=_LIFETIME)
