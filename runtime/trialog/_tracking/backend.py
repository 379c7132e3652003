"""What a sender asks of each tracker's backend."""

from pathlib import Path
from typing import Any, NamedTuple, Protocol

from trialog._core.state import Status
from trialog._inspect.scalars import ScalarRow

FAILURES = ("failed", "invalid_hp", "out_of_memory")


class Run(NamedTuple):
    """A trial, as a tracker knows it."""

    trial_id: str
    name: str
    local: Path | None
    """The folder that has the trial's `output/`."""


class Description(NamedTuple):
    """A trial's config and status, as of some event."""

    config: dict[str, Any]
    status: Status
    step: int
    time: float


class Backend(Protocol):
    """Gets a trial's whole history in order, each time a sender starts.

    It must leave out what its tracker has already. Any method may raise or hang.
    """

    def add(self, row: ScalarRow) -> None:
        """Take the next row."""

    def describe(self, description: Description) -> None:
        """Take the config and the status, one of which has changed."""

    def flush(self) -> None:
        """Send all that was given so far."""

    def finish(self) -> None:
        """Return once the tracker has it all. This follows a `flush`."""
