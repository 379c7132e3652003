"""Notes which environment variables the fork server looks up while it imports its libraries."""

import os
import sys

_names: set[str] = set()
_Environment = type(os.environ)
_look_up = _Environment.__getitem__


def begin() -> None:
    def noting(environment: "os._Environ[str]", name: str) -> str:
        if sys._getframe(1).f_code.co_name not in ("copy", "__iter__"):  # These take every name.
            _names.add(os.fsdecode(name))
        return _look_up(environment, name)

    _Environment.__getitem__ = noting  # type: ignore[method-assign]


def end() -> list[str]:
    _Environment.__getitem__ = _look_up  # type: ignore[method-assign]
    return sorted(name for name in _names if name.isascii())
