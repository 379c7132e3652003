"""Waiting for something to change."""

import contextlib
import math

import trio

_FOREVER = contextlib.nullcontext()


class Bell:
    """Wakes whoever waits now. Check the condition first, with no await before `wait`."""

    def __init__(self) -> None:
        self._waiters = trio.lowlevel.ParkingLot()

    def ring(self) -> None:
        self._waiters.unpark_all()

    async def wait(self, seconds: float = math.inf) -> bool:
        """Return whether it rang in time."""
        return await self.wait_until(trio.current_time() + seconds)

    async def wait_until(self, deadline: float) -> bool:
        with trio.move_on_at(deadline) if deadline < math.inf else _FOREVER:
            await self._waiters.park()
            return True
        return False
