"""A metric over batches, in bounded memory. Thinning loses no extreme and no non-finite value."""

import math
from collections.abc import Sequence
from typing import Any

from attrs import define


@define
class Bucket:
    """Statistics of a metric over the batches from `first` to `last`."""

    first: int
    last: int
    count: int = 0
    """The number of finite values. `mean`, `low` and `high` also cover only those."""
    mean: float = 0.0
    low: float = math.inf
    high: float = -math.inf
    not_finite: int = 0

    def absorb(self, later: "Bucket") -> None:
        self.last = later.last
        self.not_finite += later.not_finite
        if later.count:
            self.count += later.count
            share = later.count / self.count
            self.mean = self.mean * (1 - share) + later.mean * share
            self.low, self.high = min(self.low, later.low), max(self.high, later.high)


class Curve:
    """One metric's values, in buckets that double in width whenever there are too many."""

    def __init__(self, most_buckets: int) -> None:
        self._most = most_buckets
        self._width = 1
        self.buckets: list[Bucket] = []
        self.first_not_finite: int | None = None
        self.latest: float = math.nan

    def extend(self, first: int, values: Sequence[Any]) -> None:
        """Add the values of the batches from `first` on. One that is not a number leaves a gap."""
        done = 0
        while done < len(values):
            at = first + done
            chunk = values[done : done + self._width - at % self._width]
            done += len(chunk)
            if numbers := [value for value in chunk if isinstance(value, int | float)]:
                self.latest = numbers[-1]
                self._add(bucket := _bucket(at, at + len(chunk) - 1, numbers))
                if bucket.not_finite and self.first_not_finite is None:
                    self.first_not_finite = at + next(
                        offset
                        for offset, value in enumerate(chunk)
                        if isinstance(value, float) and not math.isfinite(value)
                    )
            while len(self.buckets) > self._most:
                self.widen(2 * self._width)

    def widen(self, width: int) -> None:
        """Join buckets until each spans `width` batches, which is a power of two."""
        self._width = max(self._width, width)
        narrow, self.buckets = self.buckets, []
        for each in narrow:
            self._add(each)

    def _add(self, bucket: Bucket) -> None:
        if self.buckets and bucket.first // self._width <= self.buckets[-1].first // self._width:
            self.buckets[-1].absorb(bucket)
        else:
            self.buckets.append(bucket)


def _bucket(first: int, last: int, numbers: list[int | float]) -> Bucket:
    finite = list(filter(math.isfinite, numbers))
    if not finite:
        return Bucket(first, last, not_finite=len(numbers))
    low, high = min(finite), max(finite)
    mean = min(max(sum(finite) / len(finite), low), high)  # The sum may overflow.
    return Bucket(first, last, len(finite), mean, low, high, len(numbers) - len(finite))
