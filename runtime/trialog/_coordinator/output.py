"""Follows what an open trial's workers print."""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import Self

import trio

from trialog._coordinator.log import TrialLog
from trialog._store.folder import Folder
from trialog._store.printed import OutputLine, OutputReader

_POLL_SECONDS = 0.1
_LINES_AT_ONCE = 1000


class OutputFollower:
    """Iterates over printed lines. Unlike an async generator, it needs no closing."""

    def __init__(self, log: TrialLog, follow: bool) -> None:
        self._log, self._follow = log, follow
        folder = log.folder
        # A bucket may be a second behind its cache, which is there while the trial is open.
        self._reader = OutputReader(folder if log.is_closed else Folder(folder.disk, folder.local))
        self._unread: Iterator[OutputLine] = iter(())
        self._is_last = False
        self._ready: deque[OutputLine] = deque()

    async def next_lines(self) -> list[OutputLine]:
        """Wait for some lines. There are none at the end."""
        has_looked = False
        while not (lines := await self._log.platform.offload(self._take)) and not self._is_last:
            await trio.sleep(_POLL_SECONDS * has_looked)
            self._is_last, has_looked = self._log.is_closed or not self._follow, True
            self._unread = self._reader.read(last=self._is_last)
        return lines

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> OutputLine:
        if not self._ready:
            self._ready.extend(await self.next_lines())
        if not self._ready:
            raise StopAsyncIteration
        return self._ready.popleft()

    async def aclose(self) -> None:
        """Do nothing. This lets callers use `contextlib.aclosing`."""

    def _take(self) -> list[OutputLine]:
        return list(itertools.islice(self._unread, _LINES_AT_ONCE))
