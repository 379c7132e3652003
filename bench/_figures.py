"""What the benchmarks share: rounds that interleave, and figures with their spread."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

from attrs import frozen

T = TypeVar("T")


@frozen
class Effort:
    rounds: int
    quick: bool
    """Only show that the benchmark works."""
    peers: bool = True

    def turns(self, sides: Sequence[T]) -> Iterator[T]:
        """Yield each side once a round. The order flips, so that drift in speed favours none."""
        for order in self.orders(sides):
            yield from order

    def orders(self, sides: Sequence[T]) -> Iterator[Sequence[T]]:
        return (sides[::-1] if number % 2 else sides for number in range(self.rounds))


@frozen
class Figure:
    name: str
    samples: Sequence[float]
    unit: str = ""
    at_least: float = -math.inf
    at_most: float = math.inf

    @property
    def summary(self) -> str:
        median, least, most = (rounded(f(self.samples)) for f in (statistics.median, min, max))
        spread = f" ({least} to {most})" if len(self.samples) > 1 else ""
        return f"{median} {self.unit}".rstrip() + spread

    @property
    def meets_target(self) -> bool:
        return self.at_least <= statistics.median(self.samples) <= self.at_most

    @property
    def verdict(self) -> str:
        bounds = {"at least": self.at_least, "at most": self.at_most}
        target = [f"{words} {bound:,g}" for words, bound in bounds.items() if math.isfinite(bound)]
        return f"{'ok' if self.meets_target else 'MISSED'}: {', '.join(target)}" if target else ""


def rounded(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.10g}"


def by_side(what: str, samples: Mapping[str, Sequence[float]], unit: str) -> Iterator[Figure]:
    """Make one figure for each side. `_chart.py` looks the figures up by these names."""
    return (Figure(f"{what}: {side}", values, unit) for side, values in samples.items())


def ratios(above: Sequence[float], below: Sequence[float]) -> list[float]:
    """Divide round by round, so that both sides of a ratio ran under the same machine load."""
    return [a / b for a, b in zip(above, below, strict=True)]
