"""The class of `context.distributed`."""

from typing import TYPE_CHECKING, TypeVar

from trialog._left_out import explanation

if TYPE_CHECKING:
    from trialog._engine.ranks.agreement import CheckedCollectives

T = TypeVar("T")


class DistributedContext:
    """Tells a worker which rank it is, and exchanges values with the other ranks."""

    def __init__(self, collectives: "CheckedCollectives") -> None:
        self._collectives, ranks = collectives, collectives.ranks
        self.rank, self.size = ranks.rank, ranks.size
        self.local_rank, self.local_size = ranks.local_rank, ranks.local_size
        self.cross_rank, self.cross_size = ranks.cross_rank, ranks.cross_size

    def get_rank(self) -> int:
        """This worker's number among all the ranks, from 0."""
        return self.rank

    def get_size(self) -> int:
        """How many ranks the trial has."""
        return self.size

    def get_local_rank(self) -> int:
        """This worker's number among the ranks on its machine."""
        return self.local_rank

    def get_local_size(self) -> int:
        """How many ranks run on this machine."""
        return self.local_size

    def get_cross_rank(self) -> int:
        """This machine's number among the trial's machines."""
        return self.cross_rank

    def get_cross_size(self) -> int:
        """How many machines the trial runs on."""
        return self.cross_size

    def allgather(self, value: T) -> list[T]:
        """Return every rank's value, in order of rank. All ranks must call this."""
        return self._collectives.allgather(value)

    def gather(self, value: T) -> list[T] | None:
        """Return every rank's value on rank 0, and None on the others. All ranks must call this."""
        values = self.allgather(value)
        return None if self.rank else values

    def broadcast(self, value: T) -> T:
        """Return rank 0's value on every rank. All ranks must call this."""
        return self._collectives.broadcast(value)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            if message := explanation("context.distributed", name):
                raise AttributeError(message)
            return object.__getattribute__(self, name)
