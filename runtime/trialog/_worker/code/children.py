"""Prepares the processes that a trial starts by spawn or forkserver, which inherit no memory."""

import multiprocessing
import multiprocessing.spawn
import sys
from typing import Any

_KEY = "trialog"


class _SearchPath:
    """Sets `sys.path` as it is unpickled, so that the child finds the trialog that we run."""

    def __init__(self) -> None:
        self._path = list(sys.path)

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, ("import sys; sys.path[:] = path", {"path": self._path})


def send_to_new_processes(preparation: object) -> None:
    """Have each new process unpickle `preparation` before any of the trial's own objects.

    Call this before the trial's folders join `sys.path`, where their files could shadow a library.
    """
    original, search_path = multiprocessing.spawn.get_preparation_data, _SearchPath()

    def get_preparation_data(name: str) -> dict[str, Any]:
        return original(name) | {_KEY: (search_path, preparation)}

    multiprocessing.spawn.get_preparation_data = get_preparation_data
    # joblib bypasses `get_preparation_data`, but it does send its processes this dictionary.
    multiprocessing.current_process()._config[_KEY] = preparation  # type: ignore[attr-defined]
