"""Tensors that are part of an autograd graph, which no checkpoint can hold.

Such a tensor is restored with its value, and with a history that raises if a backward pass reaches
it. Most never see one, as with a loss that is kept only to be printed.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

GRAPH_CUT = "it was taken between a forward pass and its backward pass"
"""Why a checkpoint is of no use once its tripwire is reached."""

History = tuple[bool, list[torch.Tensor]]
"""Whether a backward pass may still come, and if so the parameters that it would reach."""


class GraphWasCut(Exception):
    """A backward pass reached a tensor whose history was lost in a restore."""


class Tripwire:
    """Gives restored tensors a history that notices a backward pass."""

    was_reached = False

    def attach(self, tensor: torch.Tensor, history: History) -> None:
        """Make `tensor` a part of a graph again, in place."""
        is_live, parameters = history
        # `autograd.grad` runs only the nodes that lead to the tensors that it was asked about.
        leaves = torch.zeros((), requires_grad=True), *parameters
        with torch.enable_grad():
            tensor.copy_(_cut(self, is_live, tensor.detach(), *leaves))


class _Cut(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, wire: Tripwire, is_live: bool, value: torch.Tensor, *_: Any) -> Any:
        ctx.wire, ctx.was_freed = wire, not is_live
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        ctx.wire.was_reached = True  # The trial may catch the exception.
        raise GraphWasCut


_cut: Callable[..., torch.Tensor] = _Cut.apply


def has_history(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and (is_tracked_view(tensor) or tensor.grad_fn is not None)


def is_tracked_view(tensor: torch.Tensor) -> bool:
    """Whether a tensor is a view whose gradients go to its base. Its `grad_fn` may be stale."""
    return tensor._base is not None and tensor._base.requires_grad and tensor.requires_grad


def history_of(tensor: torch.Tensor) -> History:
    """No backward pass can come once an earlier one has freed a part of the graph."""
    base = tensor._base if is_tracked_view(tensor) else tensor
    nodes: list[Any] = [None if base is None else base.grad_fn]
    seen: set[Any] = {None}
    for node in nodes:
        if node not in seen:
            if _is_freed(node) or (getattr(node, "was_freed", False)):
                return False, []
            seen.add(node)
            nodes += [each for each, _ in node.next_functions]
    leaves = (getattr(node, "variable", None) for node in dict.fromkeys(nodes))
    return True, [each for each in leaves if isinstance(each, torch.nn.Parameter)]


def _is_freed(node: Any) -> bool:
    try:
        for raw in _saved_tensors(node.__class__):
            # An unpack hook could run a forward pass again, as activation checkpointing does.
            if getattr(getattr(node, raw), "unpack_hook", True) is None:
                getattr(node, raw.replace("_raw_saved_", "_saved_"))
    except RuntimeError:
        return True
    return False


@functools.cache
def _saved_tensors(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]
