"""Makes the order of trio's tasks repeatable in one thread."""

import contextlib
import random
import threading
from collections.abc import Iterator
from typing import Any

import trio

_one_at_a_time = threading.RLock()


class _ThreadLocalRandom(threading.local):
    """A generator for each thread, so that the host's other loops take no draws from ours."""

    def __init__(self) -> None:
        self.use(random.Random())

    def use(self, rng: random.Random) -> None:
        self.rng, self.shuffle = rng, rng.shuffle

    def __getattr__(self, name: str) -> Any:
        return getattr(self.rng, name)


@contextlib.contextmanager
def seeded_task_order(rng: random.Random) -> Iterator[None]:
    """Make trio shuffle this thread's tasks with `rng` during the block.

    This sets the two private names that trio keeps for Hypothesis. They are global, so only one
    thread at a time can be in the block.
    """
    scheduler: Any = trio._core._run
    with _one_at_a_time:
        before = scheduler._r, scheduler._ALLOW_DETERMINISTIC_SCHEDULING
        scheduler._r, scheduler._ALLOW_DETERMINISTIC_SCHEDULING = _ThreadLocalRandom(), True
        scheduler._r.use(rng)
        try:
            yield
        finally:
            scheduler._r, scheduler._ALLOW_DETERMINISTIC_SCHEDULING = before
