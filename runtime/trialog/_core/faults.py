"""Parses and draws plans of faults to inject, each written `ACTION@POINT=N[,rank=R][,times=K]`."""

import hashlib
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Self

from attrs import frozen

from trialog._errors import ConfigError

_ANYWHERE = ("batch", "validation", "checkpoint", "restore", "event")
POINTS = {
    **dict.fromkeys(("kill-worker", "kill-coordinator", "preempt", "hang"), _ANYWHERE),
    **dict.fromkeys(("raise", "out-of-memory"), ("batch", "validation")),
    **dict.fromkeys(("disk-full", "torn-write", "power-loss"), ("event", "checkpoint")),
    "corrupt-checkpoint": ("checkpoint",),
    **dict.fromkeys(("drop-message", "duplicate-message", "delay-message"), ("message",)),
}
# The counts of these points never repeat, since an attempt that a fault cuts short still counts.
# So a fault at one of them is due at its number and at any later one.
_NEVER_REPEATED = ("restore", "event", "message")
_SPEC = re.compile(r"([\w-]+)@(\w+)=([0-9]{1,18})((?:,(?:rank|times)=[0-9]{1,9})*)")
_MOST_RANDOM_FAULTS = 4


@frozen
class Fault:
    """One fault: `action` strikes `rank` when the count of `point` reaches `number`."""

    action: str
    point: str
    number: int
    rank: int = 0
    times: int = 1

    @property
    def name(self) -> str:
        """The fault's spec without `times`, which is how the log names it."""
        rank = f",rank={self.rank}" if self.rank else ""
        return f"{self.action}@{self.point}={self.number}{rank}"

    def __str__(self) -> str:
        return self.name + (f",times={self.times}" if self.times > 1 else "")

    def is_at(self, point: str, number: int) -> bool:
        """Whether the fault is due when the count of `point` is `number`."""
        reached = number >= self.number if point in _NEVER_REPEATED else number == self.number
        return point == self.point and reached


@frozen
class FaultPlan:
    """The faults to inject into one trial. Make a plan with `parse` or `random`.

    Each fault fires once, or `times` times, in the trial's whole life. Iterating over a plan gives
    its faults, and `str` gives their specs.
    """

    faults: tuple[Fault, ...] = ()

    @classmethod
    def parse(cls, specs: str | Iterable[str]) -> Self:
        """Make a plan from one spec, such as `kill-worker@batch=130`, or from several.

        A spec is `ACTION@POINT=N[,rank=R][,times=K]`, and one that is given twice fires twice.
        Raises `ConfigError` for a bad spec, with a list of the actions and their points.
        """
        merged: dict[str, Fault] = {}
        for fault in map(_parse, [specs] if isinstance(specs, str) else specs):
            times = fault.times + (merged[fault.name].times if fault.name in merged else 0)
            merged[fault.name] = Fault(fault.action, fault.point, fault.number, fault.rank, times)
        return cls(tuple(merged.values()))

    @classmethod
    def random(
        cls, seed: int, batches: int = 600, *, actions: Collection[str] | None = None
    ) -> Self:
        """Draw one to four faults that a correct trial of `batches` batches survives.

        The same arguments always give the same plan. `actions` are those to draw from: by default
        all but `hang`, which would last for `recovery.hang_timeout`. Raises `ConfigError` if
        `batches` is not a whole number of at least 1, or `actions` is empty or has an unknown name.
        """
        chosen = [each for each in POINTS if each != "hang"] if actions is None else list(actions)
        if type(batches) is not int or batches < 1 or not chosen or set(chosen) - set(POINTS):
            raise ConfigError(
                f"A random plan needs at least 1 batch, and actions out of {', '.join(POINTS)}."
            )
        draw = _StableRandom(seed)
        furthest = {"validation": 2, "checkpoint": 3, "restore": 2, "event": 30, "message": 16}
        faults: dict[tuple[str, int], Fault] = {}
        for _ in range(1 + draw.below(_MOST_RANDOM_FAULTS)):
            action = chosen[draw.below(len(chosen))]
            # The first fault takes its action's first point, which is the surest to be reached.
            point = POINTS[action][draw.below(len(POINTS[action])) if faults else 0]
            number = draw.below(batches) if point == "batch" else 1 + draw.below(furthest[point])
            faults[point, number] = Fault(action, point, number)
        return cls(tuple(faults.values()))

    def __iter__(self) -> Iterator[Fault]:
        return iter(self.faults)

    def __len__(self) -> int:
        return len(self.faults)

    def __str__(self) -> str:
        return " ".join(map(str, self.faults))


Faults = FaultPlan | Iterable[str] | None


def as_plan(faults: Faults) -> FaultPlan:
    """Convert a `faults=` argument to a plan, or raise `ConfigError`."""
    if isinstance(faults, FaultPlan):
        return faults
    if faults is not None and not isinstance(faults, Iterable):
        raise ConfigError(f"faults is {faults!r:.60}. Give a FaultPlan, or a list of specs.")
    return FaultPlan.parse(faults or ())


class _StableRandom:
    """Random numbers from hashes, so that a seed gives the same plan in every Python version."""

    def __init__(self, seed: int) -> None:
        self._keys = (f"{seed}/{count}".encode() for count in itertools.count())

    def below(self, limit: int) -> int:
        return int.from_bytes(hashlib.blake2b(next(self._keys), digest_size=8).digest()) % limit


def _parse(spec: object) -> Fault:
    match = _SPEC.fullmatch("".join(str(spec).split()))
    if not match:
        raise _refusal(spec, "is not in the form of a fault")
    action, point, number, tail = match.groups()
    pairs = [each.split("=") for each in tail.split(",")[1:]]
    options = {key: int(value) for key, value in pairs}
    fault = Fault(action, point, int(number), **options)
    if action not in POINTS:
        raise _refusal(spec, "has an unknown action")
    if point not in POINTS[action]:
        raise _refusal(spec, "has a point that does not go with its action")
    if len(options) < len(pairs):
        raise _refusal(spec, "gives an option twice")
    if fault.times == 0 or (fault.number == 0 and point != "batch"):
        raise _refusal(spec, "has a 0 where counting starts from 1")
    return fault


def _refusal(spec: object, problem: str) -> ConfigError:
    forms = [
        f"  {', '.join(actions)}  @  {', '.join(points)}"
        for points, actions in itertools.groupby(POINTS, POINTS.__getitem__)
    ]
    advice = "Write ACTION@POINT=N[,rank=R][,times=K], such as kill-worker@batch=130, out of:"
    return ConfigError("\n".join([f"{spec!r:.80} {problem}. {advice}", *forms]))
