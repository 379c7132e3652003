"""What the benchmarks share: rounds that interleave, and figures with their spread."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import TypeVar

from attrs import frozen

T = TypeVar("T")


@frozen
class Effort:
    rounds: int
    quick: bool
    """Only show that the benchmark works."""

    def turns(self, sides: Sequence[T]) -> Iterator[T]:
        """Each side once a round. The order flips, so that drift favours none."""
        for number in range(self.rounds):
            yield from reversed(sides) if number % 2 else sides


@frozen
class Figure:
    name: str
    samples: Sequence[float]
    unit: str = ""
    at_least: float = -math.inf
    at_most: float = math.inf

    @property
    def summary(self) -> str:
        median, least, most = (f(self.samples) for f in (statistics.median, min, max))
        return f"{median:.3g} {self.unit}".rstrip() + f" ({least:.3g} to {most:.3g})"

    @property
    def meets_target(self) -> bool:
        return self.at_least <= statistics.median(self.samples) <= self.at_most

    @property
    def verdict(self) -> str:
        bounds = {"at least": self.at_least, "at most": self.at_most}
        target = [f"{words} {bound:g}" for words, bound in bounds.items() if math.isfinite(bound)]
        return f"{'ok' if self.meets_target else 'MISSED'}: {', '.join(target)}" if target else ""


def ratios(above: Sequence[float], below: Sequence[float]) -> list[float]:
    """Round by round, so that both sides of a ratio met the same machine."""
    return [a / b for a, b in zip(above, below, strict=True)]
