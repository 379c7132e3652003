"""The base and the helpers of trialog's own callbacks, which have access to the engine."""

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
    """Describes a built-in callback, so that the ranks can compare their copies of it."""

    kind: str
    metric: str | None = None
    """The validation metric that it follows."""
    rate_options: dict[str, object] | None = None
    """Its options, if it changes learning rates. Every rank must have the same."""
    follows_rank_0: bool = True
    """Whether it takes rank 0's value of the metric, which needs every rank to have it."""


class BuiltInCallback(PyTorchCallback):
    """A callback that needs the trial's optimizers or settings."""

    def __trialog_attach__(self, parts: "TrialParts", prefixes: Sequence[str]) -> Attachment:
        """Connect the callback to a trial that is built but not yet restored.

        `prefixes` has the prefix of each validation set's metric names. The method's name keeps it
        out of the public API, and from clashing with the methods of users' subclasses.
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
    """The optimizer that a callback was given, or else all, by index in the order of wrapping."""
    wrapped = enumerate(parts.optimization.optimizers)
    chosen = {index: each for index, each in wrapped if optimizer is None or each is optimizer}
    if not chosen:
        raise InvalidTrial(
            f"The optimizer of {type(callback).__name__} is not wrapped. "
            "Pass it to context.wrap_optimizer first."
        )
    return chosen
