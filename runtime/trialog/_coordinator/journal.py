"""A scheduler's decisions, kept in a log of the same kind as a trial's."""

import contextlib
import copy
from pathlib import Path
from typing import Any

from trialog._coordinator.log import AsyncLog
from trialog._coordinator.platform import Platform
from trialog._core.config.parsing import to_plain
from trialog._errors import ConfigError, TrialogError
from trialog._store.journal import lock_file, open_journal
from trialog_wire.events import Event, Recorded


class Journal:
    """The file behind `Runtime.record`. Opening it blocks on the disk."""

    def __init__(self, platform: Platform, path: Path) -> None:
        self._values: dict[str, Any] = {}
        self._platform = platform
        self._path = path
        self._writer = open_journal(
            platform.disk, platform.cloud, path, platform.new_id, self._remember
        )
        self.log = AsyncLog(platform, self._writer)

    def durable(self) -> dict[str, Any]:
        """The records that are on disk. Each is one event, so they are the first ones."""
        return copy.deepcopy(dict(list(self._values.items())[: self._writer.synced]))

    async def record(self, key: str, value: object) -> Any:
        if not isinstance(key, str):
            raise ConfigError(f"The key of a record is {key!r:.60}. Use text.")
        if key not in self._values:
            event = Recorded(to_plain(key, "The key"), to_plain(value, f"The record {key:.60}"))
            self._remember(self.log.append(event))
        await self.log.seal()
        return copy.deepcopy(self._values[key])

    async def close(self) -> None:
        """Close the journal. If only its file was deleted, put that back, to keep the decisions."""

        def restore_if_deleted() -> None:
            if not self._writer.lag and self._platform.disk.exists(lock_file(self._path)):
                self._writer.restore_if_deleted()

        with contextlib.suppress(TrialogError):
            await self._platform.offload(restore_if_deleted)
        await self.log.close()

    def _remember(self, event: Event) -> None:
        if not isinstance(event, Recorded):
            raise ConfigError(f"{self._path} is a trial's log, not a journal. Choose another path.")
        self._values[event.key] = event.value
