"""Undoes a `load_state_dict` that has replaced an object which others still hold."""

import collections
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from trialog._engine.state.found import memory

_DICTS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)


def pour(
    old: Any,
    new: Any,
    keeps: Callable[[Any], bool] = lambda _: True,
    has_moved: Callable[[Any, Any], bool] = lambda holder, key: False,
    depth: int = 64,
) -> Any:
    """Return an object with the value of `new`, which has the identity of `old` where it can.

    An object of `old` is reused only if `keeps` says so, and not if it `has_moved` from its place.
    """
    if old is new or type(old) is not type(new) or not depth:
        return new

    def inner(key: Any, then: Any, now: Any) -> Any:
        return now if has_moved(old, key) else pour(then, now, keeps, has_moved, depth - 1)

    if isinstance(old, torch.Tensor | np.ndarray):
        is_there = not isinstance(old, torch.Tensor) or old.device == new.device
        if not (keeps(old) and is_there and memory.fits(old, new)):
            return new
        memory.copy_into(old, new)
        return old
    target = old if keeps(old) else new
    if type(old) in _DICTS:
        items = {k: inner(k, old[k], each) if k in old else each for k, each in new.items()}
        target.clear()
        for key, each in items.items():
            target[key] = each
    elif type(old) is list:
        target[:] = [inner(i, old[i], each) if i < len(old) else each for i, each in enumerate(new)]
    elif target is old and type(old) in (set, collections.deque):
        old.clear()
        (old.update if type(old) is set else old.extend)(new)
    elif target is old and hasattr(old, "__dict__") and not callable(old):
        pour(vars(old), vars(new), lambda it: it is vars(old) or keeps(it), has_moved, depth - 1)
    else:
        return new
    return target
