"""Detects ranks that differ in a way that would make them hang or drift apart."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from trialog._engine.ranks.group import Ranks
from trialog._errors import InvalidTrial

T = TypeVar("T")

_log = logging.getLogger("trialog")


def require_alike(by_rank: Sequence[Sequence[str]], what: str, advice: str, refuse: bool) -> None:
    """Raise `InvalidTrial` unless all ranks have the same list. Without `refuse`, only warn."""
    rank = next((rank for rank, own in enumerate(by_rank) if own != by_rank[0]), None)
    if rank is None:
        return
    first, other = (", ".join(by_rank[each]) or "none" for each in (0, rank))
    message = (
        f"The ranks differ in their {what}: rank 0 has {first}, and rank {rank} has {other}. "
        f"{advice}"
    )
    if refuse:
        raise InvalidTrial(message)
    _log.warning(message)


class CheckedCollectives:
    """The collectives that a trial's own code calls.

    Inside `refusing` or `voting`, a call that another rank will not join raises `InvalidTrial`
    instead of hanging.
    """

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self._check: Callable[[], None] = lambda: None

    def allgather(self, value: T) -> list[T]:
        """Every rank's value, in order of rank. All ranks must call this."""
        self._check()
        return self.ranks.allgather(value)

    def broadcast(self, value: T) -> T:
        """Rank 0's value. All ranks must call this."""
        self._check()
        return self.ranks.broadcast(value)

    def refusing(self, hook: str, absent: int) -> contextlib.AbstractContextManager[None]:
        """Refuse every collective in a hook that the rank `absent` does not run at all."""

        def refuse() -> None:
            raise _unanswered(hook, self.ranks.rank, absent)

        return self._checking(refuse)

    @contextlib.contextmanager
    def voting(self, hook: str) -> Iterator[None]:
        """Have the ranks confirm each collective in a hook where their callbacks differ."""

        def vote(calls: bool) -> None:
            votes = self.ranks.allgather(calls)
            if any(votes) and not all(votes):
                raise _unanswered(hook, votes.index(True), votes.index(False))

        with self._checking(lambda: vote(True)):
            yield
        vote(False)

    @contextlib.contextmanager
    def _checking(self, check: Callable[[], None]) -> Iterator[None]:
        usual, self._check = self._check, check
        try:
            yield
        finally:
            self._check = usual


def _unanswered(hook: str, caller: int, absent: int) -> InvalidTrial:
    return InvalidTrial(
        f"On rank {caller}, {hook} makes a call that needs all ranks, such as "
        f"context.distributed.gather, but rank {absent} runs no callback there that makes it. "
        "Build the callback on every rank, and make the call in a hook that all ranks run."
    )
