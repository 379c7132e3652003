"""Making one thread's trio run repeatable."""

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
    """trio shuffles tasks on purpose. These are the two names that it keeps for Hypothesis."""
    scheduler: Any = trio._core._run
    with _one_at_a_time:
        before = scheduler._r, scheduler._ALLOW_DETERMINISTIC_SCHEDULING
        scheduler._r, scheduler._ALLOW_DETERMINISTIC_SCHEDULING = _ThreadLocalRandom(), True
        scheduler._r.use(rng)
        try:
            yield
        finally:
            scheduler._r, scheduler._ALLOW_DETERMINISTIC_SCHEDULING = before
