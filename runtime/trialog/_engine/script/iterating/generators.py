"""Saves a suspended generator, such as an endless one around a loader.

Python cannot build a generator in mid-run. So a restore calls its function again, runs it to the
same `yield`, gives it the saved variables, and moves its open loops to their saved places.
"""

import contextlib
import dis
import gc
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType, FunctionType, GeneratorType
from typing import Any

import torch

from trialog._engine.script import frames
from trialog._engine.script.iterating import iterators
from trialog._engine.script.iterating.passes import Loading, Pass
from trialog._engine.state.found import autograd, kinds, pickling
from trialog._engine.state.found.graph import Graph
from trialog._engine.state.found.pickling import Unsavable
from trialog._engine.state.found.references import References

_MOST_TRIES = 16
"""How many items a restarted generator may give before it is at the saved `yield`."""
_ELSEWHERE = "a generator does not come back to the same place"


def install() -> None:
    """Make generators savable."""
    pickling.register(GeneratorType, _reduce, {"generator": _revive, "ended": _ended})


def _reduce(generator: Any, references: References) -> Any:
    if generator.gi_frame is None:
        return _ended, ()
    code, variables = generator.gi_code, frames.read(generator.gi_frame)
    what = f"the generator {code.co_qualname}"
    if generator.gi_running:
        raise Unsavable(f"{what}, which is running")
    held = gc.get_referents(generator)
    function = next(it for it in held if type(it) is FunctionType and it.__code__ is code)
    loops = _loops_of(generator)
    for each in loops:
        if not _can_move(each, references.graph):
            raise Unsavable(f"{what}, which is in a loop over {_what(each)}")
    if len(loops) < _loops_around(code, generator.gi_frame.f_lasti):
        raise Unsavable(f"{what}, whose loop this Python hides")
    own = {name: each for name, each in variables.items() if name not in code.co_freevars}
    if code.co_cellvars and any(type(it) is FunctionType and it.__closure__ for it in own.values()):
        raise Unsavable(f"{what}, which holds a closure")
    if not generator.gi_suspended:
        return _revive, (references.graph, function, None, own, [], None)
    # Starting it again may change its arguments, so it gets copies of its own for that.
    spare = pickling.dump({name: own.get(name) for name in parameters(code)}, references)
    place = _yield_number(generator)
    return _revive, (references.graph, function, (spare.data, spare.tensors), own, loops, place)


def _ended() -> Iterator[Any]:
    generator: Any = (each for each in range(0))
    generator.close()
    return generator  # type: ignore[no-any-return]


def _revive(
    graph: Graph,
    function: Any,
    spare: Any,
    own: dict[str, Any],
    loops: list[Any],
    place: int | None,
) -> Any:
    if place is None:
        return _call(function, own)
    data, tensors = spare
    copies = [each.clone() for each in tensors]
    generator = _call(function, pickling.load(data, copies, graph, autograd.Tripwire()))
    _bring_to(generator, own, loops, place, graph)
    return generator


def _bring_to(
    generator: Any, own: dict[str, Any], loops: list[Any], place: int, graph: Graph
) -> None:
    with _rehearsing([it for each in loops for it in _passes_under(each)]):
        for _ in range(_MOST_TRIES):
            if _yield_number(generator) != place:
                next(generator, None)
    live = _loops_of(generator)
    if _yield_number(generator) != place or len(live) != len(loops):
        raise LookupError(_ELSEWHERE)
    for each, saved in zip(live, loops, strict=True):
        _move(each, saved, graph)
    in_loops = dict(zip(map(id, loops), live, strict=True))
    for each, saved in zip(live, loops, strict=True):  # It may add to a list that it loops over.
        for pair in zip(iterators.walk(saved), iterators.walk(each), strict=False):
            if type(pair[1]) is type(iter([])):
                old, new = (it.__reduce__()[1][0] for it in pair)
                in_loops[id(old)] = new
    frames.write(generator.gi_frame, {k: in_loops.get(id(it), it) for k, it in own.items()})


@contextlib.contextmanager
def _rehearsing(passes: list[Pass]) -> Iterator[None]:
    loading = Loading.current
    before, loading.rehearsed = loading.rehearsed, passes
    try:
        yield
    finally:
        loading.rehearsed = before


def _passes_under(iterator: Any) -> Iterator[Pass]:
    for each in iterators.walk(iterator):
        if isinstance(each, Pass):
            yield each
        elif type(each) is GeneratorType:
            yield from (it for loop in _loops_of(each) for it in _passes_under(loop))


def parameters(code: CodeType) -> tuple[str, ...]:
    stars = (code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + stars]


def _call(function: FunctionType, variables: dict[str, Any]) -> Any:
    code = function.__code__
    names = iter(parameters(code))
    arguments = [variables[it] for it in itertools.islice(names, code.co_argcount)]
    keywords = {it: variables[it] for it in itertools.islice(names, code.co_kwonlyargcount)}
    arguments += variables[next(names)] if code.co_flags & inspect.CO_VARARGS else ()
    keywords |= variables[next(names)] if code.co_flags & inspect.CO_VARKEYWORDS else {}
    return function(*arguments, **keywords)


def _yield_number(generator: Any) -> int | None:
    """At which of its function's `yield`s a generator is suspended, if it is."""
    if not generator.gi_suspended:
        return None
    yields = (it for it in dis.get_instructions(generator.gi_code) if it.opname == "YIELD_VALUE")
    return sum(each.offset <= generator.gi_frame.f_lasti for each in yields)


def _loops_around(code: CodeType, offset: int) -> int:
    steps = dis.get_instructions(code)
    return sum(it.opname == "FOR_ITER" and it.offset < offset < it.argval for it in steps)


def _loops_of(generator: Any) -> list[Any]:
    """The iterators of a generator's open loops. Only the garbage collector can list them."""
    if generator.gi_frame is None:
        return []
    held = [each for each in gc.get_referents(generator) if hasattr(type(each), "__next__")]
    code = generator.gi_code
    for name, value in frames.read(generator.gi_frame).items():
        places = [place for place, each in enumerate(held) if each is value]
        if places and name not in code.co_cellvars + code.co_freevars:
            del held[places[0]]
    return held


def _what(iterator: object) -> str:
    name = type(iterator).__name__
    is_container = type(iterator) in iterators.LISTS | iterators.DICTS
    return f"a {name.partition('_')[0]} of new objects" if is_container else f"a {name}"


def _is_data(item: Any) -> bool:
    return type(item) is torch.Tensor and not item.requires_grad


def _can_move(iterator: Any, graph: Graph) -> bool:
    kind = type(iterator)

    def is_made_alike(item: Any) -> bool:
        return id(item) in graph.by_id or graph.classifier.of(item) is None

    if kind is type(iter(())):
        return all(is_made_alike(it) or _is_data(it) for it in iterator.__reduce__()[1][0])
    if kind in iterators.DICTS:
        rest = iterators.rest_of(iterator)
        return all(
            is_made_alike(it) or (type(it) is tuple and all(map(is_made_alike, it))) for it in rest
        )
    if kind is enumerate and any(type(it) is GeneratorType for it in iterators.walk(iterator)):
        return False
    if parts := iterators.parts_of(iterator):
        return all(_can_move(each, graph) for each in parts)
    movable = GeneratorType, itertools.count, *iterators.RANGES, *iterators.LISTS
    return kind in movable or isinstance(iterator, Pass)


def _move(live: Any, saved: Any, graph: Graph) -> None:
    """Bring an iterator that a generator's loop holds to the place of a saved one."""
    kind = type(live)
    if kind in iterators.DICTS:  # Its pickle is the list of what is left.
        rest = iterators.rest_of(saved)
        count = max(live.__length_hint__() - len(rest), 0)
        next(itertools.islice(live, count, count), None)
        if not kinds.same(tuple(iterators.rest_of(live)), tuple(rest)):
            raise LookupError(_ELSEWHERE)
    elif kind is not type(saved):
        raise LookupError(_ELSEWHERE)
    elif isinstance(live, Pass):
        live.take_place_of(saved)
    elif kind is GeneratorType:
        place, code = _yield_number(saved), saved.gi_code
        if live.gi_code is not code or place is None:
            raise LookupError(_ELSEWHERE)
        own = {k: it for k, it in frames.read(saved.gi_frame).items() if k not in code.co_freevars}
        _bring_to(live, own, _loops_of(saved), place, graph)
    elif kind in iterators.LISTS:
        (_, (items,), _), (_, (wanted,), place) = live.__reduce__(), saved.__reduce__()
        if not kinds.same(items, wanted):
            _refill(items, wanted, graph)
        live.__setstate__(place)
    else:
        _advance(live, saved)
        for pair in zip(iterators.parts_of(live), iterators.parts_of(saved), strict=True):
            _move(*pair, graph)


def _refill(items: Any, wanted: Any, graph: Graph) -> None:
    """Give a new list the saved items. A tuple cannot change, but its tensors can."""
    if id(items) in graph.by_id or (type(items) is tuple and len(items) != len(wanted)):
        raise LookupError(_ELSEWHERE)
    if type(items) is list:
        items[:] = wanted
    for item, saved in zip(items, wanted, strict=True):
        if not kinds.same(item, saved):
            if id(item) in graph.by_id or not (_is_data(item) and _is_data(saved)):
                raise LookupError(_ELSEWHERE)
            item.data = saved


def _advance(live: Any, saved: Any) -> None:
    """Take items from a counter, loading nothing, until it has reached the saved one."""

    def place(iterator: Any) -> Any:
        if type(iterator) in iterators.RANGES:
            rest = iterators.rest_of(iterator)
            return -len(rest), 1, rest
        if type(iterator) is enumerate:
            return iterator.__reduce__()[1][1], 1, None
        is_count = type(iterator) is itertools.count
        return (*iterators.count_arguments(iterator), None) if is_count else (0, 1, None)

    (now, step, _), (wanted, _, _) = place(live), place(saved)
    count, passes = max(round((wanted - now) / step), 0), iterators.passes_in(live)
    for each in passes:
        each.is_dry = True
    next(itertools.islice(live, count, count), None)
    for each in passes:
        each.is_dry = False
    if place(live) != place(saved):
        raise LookupError(_ELSEWHERE)
