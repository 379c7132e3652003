"""The ways to say which slots a runtime has."""

from collections.abc import Sequence
from typing import Literal

from attrs import frozen


@frozen
class SingleTrialSlots:
    """For a runtime with one trial at a time: as many slots as that asks for."""

    device: str = "auto"


SlotSpec = int | Sequence[str] | SingleTrialSlots | None
LauncherName = Literal["local", "ray"]
