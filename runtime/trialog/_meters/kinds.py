"""The kinds of meter. Each keeps a few plain numbers, which can be saved and merged."""

import time
from typing import Any, ClassVar

from trialog._meters.numbers import to_numbers

State = dict[str, Any]

# Tensors wait unread, to spare a sync of the device. This bounds the memory that they hold.
_MAX_UNREAD = 20_000


class Meter:
    """The base of meters. A meter holds what was logged under one key of one aggregate."""

    kind: ClassVar[str]
    is_timed: ClassVar[bool] = False

    def __init__(self, priority: float, digits: int | None) -> None:
        self.priority = priority
        self.digits = digits
        self.reset()

    @property
    def avg(self) -> Any:
        """The value, before rounding."""
        raise NotImplementedError

    @property
    def smoothed_value(self) -> Any:
        """The value, rounded to `digits` if that is set."""
        value = self.avg
        return value if value is None or self.digits is None else round(value, self.digits)

    def reset(self) -> None:
        raise NotImplementedError

    def state(self) -> State:
        raise NotImplementedError

    def load(self, states: list[State]) -> None:
        """Load one saved state, or the merger of each rank's."""
        raise NotImplementedError


class Accumulator(Meter):
    """The base of meters that keep a weighted sum.

    Values that are on a device wait in a queue until the meter is read. All are added as Python
    numbers, in the order of logging, so the time of a read changes no bit of the result.
    """

    def reset(self) -> None:
        self._sum: float = 0
        self._count: float = 0
        self._latest: float | None = None
        self._unread: list[Any] = []

    @property
    def sum(self) -> float:
        """The sum of each value times its weight."""
        self.settle()
        return self._sum

    @property
    def count(self) -> float:
        """The sum of the weights."""
        self.settle()
        return self._count

    @property
    def val(self) -> float | None:
        """The latest value."""
        self.settle()
        return self._latest

    def add(self, value: Any, weight: Any, on_host: bool) -> None:
        """Add a value. `on_host` says that both it and its weight are Python numbers."""
        if self._unread or not on_host:
            self._unread += value, weight
            if len(self._unread) >= _MAX_UNREAD:
                self.settle()
            return
        self._latest = value
        if weight > 0:
            self._sum += value * weight
            self._count += weight

    def settle(self) -> None:
        """Fetch the queued values from their devices, and add them."""
        if self._unread:
            numbers, self._unread = to_numbers(self._unread), []
            for value, weight in zip(numbers[::2], numbers[1::2], strict=True):
                Accumulator.add(self, value, weight, True)

    def state(self) -> State:
        return {"sum": self.sum, "count": self.count, "latest": self.val}

    def load(self, states: list[State]) -> None:
        self._sum, self._count = (_total(states, field) for field in ("sum", "count"))
        self._latest = next((s["latest"] for s in states if s["latest"] is not None), None)


class Mean(Accumulator):
    """A weighted mean. Until there is some weight, it reads as the latest value."""

    kind = "mean"

    @property
    def avg(self) -> float | None:
        return self.sum / self.count if self.count else self.val


class Sum(Accumulator):
    """A total. One that outgrows 64 bits reads as a float, so that a log can store it."""

    kind = "sum"

    @property
    def avg(self) -> float:
        return self.sum if abs(self.sum) < 2**63 else float(self.sum)


class Speed(Accumulator):
    """An amount per second, counted from the first log to the time of the read."""

    kind = "speed"
    is_timed = True

    def reset(self) -> None:
        super().reset()
        self._since: float | None = None

    @property
    def elapsed_time(self) -> float | None:
        return _seconds_from(self._since)

    @property
    def avg(self) -> float | None:
        amount, seconds = self.sum, self.elapsed_time
        return amount / seconds if seconds else None

    def add(self, value: Any, weight: Any, on_host: bool) -> None:
        if self._since is None:  # The first amount took an unknown time, so it is left out.
            self._since = time.perf_counter()
        else:
            super().add(value, weight, on_host)

    def state(self) -> State:
        return super().state() | {"elapsed": self.elapsed_time}

    def load(self, states: list[State]) -> None:
        super().load(states)
        self._since = _earliest_start(states)


class Timer(Meter):
    """The total seconds of the intervals between starts and stops.

    If the stops gave any weight, it reads as seconds per unit of weight. Before the first stop, it
    reads as the running time.
    """

    kind = "timer"
    is_timed = True

    def reset(self) -> None:
        self._since: float | None = None
        self._seconds = Sum(0, None)
        self._weights = Sum(0, None)
        self._ranks = 1

    @property
    def sum(self) -> float:
        """The seconds of the finished intervals. Ranks run side by side, so this is their mean."""
        return self._seconds.sum / self._ranks

    @property
    def elapsed_time(self) -> float | None:
        return _seconds_from(self._since)

    @property
    def avg(self) -> float | None:
        if self._weights.sum > 0:
            return self._seconds.sum / self._weights.sum
        return self.sum if self._seconds.count else self.elapsed_time

    def start(self, now: float) -> None:
        self._since = now

    def stop(self, now: float, weight: Any) -> None:
        if self._since is not None:
            self._seconds.add(now - self._since, 1, True)
            self._weights.add(weight, 1, isinstance(weight, int | float))
            self._since = None

    def state(self) -> State:
        parts = {"seconds": self._seconds.state(), "weights": self._weights.state()}
        return parts | {"elapsed": self.elapsed_time}

    def load(self, states: list[State]) -> None:
        self._seconds.load([each["seconds"] for each in states])
        self._weights.load([each["weights"] for each in states])
        self._since, self._ranks = _earliest_start(states), len(states)


def _total(states: list[State], field: str) -> float:
    total: float = states[0][field]
    for state in states[1:]:  # The built-in `sum` rounds differently from Python 3.12 on.
        total += state[field]
    return total


def _seconds_from(start: float | None) -> float | None:
    return None if start is None else time.perf_counter() - start


def _earliest_start(states: list[State]) -> float | None:
    running: list[float] = [each["elapsed"] for each in states if each["elapsed"] is not None]
    return time.perf_counter() - max(running) if running else None
