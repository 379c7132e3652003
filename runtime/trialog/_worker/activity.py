"""What a worker is doing, in memory that its server can still read after a crash or a hang."""

import contextlib
import mmap
import threading
import time
from collections.abc import Callable, Iterator

from trialog_wire import messages

_BATCH, _WRITING, _WAITING, _COLLECTIVES, _DONE = range(5)
_COUNT_SECONDS = 0.05


class SharedActivity:
    """Shared memory that a worker writes and its fork server reads. Create it before the fork."""

    def __init__(self) -> None:
        self._cells = memoryview(mmap.mmap(-1, 5 * 8)).cast("q")
        self.leave_batch(0)

    @property
    def batch_idx(self) -> int | None:
        return self._cells[_BATCH] if self._cells[_BATCH] >= 0 else None

    @property
    def batches_done(self) -> int:
        return max(self._cells[_BATCH], self._cells[_DONE])

    def read(self) -> messages.Activity:
        cells = self._cells
        return messages.Activity(bool(cells[_WRITING]), bool(cells[_WAITING]), cells[_COLLECTIVES])

    def set_batch(self, batch_idx: int) -> None:
        self._cells[_BATCH] = batch_idx

    def leave_batch(self, done: int) -> None:
        self._cells[_DONE], self._cells[_BATCH] = done, -1

    def set_writing(self, is_writing: bool) -> None:
        self._cells[_WRITING] = is_writing

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Mark the worker as waiting for the other ranks during the block."""
        self._cells[_WAITING] += 1
        try:
            yield
        finally:
            self._cells[_WAITING] -= 1

    def follow_collectives(self, count: Callable[[], int]) -> None:
        """Keep copying `count()`, the number of collective calls begun, into the shared memory.

        A thread polls the count, since the trial may call `torch.distributed` directly.
        """

        def follow() -> None:
            while True:
                self._cells[_COLLECTIVES] = count()
                time.sleep(_COUNT_SECONDS)

        threading.Thread(target=follow, daemon=True).start()
