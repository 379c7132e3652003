"""What trialog's own callbacks share. Unlike a user's, they are given the parts of the trial."""

import math
import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from attrs import define

from trialog._errors import InvalidTrial
from trialog.pytorch._callbacks import PyTorchCallback

if TYPE_CHECKING:
    from trialog._engine.trial.parts import TrialParts


@define
class Attachment:
    """What the ranks must know about one another's copies of a callback."""

    kind: str
    metric: str | None = None
    """The validation metric that it follows."""
    rate_options: dict[str, object] | None = None
    """Its options, if it changes learning rates. Every rank must have the same."""
    follows_rank_0: bool = True
    """Every rank has this callback, so all of them can take rank 0's value of the metric."""


class BuiltInCallback(PyTorchCallback):
    """A callback that needs the trial's optimizers or settings."""

    def __trialog_attach__(self, parts: "TrialParts", prefixes: Sequence[str]) -> Attachment:
        """Join a trial that is built and not yet restored. Each validation set has a prefix.

        The name keeps this out of the public API, and out of the way of users' subclasses.
        """
        raise NotImplementedError


def require_number(
    callback: PyTorchCallback,
    name: str,
    value: Any,
    least: float = -math.inf,
    most: float = math.inf,
    *,
    whole: bool = False,
) -> None:
    """Raise `InvalidTrial` unless a callback's argument is a number in this range."""
    kind, noun = (numbers.Integral, "whole number") if whole else (numbers.Real, "number")
    if not (isinstance(value, kind) and least <= float(value) <= most):
        ends = {"from": least, "to": most}
        span = "".join(f" {word} {end:g}" for word, end in ends.items() if math.isfinite(end))
        raise InvalidTrial(
            f"{type(callback).__name__} has {name}={value!r:.60}. Give a {noun}{span}."
        )


def chosen_optimizers(callback: object, parts: "TrialParts", optimizer: Any) -> dict[int, Any]:
    """The optimizer that a callback was given, or else all, by their places among the wrapped."""
    wrapped = enumerate(parts.optimization.optimizers)
    chosen = {index: each for index, each in wrapped if optimizer is None or each is optimizer}
    if not chosen:
        raise InvalidTrial(
            f"The optimizer of {type(callback).__name__} is not wrapped. "
            "Pass it to context.wrap_optimizer first."
        )
    return chosen
