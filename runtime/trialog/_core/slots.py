"""The types that say which slots a runtime has, and which launcher starts its workers."""

from collections.abc import Sequence
from typing import Literal

from attrs import frozen


@frozen
class SingleTrialSlots:
    """The slots of a runtime that runs one trial at a time: as many as that trial asks for."""

    device: str = "auto"


SlotSpec = int | Sequence[str] | SingleTrialSlots | None
LauncherName = Literal["local", "ray"]
