"""An aggregate, which holds a meter for each key, and the meters that derive from others."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from trialog._errors import ConfigError
from trialog._meters.kinds import Accumulator, Mean, Meter, Speed, State, Sum, Timer
from trialog._meters.numbers import capture, to_numbers

Formula = Callable[[Mapping[str, Any]], Any]
Kind = TypeVar("Kind", bound=Meter)


class Meters(Mapping[str, Any]):
    """The meters of one aggregate, as a mapping from key to meter.

    Each meter has `avg`, its value, and `smoothed_value`, the same after rounding. Means, sums and
    speeds also have `sum`, `count` (the sum of the weights) and `val` (the latest value).
    """

    def __init__(self) -> None:
        self._meters: dict[str, Any] = {}

    def __getitem__(self, key: str) -> Any:
        if key not in self._meters:
            raise KeyError(f"Nothing was logged as {key}. The keys are {list(self)}.")
        return self._meters[key]

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._meters, key=lambda key: self._meters[key].priority))

    def __len__(self) -> int:
        return len(self._meters)

    def get_smoothed_value(self, key: str) -> Any:
        """One key's value, rounded as its first log asked. Raises `KeyError` if it is unknown."""
        return self[key].smoothed_value

    def get_smoothed_values(self) -> dict[str, Any]:
        """The values by key, in order of priority and then of first use.

        Keys that begin with `_` are left out.
        """
        return {key: self[key].smoothed_value for key in self if not key.startswith("_")}

    def reset(self) -> None:
        """Clear the values, and keep the keys."""
        for meter in self._meters.values():
            meter.reset()

    def state_dict(self) -> dict[str, State]:
        """The meters as plain values. A derived value is saved as its result, not its function."""
        return {
            key: {"kind": each.kind, "priority": each.priority, "digits": each.digits}
            | each.state()
            for key, each in self._meters.items()
        }

    def load_state_dict(self, state: Mapping[str, State]) -> None:
        """Replace the meters by those of a `state_dict`.

        A derived value keeps the function that its key already has in this aggregate, if any.
        """
        self._load([state], formulas(self))

    def _load(self, states: list[Mapping[str, State]], known: Mapping[str, Formula]) -> None:
        """Replace the meters by one saved state, or by the merger of each rank's."""
        self._meters = {}
        for key in dict.fromkeys(key for state in states for key in state):
            first, *_ = parts = [state[key] for state in states if key in state]
            if len(kinds := {part["kind"] for part in parts}) > 1:
                raise _clash(key, *sorted(kinds)[:2])
            meter = self._meter(key, _KINDS[first["kind"]], first["priority"], first["digits"])
            meter.load(parts)
            if isinstance(meter, Derived):
                meter.fallback = known.get(key)

    def _meter(self, key: str, kind: type[Kind], priority: float, digits: int | None) -> Kind:
        """Find or make a key's meter. The first log fixes its kind, priority and rounding."""
        if key not in self._meters:
            if not isinstance(key, str):
                raise ConfigError(f"A metric is named {key!r:.60}. Name metrics with text.")
            if type(priority) not in (int, float) or not isinstance(digits, int | None):
                raise ConfigError(
                    f"The metric {key} has priority={priority!r:.30} and round={digits!r:.30}. "
                    "Give a number, and a whole number or None."
                )
            made = self._meters[str(key)] = kind(priority, digits)
            if isinstance(made, Derived):
                made.key, made.among = key, self
        meter: Kind = self._meters[key]
        if type(meter) is not kind and not {type(meter), kind} <= {Mean, Sum}:
            raise _clash(key, meter.kind, kind.kind)
        return meter


class Aggregate(Meters):
    """`Meters` with the further methods that only trialog calls."""

    def meter(self, key: str, kind: type[Kind], priority: float, digits: int | None) -> Kind:
        """The meter of a key, which is made if this is the key's first log."""
        meter = self._meters.get(key)
        return meter if type(meter) is kind else self._meter(key, kind, priority, digits)

    def merge(self, states: list[Mapping[str, State]], known: Mapping[str, Formula]) -> None:
        """Replace the meters by the merger of these states. `known` has derived keys' functions."""
        self._load(states, known)

    def settle(self) -> None:
        """Fetch the logged values that are still on a device."""
        for meter in self._meters.values():
            if isinstance(meter, Accumulator):
                meter.settle()


class Derived(Meter):
    """A meter whose value is a function of the other meters in its aggregate.

    A function cannot be saved, so the state holds its result and the state of its inputs. After a
    restore, that result stands in until the function is logged again or the inputs change.

    `formula` is the function that was logged. `fallback` is one that a restore or a merge found for
    the same key.
    """

    kind = "derived"
    key: str
    among: Meters

    def __init__(self, priority: float, digits: int | None) -> None:
        super().__init__(priority, digits)
        self.formula: Formula | None = None
        self.fallback: Formula | None = None
        self.times_logged = 0
        self.inputs: list[str] = []
        self._saved: State = {"value": None, "sources": None}
        self._reading = False

    @property
    def avg(self) -> Any:
        if not self.is_known:
            warnings.warn(
                f"The derived metric {self.key} reads None, as its function was lost in a restore. "
                "Call log_derived wherever its inputs are logged, or also in the trial's __init__.",
                stacklevel=1,
            )
            return None
        formula = self.formula or self.fallback
        return self._apply(formula) if formula else self._saved["value"]

    @property
    def is_known(self) -> bool:
        """Whether there is a value: from a function, or saved with inputs that are unchanged."""
        return bool(self.formula or self.fallback) or self._saved["sources"] == self.sources()

    def reset(self) -> None:
        pass

    def state(self) -> State:
        saved: State = {"value": None, "sources": None}
        with contextlib.suppress(Exception):  # A function that raises must not fail a save.
            if self.is_known:
                saved = {"value": self.avg, "sources": self.sources()}
        return saved | {"inputs": list(self.inputs), "times_logged": self.times_logged}

    def load(self, states: list[State]) -> None:
        self._saved = states[0]
        self.inputs, self.times_logged = list(states[0]["inputs"]), states[0]["times_logged"]

    def _apply(self, formula: Formula) -> Any:
        if self._reading:
            raise ConfigError(f"The metric {self.key} is derived from itself. Rename one of them.")
        self._reading, watched = True, _ReadRecorder(self.among)
        try:
            value = formula(watched)
        except (TypeError, ZeroDivisionError):
            if not any(_is_empty(self.among.get(key)) for key in watched.read):
                raise
            value = None
        finally:
            self._reading, self.inputs = False, [key for key in watched.read if key != self.key]
        return None if value is None else to_numbers([capture(value, self.key)])[0]

    def sources(self) -> str:
        """The state of the inputs, as text so that NaN compares equal to itself.

        Inputs that depend on the clock are left out, since they always change.
        """
        meters = (self.among.get(key) for key in self.inputs if not is_timed(self.among, key))
        return repr([m.sources() if isinstance(m, Derived) else m and m.state() for m in meters])


class _ReadRecorder(Mapping[str, Any]):
    """A view of the meters that records which keys a function reads."""

    def __init__(self, meters: Meters) -> None:
        self._meters = meters
        self.read: dict[str, None] = {}

    def __getitem__(self, key: str) -> Any:
        self.read[key] = None
        return self._meters[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._meters)

    def __len__(self) -> int:
        return len(self._meters)


_KINDS: dict[str, type[Meter]] = {each.kind: each for each in (Mean, Sum, Speed, Timer, Derived)}


def is_timed(meters: Meters, key: str) -> bool:
    """Whether a key's value depends on the clock. For a derived one, its latest inputs decide."""
    meter = meters.get(key)
    if isinstance(meter, Derived):
        return any(is_timed(meters, each) for each in meter.inputs)
    return meter is not None and bool(meter.is_timed)


def derived(meters: Meters) -> dict[str, Derived]:
    return {key: each for key, each in meters.items() if isinstance(each, Derived)}


def formulas(meters: Meters) -> dict[str, Formula]:
    """The function of each derived key that has one."""
    found = {key: each.formula or each.fallback for key, each in derived(meters).items()}
    return {key: formula for key, formula in found.items() if formula}


def _is_empty(meter: Meter | None) -> bool:
    if isinstance(meter, Accumulator):
        return not meter.count
    return meter is not None and meter.avg is None


def _clash(key: str, first: str, second: str) -> ConfigError:
    return ConfigError(f"The metric {key} is logged as {first} and as {second}. Use two keys.")
