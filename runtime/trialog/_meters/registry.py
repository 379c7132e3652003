"""Tracks this process's aggregates, and merges an aggregate over the ranks."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from trialog._meters.aggregate import Aggregate, Derived, Formula, formulas, is_timed
from trialog._meters.kinds import State

DEFAULT = "default"
_KEPT_OPEN = "kept open"


class AggregateValues(NamedTuple):
    """The values of an aggregate, merged over all ranks."""

    values: dict[str, Any]
    timed: list[str]
    """The keys whose values depend on the clock."""


class Registry:
    """The aggregates of one process.

    `named` has those with a name. `entries` has each open one with its `new_root` flag, in the
    order of entry. `active` has those that get what is logged: the open ones from the last new root
    on.
    """

    def __init__(self) -> None:
        self.named = {DEFAULT: Aggregate()}
        self.entries: dict[object, tuple[Aggregate, bool]] = {DEFAULT: (self.named[DEFAULT], True)}
        self.active = [self.named[DEFAULT]]
        self.allgather: Callable[[Any], list[Any]] = lambda own: [own]

    @contextlib.contextmanager
    def entered(self, meters: Aggregate, new_root: bool) -> Iterator[Aggregate]:
        entry = object()  # Generators and threads may leave in another order than they came.
        self.entries[entry] = meters, new_root
        try:
            self._find_active()
            yield meters
        finally:
            del self.entries[entry]
            self._find_active()

    def keep_open(self, meters: Aggregate) -> None:
        """Open an aggregate with no block. It takes the place of the last that was opened so."""
        self.entries[_KEPT_OPEN] = meters, False
        self._find_active()
        for each in self.named.values():
            each.settle()

    def in_blocks(self) -> list[Aggregate]:
        """The aggregates whose blocks are open, outermost first."""
        return [it for key, (it, _) in self.entries.items() if key not in (DEFAULT, _KEPT_OPEN)]

    def formulas_of(self, meters: Aggregate) -> dict[str, Formula]:
        """The functions of the derived values that an aggregate may hold."""
        return formulas(self.named[DEFAULT]) | formulas(meters)

    def read_all_ranks(self, own: Aggregate) -> AggregateValues:
        """Merge an aggregate over the ranks, and read it. All ranks must call this.

        Sums and weights are merged first, and derived values are computed from the result.
        """
        states = self.allgather(own.state_dict())
        if not any(states):
            return AggregateValues({}, [])
        merged = Aggregate()
        merged.merge(states, formulas(own))
        shown = [key for key in merged if not key.startswith("_")]
        # A derived value's function may be on one rank alone, and each rank has its own clock.
        # So that all ranks agree, each value comes from the lowest rank that can compute it.
        found: dict[str, tuple[Any, bool]] = {}
        known = [k for k in shown if not isinstance(merged[k], Derived) or merged[k].is_known]
        for theirs in self.allgather({key: _read(merged, key) for key in known}):
            found = theirs | found
        results = {key: found.get(key) or _read(merged, key) for key in shown}
        values = {key: value for key, (value, _) in results.items()}
        return AggregateValues(values, [key for key, (_, timed) in results.items() if timed])

    def state_dict(self) -> dict[str, dict[str, State]]:
        return {name: meters.state_dict() for name, meters in self.named.items()}

    def load_state_dict(self, state: Mapping[str, Mapping[str, State]]) -> None:
        """Load the named aggregates in place, so that the open ones go on being fed and read."""
        everywhere = formulas(self.named[DEFAULT])
        is_open = {id(meters) for meters, _ in self.entries.values()}
        for name in self.named | dict(state):
            meters = self.named.setdefault(name, Aggregate())
            meters.merge([state.get(name, {})], everywhere | formulas(meters))
            if name not in state and id(meters) not in is_open:
                del self.named[name]

    def _find_active(self) -> None:
        active: dict[int, Aggregate] = {}
        for meters, new_root in list(self.entries.values()):
            if new_root:
                active.clear()
            active[id(meters)] = meters
        self.active = list(active.values())


def _read(meters: Aggregate, key: str) -> tuple[Any, bool]:
    return meters[key].smoothed_value, is_timed(meters, key)


REGISTRY = Registry()
