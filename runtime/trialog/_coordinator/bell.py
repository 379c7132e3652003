"""Waiting for something to change."""

import math

import trio


class Bell:
    """Wakes whoever waits now. Check the condition first, with no await before `wait`."""

    def __init__(self) -> None:
        self._waiters = trio.lowlevel.ParkingLot()

    def ring(self) -> None:
        self._waiters.unpark_all()

    async def wait(self, seconds: float = math.inf) -> bool:
        """Return whether it rang in time."""
        with trio.move_on_after(max(seconds, 0)):
            await self._waiters.park()
            return True
        return False
