"""Background tasks that outlive the cancellation of the code that needs them."""

import contextlib
from collections.abc import AsyncIterator

import trio


async def hold_nursery(stop: trio.CancelScope, task_status: trio.TaskStatus[trio.Nursery]) -> None:
    """Keep a nursery open until `stop` is cancelled. Run this with `nursery.start`."""
    with stop:
        async with trio.open_nursery() as nursery:
            task_status.started(nursery)
            await trio.sleep_forever()


@contextlib.asynccontextmanager
async def background_tasks() -> AsyncIterator[trio.Nursery]:
    """A nursery that the host's cancellation does not reach, and that wraps none of its errors."""
    stop, error = trio.CancelScope(shield=True), None
    async with trio.open_nursery() as outer:
        try:
            with trio.CancelScope(shield=True):
                inner = await outer.start(hold_nursery, stop)
            yield inner
        except BaseException as caught:
            error = caught
        finally:
            stop.cancel()
    if error:
        raise error
