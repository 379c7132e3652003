"""Log values from anywhere, and read their means, sums and speeds. docs/metrics.md has the rules.

In a trial, what is logged during a step or a validation joins that workload's metrics.
"""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from trialog._errors import ConfigError
from trialog._meters.aggregate import Derived, Formula, Meters
from trialog._meters.board import BOARD, DEFAULT
from trialog._meters.kinds import Mean, Speed, Sum, Tally, Timer
from trialog._meters.numbers import taken

__all__ = [
    "Meters",
    "aggregate",
    "get_meter",
    "get_meters",
    "get_smoothed_value",
    "get_smoothed_values",
    "load_state_dict",
    "log_derived",
    "log_scalar",
    "log_scalar_sum",
    "log_speed",
    "log_start_time",
    "log_stop_time",
    "reset",
    "reset_meter",
    "reset_meters",
    "state_dict",
]

_NUMBERS = {float, int}


@contextlib.contextmanager
def aggregate(name: str | None = None, new_root: bool = False) -> Iterator[Meters]:
    """Collect what is logged inside. One with a name lasts, and goes on at each entry.

    With `new_root`, no aggregate that was open before is fed. This is also a decorator.
    """
    if name == DEFAULT or not isinstance(name, str | None):
        raise ConfigError(f"An aggregate is named {name!r:.60}. Use text other than {DEFAULT!r}.")
    meters = Meters() if name is None else BOARD.named.setdefault(name, Meters())
    with BOARD.entered(meters, new_root):
        yield meters


def log_scalar(
    key: str, value: Any, weight: Any = 1, priority: float = 10, round: int | None = None
) -> None:
    """Add to a weighted mean. A weight of 0 or less only sets the latest value."""
    _add(Mean, key, value, weight, priority, round)


def log_scalar_sum(key: str, value: Any, priority: float = 10, round: int | None = None) -> None:
    _add(Sum, key, value, 1, priority, round)


def log_speed(key: str, value: Any, priority: float = 30, round: int | None = None) -> None:
    """Add to an amount per second. The first call only starts the clock."""
    _add(Speed, key, value, 1, priority, round)


def log_derived(key: str, fn: Formula, priority: float = 20, round: int | None = None) -> None:
    """Have `fn(meters)` worked out at each read. The first function for a key stays."""
    if not callable(fn):
        raise ConfigError(f"The metric {key} is derived by {fn!r:.60}. Give a function of meters.")
    for meters in BOARD.active:
        meter = meters._meter(key, Derived, priority, round)
        meter.formula = meter.formula or fn
        meter.times_logged += 1


def log_start_time(key: str, priority: float = 40, round: int | None = None) -> None:
    now = time.perf_counter()
    for meters in BOARD.active:
        meters._meter(key, Timer, priority, round).start(now)


def log_stop_time(key: str, weight: Any = 0, prehook: Callable[[], object] | None = None) -> None:
    """End an interval, if one began. `prehook` runs first, and may wait for a device."""
    timers = [meters._meter(key, Timer, 0, None) for meters in BOARD.active if key in meters]
    if prehook and any(timer.elapsed_time is not None for timer in timers):
        prehook()
    now, weight = time.perf_counter(), taken(weight, key)
    for timer in timers:
        timer.stop(now, weight)


def get_smoothed_values(name: str, *, all_ranks: bool = False) -> dict[str, Any]:
    """A named aggregate's values on this rank. With `all_ranks`, every rank must call this."""
    if all_ranks and any(BOARD.allgather(name in BOARD.named)):
        return BOARD.read_all_ranks(BOARD.named.get(name, Meters())).values
    return _named(name).get_smoothed_values()


def get_smoothed_value(name: str, key: str) -> Any:
    return _named(name).get_smoothed_value(key)


def get_meters(name: str) -> Meters | None:
    return BOARD.named.get(name)


def get_meter(name: str, key: str) -> Any:
    return BOARD.named.get(name, Meters()).get(key)


def reset_meters(name: str) -> None:
    """Clear a named aggregate's values, and keep its keys."""
    BOARD.named.get(name, Meters()).reset()


def reset_meter(name: str, key: str) -> None:
    if meter := get_meter(name, key):
        meter.reset()


def reset() -> None:
    """Forget every named aggregate. One that is open stays open, and is empty."""
    BOARD.load_state_dict({})


def state_dict() -> dict[str, Any]:
    """The named aggregates, as plain values. A trial's checkpoints hold this already."""
    return BOARD.state_dict()


def load_state_dict(state: Mapping[str, Any]) -> None:
    BOARD.load_state_dict(state)


def _add(
    kind: type[Tally], key: str, value: Any, weight: Any, priority: float, digits: int | None
) -> None:
    if type(value) not in _NUMBERS:
        if value is None:
            return
        value = taken(value, key)
    if type(weight) not in _NUMBERS:
        weight = taken(weight, key)
    on_host = type(value) in _NUMBERS and type(weight) in _NUMBERS
    for meters in BOARD.active:
        meter = meters._meters.get(key)
        if type(meter) is not kind:
            meter = meters._meter(key, kind, priority, digits)
        meter.add(value, weight, on_host)


def _named(name: str) -> Meters:
    if name not in BOARD.named:
        raise KeyError(f"There is no aggregate {name}. The names are {list(BOARD.named)}.")
    return BOARD.named[name]
