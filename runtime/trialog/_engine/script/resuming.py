"""Takes a script from the start of its outermost loop back to the place of its checkpoint.

Each marked loop on the way passes over its finished items and restores the checkpoint. The lines
between two loops then run again, since they open the inner loop, and the next restore undoes them.
"""

import logging
from collections.abc import Callable
from typing import Any

from trialog._engine.script.host import Unusable
from trialog._engine.script.iterating import iterators
from trialog._engine.script.loop import Loop, is_plain, set_values
from trialog._engine.script.saving.pending import PendingValues
from trialog._engine.script.saving.variables import ScriptState


class Resume:
    """One way back in. `outline` has what is known of each open loop before any is unpickled."""

    def __init__(
        self,
        state: ScriptState,
        outermost: Loop,
        outline: list[dict[str, Any]],
        read: Callable[[], dict[str, Any]],
    ) -> None:
        """`read` gives the checkpoint's found state, with tensors of its own each time."""
        self._state, self._outline, self._read = state, outline, read
        self._pending = PendingValues(outermost.frames[-1], outermost.statement, state.own)
        self.is_done = self._is_forked = False

    def enter(self, loops: list[Loop]) -> None:
        """Bring the last of the open `loops` to its place as it begins. Raises `Unusable`."""
        loop, depth = loops[-1], len(loops) - 1
        parent, place = loop.parent, self._outline[depth]
        if parent and len(parent.finished) < self._outline[depth - 1]["finished"]:
            values = self._restore(loop, is_last=False)[depth - 1]["finished"][len(parent.finished)]
            set_values(loop.frames, values)
            loop.is_empty = True
            return
        found = loop.is_batches, loop.site.code.co_name, loop.is_read_again
        if found != (place["is_batches"], place["function"], place["is_read_again"]):
            raise Unusable(f"the script now comes to another loop, in {loop.site}")
        is_last = depth == len(self._outline) - 1
        if loop.is_read_again:
            self._read_again(loop, place, is_last=is_last)
        self._pending.note(loop.frames)
        places = self._restore(loop, is_last=is_last)
        if is_last:
            self._pending.check(loop.frames)
            for each, saved in zip(loops, places, strict=True):
                self._take_place(each, saved)
            self.is_done = True
            return
        set_values(loop.frames, places[depth]["values"])
        loop.index = place["index"]
        loop.item = loop.item if loop.is_read_again else places[depth]["item"]

    def _restore(self, loop: Loop, *, is_last: bool) -> Any:
        stored = self._read()
        self._is_forked = stored["inputs"] != self._state.inputs
        return self._state.restore(stored, loop.frames, is_last=is_last)

    def _read_again(self, loop: Loop, place: dict[str, Any], *, is_last: bool) -> None:
        while loop.index < place["index"] and loop.has_item():
            loop.item = loop.take()
        if place["taken"] > place["index"]:
            loop.has_item()
        if loop.digest != place["digest"] or (loop.parent and not is_plain(loop.item)):
            raise Unusable(f"the loop of {loop.site} does not give the same items again")
        if is_last:
            loop.has_item()

    def _take_place(self, loop: Loop, place: dict[str, Any]) -> None:
        loop.index, loop.values, loop.finished = place["index"], place["values"], place["finished"]
        if loop.is_read_again:
            return
        fresh, saved, taken = loop.iterator, place["iterator"], place["taken"]
        if self._is_forked and loop.parent is None:
            saved = iterators.extended(saved, fresh, taken)
            if saved is place["iterator"] and not iterators.passes_in(saved):
                self._warn_unless_counting(loop, saved)
        iterators.hand_over_bars(fresh, saved, taken)
        loop.follow(saved)
        loop.ahead, loop.item = place["ahead"], place["item"]

    def _warn_unless_counting(self, loop: Loop, saved: object) -> None:
        if type(saved).__name__ != "count":
            logging.getLogger("trialog").warning(
                f"{loop.site}: the loop goes on with the {type(saved).__name__} that it began "
                "with, so new args do not change its length. To make it longer by a fork, loop "
                "over zip(range(n), items)."
            )
