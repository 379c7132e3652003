"""Checks the values that a script's half-run statements hold, which no restore can reach.

In `history.append(train())`, Python has fetched `history` before the loop in `train` begins. A
resume then replaces that list with the saved one, and the result would go into the wrong list.
"""

import ast
import gc
import itertools
from collections.abc import Iterator, Sequence
from types import BuiltinMethodType, CellType, FrameType
from typing import Any

from trialog._engine.script import frames as framing
from trialog._engine.script.host import Unusable
from trialog._engine.script.source import Site
from trialog._engine.state.found import kinds
from trialog._engine.state.found.libraries import OwnCode


class PendingValues:
    """Notes such values on a resume's way in, and compares them once all is restored."""

    def __init__(self, outermost: FrameType, statement: ast.For | None, own: OwnCode) -> None:
        """Only what runs inside the outermost loop's `statement` is of concern."""
        self._outermost, self._statement, self._own = outermost, statement, own
        self._seen: dict[tuple[FrameType, ast.expr], Any] = {}

    def note(self, frames: Sequence[FrameType]) -> None:
        """Call this before each restore on the way to the checkpoint's loop. Raises `Unusable`."""
        if self._statement is None:  # A library's loops hold nothing in this way.
            return
        for frame in frames[frames.index(self._outermost) :]:
            site = Site.of(frame)
            nodes = site.nodes
            nodes = nodes[nodes.index(self._statement) :] if frame is self._outermost else nodes
            for each in _contexts(nodes):
                self._require_stock(frame, each)
            for each in _evaluated_before(nodes) if frame is not frames[-1] else ():
                if any(isinstance(it, ast.Call | ast.NamedExpr) for it in ast.walk(each)):
                    raise _needs(site, each)
                if (frame, each) not in self._seen:
                    self._seen[frame, each] = _value(frame, each)

    def check(self, frames: Sequence[FrameType]) -> None:
        """Call this after the last restore. Raises `Unusable`."""
        for (frame, expression), held in self._seen.items():
            now = _value(frame, expression)
            if type(held) is type(now) is BuiltinMethodType:
                held, now = held.__self__, now.__self__
            if not kinds.same(held, now) and not _takes_place(held, now, frames):
                raise _needs(Site.of(frame), expression)

    def _require_stock(self, frame: FrameType, context: ast.expr) -> None:
        """Refuse a `with` that keeps state: one of the user's own, or a temporary folder."""
        called = context.func if isinstance(context, ast.Call) else context
        if not any(isinstance(each, ast.Call) for each in ast.walk(called)):
            module = getattr(_value(frame, called), "__module__", None)
            if module in self._own or module == "tempfile":
                raise Unusable(
                    f"it does not hold what `with {ast.unparse(context):.60}` keeps, in "
                    f"{frame.f_code.co_filename}, line {context.lineno}"
                )


def _needs(site: Site, expression: ast.expr) -> Unusable:
    return Unusable(
        f"{site} holds `{ast.unparse(expression):.60}` while the loop runs (to mend that, assign "
        "the loop's result to a variable first)"
    )


def _contexts(nodes: Sequence[ast.AST]) -> Iterator[ast.expr]:
    for node, child in itertools.pairwise(nodes):
        if isinstance(node, ast.With) and child in node.body:
            yield from (each.context_expr for each in node.items)


def _evaluated_before(nodes: Sequence[ast.AST]) -> Iterator[ast.expr]:
    """Yield the parts of the innermost statement that are evaluated before its innermost node."""
    last = max(place for place, node in enumerate(nodes) if isinstance(node, ast.stmt))
    for node, child in itertools.pairwise(nodes[last:]):
        if isinstance(node, ast.AugAssign):
            yield node.target
        elif isinstance(node, ast.expr) and not isinstance(
            node, ast.IfExp | ast.BoolOp | ast.NamedExpr
        ):
            for each in ast.iter_child_nodes(node):
                part = each.value if isinstance(each, ast.keyword | ast.FormattedValue) else each
                if each is not child and isinstance(part, ast.expr) and _is_before(part, child):
                    yield part.value if isinstance(part, ast.Starred) else part


def _is_before(a: Any, b: Any) -> bool:
    return bool((a.lineno, a.col_offset) < (b.lineno, b.col_offset))


def _value(frame: FrameType, expression: ast.expr) -> Any:
    """Evaluate an expression that has no calls, as the frame would."""
    is_module = frame.f_locals is frame.f_globals
    try:
        return eval(
            ast.unparse(expression), frame.f_globals, None if is_module else framing.read(frame)
        )
    except Exception:
        raise _needs(Site.of(frame), expression) from None


def _takes_place(held: Any, restored: Any, frames: Sequence[FrameType]) -> bool:
    """Fill a held list from the restored one, and put it wherever that is. Say whether it could."""
    if not (type(held) is type(restored) is list):
        return False
    address = id(restored)  # A comprehension that named the list would be one of its holders.
    holders = [
        vars(it) if hasattr(it, "__dict__") and not isinstance(it, dict) else it
        for it in gc.get_referrers(restored)
    ]
    if not all(isinstance(each, dict | list | CellType | FrameType) for each in holders):
        return False
    held[:] = restored
    for holder in holders:
        if isinstance(holder, CellType):
            holder.cell_contents = held
        elif not isinstance(holder, FrameType):
            items = holder.items() if isinstance(holder, dict) else enumerate(holder)
            for key in [key for key, each in items if id(each) == address]:
                holder[key] = held
    for frame in framing.by_name(frames).values():
        framing.write(
            frame, {k: held for k, it in framing.read(frame).items() if id(it) == address}
        )
    return True
