"""Has torch imported on another core while a training command loads the rest of trialog."""

import contextlib
from collections.abc import Iterator

from trialog._coordinator.spawning import Spawned

_NEED_NONE = {"-h", "--help", "--test", "ray", "--launcher=ray"}
_waiting: list[Spawned] = []


@contextlib.contextmanager
def given(arguments: list[str]) -> Iterator[None]:
    """A wrong guess costs only time: the launcher starts a server when it has none."""
    if arguments[:1] in (["run"], ["resume"]) and _NEED_NONE.isdisjoint(arguments):
        _waiting.append(Spawned())
    try:
        yield
    finally:
        while _waiting:
            _waiting.pop().end()


def take() -> Spawned | None:
    return _waiting.pop() if _waiting else None
