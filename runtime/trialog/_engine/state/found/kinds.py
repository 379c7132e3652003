"""How to read and write the fields of each kind of object, one object deep.

Fields are read and written past any method that a class overrides, so no user code runs.
"""

import collections
import contextlib
import operator
import pickle
import random
from collections.abc import Iterable, Iterator
from types import FunctionType, MemberDescriptorType, MethodType
from typing import Any

import numpy as np
import torch

from trialog._engine.state.found import autograd, memory

Fields = dict[Any, Any]
Children = Iterable[tuple[Any, Any]]

INTERNAL = "trialog:"
"""Begins the name of each field that is no attribute or key of the object."""
ITEMS = "trialog:items"
ORDER = "trialog:order"
STATE = "trialog:state"
VALUES = "trialog:values"
LAYOUT = "trialog:layout"
HISTORY = "trialog:history"
ATTRIBUTES = "trialog:attributes"
ABSENT: Any = object()

MODULE_PARTS = ("_modules", "_parameters", "_buffers")
BOOKKEEPING = frozenset(
    name for name, each in vars(torch.nn.Module()).items() if isinstance(each, dict | set)
)
"""The containers that every module has, most of which stay empty."""
_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_BY_VALUE = (int, str, bytes, range, torch.Size, torch.device, MethodType)


class Items(tuple[Any, ...]):
    """The members of a list or a set, as one field."""


class Variables(dict[str, Any]):
    """A copy of a function's variables, which are saved one by one, as globals are."""


def same(a: Any, b: Any) -> bool:
    """Whether a field is as it was: the same object, or a plain value with the same bits."""
    kind = type(a)
    if a is b or kind is not type(b):
        return a is b
    if kind in _BY_VALUE:
        return bool(a == b)
    if kind is Items or kind is tuple:
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(same, a, b)))
    if issubclass(kind, np.generic):
        return bool(a.tobytes() == b.tobytes())
    return (kind is float or kind is complex) and repr(a) == repr(b)


def differing(then: Fields, now: Fields) -> list[Any]:
    """The keys that were set, added or removed."""
    if (
        len(then) == len(now)
        and all(map(operator.is_, then.values(), now.values()))
        and all(map(operator.is_, then, now))
    ):
        return []
    get = then.get
    keys = [
        k for k, new in now.items() if (old := get(k, ABSENT)) is not new and not same(old, new)
    ]
    return keys + [key for key in then if key not in now]


class Kind:
    """The base of kinds, and the kind of an object that is referred to but never entered."""

    is_container = False
    """Its changes are saved together, and it counts as a part of the object that holds it."""
    can_change = False

    def __init__(self, name: str) -> None:
        self.name = name

    def read(self, obj: Any) -> Fields:
        return {}

    def children(self, fields: Fields) -> Children:
        """The objects that the fields hold, each with the step that leads to it."""
        return fields.items()

    def child(self, fields: Fields, step: Any) -> Any:
        return fields[step]

    def changed(self, then: Fields, now: Fields) -> list[Any]:
        return differing(then, now)

    def write(self, obj: Any, key: Any, value: Any) -> None:
        """Set a field, or remove it if `value` is `ABSENT`."""
        raise NotImplementedError


class Parts(Kind):
    """An object that cannot change but holds others, such as a bound method."""

    def __init__(self, *names: str) -> None:
        super().__init__("parts")
        self._names = names

    def read(self, obj: Any) -> Fields:
        return {name: getattr(obj, name, None) for name in self._names}


class Function(Kind):
    """A function of the trial's own code."""

    def read(self, obj: FunctionType) -> Fields:
        cells = zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True)
        names = "__defaults__", "__kwdefaults__", "__dict__", "__globals__"
        return dict(cells) | {name: getattr(obj, name) for name in names}


class Cell(Kind):
    """A variable of a closure."""

    is_container = can_change = True

    def read(self, obj: Any) -> Fields:
        with contextlib.suppress(ValueError):
            return {STATE: obj.cell_contents}
        return {}

    def write(self, obj: Any, key: Any, value: Any) -> None:
        if value is ABSENT:
            del obj.cell_contents
        else:
            obj.cell_contents = value


class Instance(Kind):
    """An object of one class, with attributes in its `__dict__` or in slots."""

    can_change = True

    def __init__(self, kind: type) -> None:
        super().__init__("object")
        self._has_dict = kind.__dictoffset__ != 0
        self.slots = {
            name: each
            for base in kind.__mro__
            if "__slots__" in vars(base)
            for name, each in vars(base).items()
            if type(each) is MemberDescriptorType
        }

    def read(self, obj: Any) -> Fields:
        fields: Fields = {"__class__": type(obj)}
        if self._has_dict:
            fields.update(object.__getattribute__(obj, "__dict__"))
        for name, slot in self.slots.items():
            with contextlib.suppress(AttributeError):
                fields[name] = slot.__get__(obj)
        return fields

    def write(self, obj: Any, key: Any, value: Any) -> None:
        if key == "__class__":
            vars(object)["__class__"].__set__(obj, value)
        elif key not in self.slots:
            _put(dict, object.__getattribute__(obj, "__dict__"), key, value)
        elif value is ABSENT:
            self.slots[key].__delete__(obj)
        else:
            self.slots[key].__set__(obj, value)


class Module(Instance):
    """A `torch.nn.Module`."""


class Wrapper(Module):
    """A wrapper whose own flags have their other half outside Python, as DDP's have."""

    can_change = False

    def children(self, fields: Fields) -> Children:
        return [(name, fields[name]) for name in MODULE_PARTS]


class Scripted(Kind):
    """A TorchScript module, whose tensors are held by compiled code."""

    def read(self, obj: torch.nn.Module) -> Fields:
        return dict(obj.named_parameters()) | dict(obj.named_buffers())


class Mapping(Kind):
    """A dict. `base` is the built-in class whose methods are used."""

    is_container = can_change = True

    def __init__(self, base: Any) -> None:
        super().__init__("dict")
        self._base = base

    def read(self, obj: Any) -> Fields:
        return obj.copy() if type(obj) is dict else dict(self._base.items(obj))

    def children(self, fields: Fields) -> Iterator[tuple[Any, Any]]:
        for place, (key, value) in enumerate(fields.items()):
            if type(key) is not str and type(key) is not int:
                yield (INTERNAL, place, 0), key
            yield key, value

    def child(self, fields: Fields, step: Any) -> Any:
        if type(step) is tuple and step[:1] == (INTERNAL,):
            return list(fields.items())[step[1]][step[2]]
        return fields[step]

    def changed(self, then: Fields, now: Fields) -> list[Any]:
        keys = differing(then, now)
        kept = [key for key in then if key in now] if keys else then
        return keys if all(map(same, kept, now)) else [*keys, ORDER]

    def write(self, obj: Any, key: Any, value: Any) -> None:
        if key is not ORDER and not (type(key) is str and key == ORDER):
            return _put(self._base, obj, key, value)
        fields = self.read(obj)
        self._base.clear(obj)
        for each, item in ({k: fields[k] for k in value if k in fields} | fields).items():
            self._base.__setitem__(obj, each, item)
        return None


class Namespace(Kind):
    """The globals of a module of the trial's own code."""

    can_change = True

    def read(self, obj: Any) -> Fields:
        return dict(obj)

    def children(self, fields: Fields) -> Children:
        return [
            (name, each)
            for name, each in fields.items()
            if not name.startswith("__") or name == "__bases__" or type(each) is FunctionType
        ]

    def changed(self, then: Fields, now: Fields) -> list[Any]:
        # Python and `torch.compile` add such names for their own use.
        return [name for name in differing(then, now) if not name.startswith("__")]

    def write(self, obj: Any, key: Any, value: Any) -> None:
        _put(dict, obj, key, value)


class Class(Namespace):
    """A class of the trial's own code."""

    def read(self, obj: Any) -> Fields:
        return dict(vars(obj), __bases__=obj.__bases__)

    def write(self, obj: Any, key: Any, value: Any) -> None:
        if value is ABSENT:
            type.__delattr__(obj, key)
        else:
            type.__setattr__(obj, key, value)


class Sequence(Kind):
    """A list, a deque or a tuple. `base` is the built-in class whose methods are used."""

    is_container = True

    def __init__(self, base: Any) -> None:
        super().__init__(base.__name__)
        self._base = base
        self.can_change = base not in (tuple, frozenset)

    def read(self, obj: Any) -> Fields:
        return {ITEMS: Items(obj if type(obj) is self._base else self._base.__iter__(obj))}

    def children(self, fields: Fields) -> Children:
        return enumerate(fields[ITEMS])

    def child(self, fields: Fields, step: Any) -> Any:
        return fields[ITEMS][step]

    def write(self, obj: Any, key: Any, value: Any) -> None:
        self._base.clear(obj)
        (self._base.update if self._base is set else self._base.extend)(obj, value)


class Set(Sequence):
    """A set. No path leads through one, since its order may depend on addresses."""

    def children(self, fields: Fields) -> Children:
        return ()


class Generator(Kind):
    """A random generator of `random`, NumPy or torch."""

    can_change = True

    def read(self, obj: Any) -> Fields:
        if isinstance(obj, torch.Generator):
            return {STATE: obj.get_state().numpy().tobytes()}
        if isinstance(obj, random.Random):
            return {STATE: random.Random.getstate(obj)}
        is_legacy = isinstance(obj, np.random.RandomState)
        return {STATE: pickle.dumps(obj.get_state(legacy=False) if is_legacy else obj.state)}

    def children(self, fields: Fields) -> Children:
        return ()

    def write(self, obj: Any, key: Any, value: Any) -> None:
        if isinstance(obj, torch.Generator):
            obj.set_state(torch.frombuffer(bytearray(value), dtype=torch.uint8))
        elif isinstance(obj, random.Random):
            random.Random.setstate(obj, value)
        elif isinstance(obj, np.random.RandomState):
            obj.set_state(pickle.loads(value))
        else:
            obj.state = pickle.loads(value)


class Array(Kind):
    """A NumPy array. Its elements are no field: the graph compares them by their hash."""

    can_change = True


class Tensor(Array):
    """A tensor, with all that it has besides its elements."""

    def read(self, obj: torch.Tensor) -> Fields:
        if type(obj) is torch.nn.Parameter or type(obj) is torch.Tensor:
            return self._read(obj)
        with torch._C.DisableTorchFunctionSubclass():
            return self._read(obj)

    def _read(self, obj: torch.Tensor) -> Fields:
        is_view = obj._base is not None and autograd.is_tracked_view(obj)
        history = None if is_view else obj.grad_fn
        return {
            "__class__": type(obj),
            LAYOUT: layout_of(obj),
            "requires_grad": obj.requires_grad and history is None and not is_view,
            HISTORY: history,
            "grad": None if is_view or history else obj.grad,
            "_backward_hooks": obj._backward_hooks or None,
            "_post_accumulate_grad_hooks": obj._post_accumulate_grad_hooks or None,
            **vars(obj),
        }

    def children(self, fields: Fields) -> Children:
        return fields.items() if fields.get(HISTORY) is None else (fields | {HISTORY: None}).items()

    def changed(self, then: Fields, now: Fields) -> list[Any]:
        # `torch.compile` marks tensors for its own use.
        return [name for name in differing(then, now) if not name.startswith("_dynamo")]

    def write(self, obj: torch.Tensor, key: Any, value: Any) -> None:
        if key == LAYOUT:
            obj.grad = None  # One of the old shape would not fit.
            obj.data = value
        elif key == "requires_grad":
            if obj.is_leaf:
                obj.requires_grad = value
        elif key in _TENSOR_HOOKS:
            setattr(obj, key, collections.OrderedDict() if value is None else value)
        elif key in ("__class__", "grad"):
            setattr(obj, key, value)
        else:
            _put(dict, vars(obj), key, value)


def put_back(kind: Kind, obj: Any, key: Any, then: Fields) -> None:
    """Make one field of an object as it was when `then` was read."""
    is_order = isinstance(kind, Mapping) and type(key) is str and key == ORDER
    kind.write(obj, key, list(then) if is_order else then.get(key, ABSENT))


def layout_of(tensor: torch.Tensor) -> int:
    """A number that changes when a tensor is given other memory, or another shape or dtype."""
    if not memory.is_dense(tensor):
        return 0
    return hash((tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype))


def _put(base: Any, mapping: Any, key: Any, value: Any) -> None:
    if value is not ABSENT:
        base.__setitem__(mapping, key, value)
    elif base.__contains__(mapping, key):
        base.__delitem__(mapping, key)
