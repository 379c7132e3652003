"""Hooks into a trial's life."""

import contextlib
import inspect
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trialog._errors import InvalidTrial
from trialog.pytorch._agreement import require_alike
from trialog.pytorch._context import Parts
from trialog.pytorch._seeding import Seeds

_ON_FIRST_RANK = ("on_checkpoint_save_start", "on_checkpoint_end", "on_checkpoint_write_end")


class PyTorchCallback:
    """Override the hooks that you need. What they change must go in a `state_dict`."""

    def on_trial_startup(self, first_batch_idx: int, checkpoint_uuid: str | None) -> None:
        """A worker has built the trial. This runs again after each restart."""

    def on_checkpoint_load_start(self, checkpoint: dict[str, Any]) -> None:
        """A checkpoint is about to be restored, and may be edited."""

    def on_training_start(self) -> None:
        """The worker is ready. This runs again after each restart."""

    def on_training_epoch_start(self, epoch_idx: int) -> None:
        """Runs before the epoch's order is drawn."""

    def on_training_epoch_end(self, epoch_idx: int) -> None: ...

    def on_training_workload_end(
        self, avg_metrics: dict[str, Any], batch_metrics: list[dict[str, Any]]
    ) -> None: ...

    def on_validation_start(self) -> None: ...

    def on_validation_epoch_start(self) -> None:
        """Runs only for a trial with `evaluate_batch`."""

    def on_validation_epoch_end(self, outputs: list[dict[str, Any]]) -> None:
        """Runs only for a trial with `evaluate_batch`, with what that returned."""

    def on_validation_end(self, metrics: dict[str, Any]) -> None: ...

    def on_checkpoint_save_start(self, checkpoint: dict[str, Any]) -> None:
        """May add to what is saved. It must change nothing in the trial."""

    def on_checkpoint_end(self, checkpoint_dir: str) -> None:
        """An older name for `on_checkpoint_write_end`."""

    def on_checkpoint_write_end(self, checkpoint_dir: str) -> None:
        """A checkpoint is on disk. Later batches may have run since it was taken."""

    def on_checkpoint_upload_end(self, uuid: str) -> None: ...

    def on_trial_shutdown(self) -> None:
        """The worker is about to end, unless it was killed."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None: ...

    def _attach(self, parts: Parts, prefixes: Sequence[str]) -> None:
        """For the ready callbacks, before any restore. Each validation set has a prefix."""

    def _rate_changes(self) -> str | None:
        """For a ready callback that changes learning rates, its options, once it is attached."""
        return None


class Hooks:
    """Calls one hook of every callback, seeded by where the trial is."""

    def __init__(self, callbacks: object, seeds: Seeds, parts: Parts) -> None:
        if not isinstance(callbacks, Mapping) or not all(
            isinstance(callback, PyTorchCallback) for callback in callbacks.values()
        ):
            raise InvalidTrial("build_callbacks must return a dict of names to PyTorchCallbacks.")
        self.callbacks: dict[str, PyTorchCallback] = dict(callbacks)
        self._seeds = seeds
        self._parts = parts
        self._unlike: dict[str, list[list[str]]] = {}
        """Each rank's callbacks, for the hooks in which the ranks differ."""
        self.on_any_rank: set[str] = set()
        """The hooks that some rank listens to. All ranks must merge what those may have changed."""
        self._survey()

    def attach(self, prefixes: Sequence[str]) -> None:
        setup = self._parts.setup
        self._survey()
        for callback in self.callbacks.values():
            callback._attach(self._parts, prefixes)
        changes = [each._rate_changes() for each in self.callbacks.values()]
        require_alike(
            setup.ranks.allgather(sorted(filter(None, changes))),
            "callbacks that change the learning rate",
            "Their weights would drift apart, so build the same ones on every rank.",
            refuse=setup.scheme.refuses_unlike_ranks,
        )

    def listeners(self, hook: str) -> list[Callable[..., None]]:
        return list(self._listeners(hook).values())

    def run(self, hook: str, batches: int, *arguments: object) -> None:
        listeners = self.listeners(hook)
        if not listeners:
            return
        self._seeds.stream(hook)(batches)
        with self._checking_calls(hook):
            for listener in reversed(listeners) if hook == "on_trial_shutdown" else listeners:
                if hook == "on_training_epoch_start" and not inspect.signature(listener).parameters:
                    listener()
                else:
                    listener(*arguments)

    def _listeners(self, hook: str) -> dict[str, Callable[..., None]]:
        methods = {name: getattr(callback, hook) for name, callback in self.callbacks.items()}
        unused = getattr(PyTorchCallback, hook)
        return {
            n: each for n, each in methods.items() if getattr(each, "__func__", 0) is not unused
        }

    def _survey(self) -> None:
        """Learn which callbacks each rank has for each hook. All ranks must call this."""
        own = {
            hook: [f"{name} {type(self.callbacks[name])}" for name in self._listeners(hook)]
            for hook in vars(PyTorchCallback)
            if hook.startswith("on_")
        }
        everyone, self._unlike = self._parts.setup.ranks.allgather(own), {}
        for hook in own:
            by_rank = [theirs[hook] for theirs in everyone]
            if any(by_rank):
                self.on_any_rank.add(hook)
            if hook in _ON_FIRST_RANK:
                by_rank[1:] = [[] for _ in by_rank[1:]]
            if by_rank.count(by_rank[0]) < len(by_rank):
                self._unlike[hook] = by_rank

    def _checking_calls(self, hook: str) -> contextlib.AbstractContextManager[None]:
        """Turn a call that other ranks would never answer into an error."""
        by_rank = self._unlike.get(hook)
        if by_rank and self._parts.setup.scheme.refuses_unlike_ranks:
            if [] in by_rank:
                return self._parts.distributed._without(hook, by_rank.index([]))
            if hook != "on_trial_shutdown":  # By then another rank may be gone.
                return self._parts.distributed._voting(hook)
        return contextlib.nullcontext()


def require_number(
    callback: PyTorchCallback,
    name: str,
    value: Any,
    least: float = -math.inf,
    most: float = math.inf,
    *,
    whole: bool = False,
) -> None:
    kind, noun = (numbers.Integral, "whole number") if whole else (numbers.Real, "number")
    if not (isinstance(value, kind) and least <= float(value) <= most):
        ends = {"from": least, "to": most}
        span = "".join(f" {word} {end:g}" for word, end in ends.items() if math.isfinite(end))
        raise InvalidTrial(
            f"{type(callback).__name__} has {name}={value!r:.60}. Give a {noun}{span}."
        )


def chosen_optimizers(callback: PyTorchCallback, parts: Parts, optimizer: Any) -> list[Any]:
    """The one that a ready callback was given, or else all."""
    wrapped = parts.optimization.optimizers
    if optimizer is not None and not any(optimizer is each for each in wrapped):
        raise InvalidTrial(
            f"The optimizer of {type(callback).__name__} is not wrapped. "
            "Pass it to context.wrap_optimizer first."
        )
    return wrapped if optimizer is None else [optimizer]


def described(kind: str, parts: Parts, optimizers: list[Any], **options: object) -> str:
    """A ready callback and its options, in words that are the same on every rank."""
    options["optimizers"] = list(map(parts.optimization.optimizers.index, optimizers))
    return f"{kind}({', '.join(f'{name}={value}' for name, value in options.items())})"
