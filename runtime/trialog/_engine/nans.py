"""Finds the module, gradient or update in which a NaN or an infinity first appears."""

import functools
import inspect
from collections.abc import Iterable
from pathlib import Path
from types import TracebackType
from typing import Any

import torch
from attrs import evolve
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves

from trialog._failures import DescribedError, describe, is_ours

_NOT_THE_USERS = (f"{Path(torch.__file__).parent}/", "<string>")


class NonFiniteLoss(ArithmeticError):
    """Says where the value that made a loss NaN or infinite first appeared."""


class NanDetector:
    """Watches the models during the batches that lead up to a non-finite loss.

    A non-finite value is ignored unless it reaches the loss, a weight or a retained gradient, since
    masks hold infinities and a scaler discards gradients that overflow.
    """

    def __init__(self, models: list[torch.nn.Module]) -> None:
        self._batch_idx = 0
        self._last_module = ""
        self._last_stack: TracebackType | None = None
        self._forward: NonFiniteLoss | None = None
        self._gradient: NonFiniteLoss | None = None
        self._cause: Exception | None = None
        self._parameters: dict[str, torch.Tensor] = {}
        for index, model in enumerate(models):
            prefix = f"model{index}" if len(models) > 1 else ""
            for name, module in model.named_modules(prefix=prefix):
                label = f"module {name}" if name else "the model"
                label += f" ({type(module).__name__})"
                hook = functools.partial(self._on_forward, label, module is model)
                module.register_forward_hook(hook)
            self._parameters |= model.named_parameters(prefix)
        for name, parameter in self._parameters.items():
            if parameter.requires_grad and not is_lazy(parameter):
                parameter.register_hook(functools.partial(self._on_gradient, name))

    def begin(self, batch_idx: int) -> None:
        self._batch_idx, self._forward, self._gradient = batch_idx, None, None

    def end(self) -> None:
        """After a batch, record the cause if a weight or an accumulated gradient is not finite."""
        for name, parameter in self._parameters.items():
            if self._cause is None and not _finite([parameter, parameter.grad]):
                self._cause = self._forward or self._gradient or self._in_update(name)

    def error(self) -> Exception:
        """The error that names the cause. Call it in place of `end` once a loss is not finite."""
        after = f", after {self._last_module}" if self._last_module else ""
        loss = self._error_in(f"the computing of the loss{after}", self._last_stack)
        return self._cause or self._forward or loss

    def _in_update(self, name: str) -> DescribedError:
        """An error that blames the optimizer's update of a parameter.

        The value may have come from another rank's gradient, so the error is marked as transient,
        which gives that rank's report priority.
        """
        error = self._error_in(f"the optimizer's update of {name}", self._last_stack)
        reported = DescribedError(evolve(describe(error), kind="transient"))
        reported.__cause__ = error
        return reported

    def _on_forward(
        self, label: str, is_model: bool, module: torch.nn.Module, inputs: Any, output: Any
    ) -> None:
        self._last_module = self._last_module if is_model and self._last_module else label
        self._last_stack = _stack()
        if _finite(tree_leaves(output)):
            if is_model:
                self._forward = None
        elif self._forward is None:
            place = "input" if not _finite(tree_leaves(inputs)) else "output"
            place = place if _finite(module.parameters(recurse=False)) else "weights"
            self._forward = self._error_in(f"the {place} of {label}", self._last_stack)

    def _on_gradient(self, name: str, gradient: torch.Tensor) -> None:
        if self._gradient is None and not _finite([gradient]):
            self._gradient = self._error_in(f"the gradient of {name}", _stack() or self._last_stack)

    def _error_in(self, place: str, stack: TracebackType | None) -> NonFiniteLoss:
        message = (
            f"A value that is not finite first appears in {place}, in batch {self._batch_idx}."
        )
        return NonFiniteLoss(message).with_traceback(stack)


def _stack() -> TracebackType | None:
    """The user's current frames as a traceback, so that a debugger can open there later."""
    frame, stack = inspect.currentframe(), None
    while frame is not None:
        if not is_ours(file := frame.f_code.co_filename) and not file.startswith(_NOT_THE_USERS):
            stack = TracebackType(stack, frame, frame.f_lasti, frame.f_lineno)
        frame = frame.f_back
    return stack


def _finite(values: Iterable[object]) -> bool:
    return all(
        bool((each.coalesce().values() if each.is_sparse else each).isfinite().all())
        for each in values
        if isinstance(each, torch.Tensor) and not is_lazy(each)
    )
