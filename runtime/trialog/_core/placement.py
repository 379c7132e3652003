"""The ways to say which slots a runtime has."""

from collections.abc import Sequence

from attrs import frozen


@frozen
class Sole:
    """For a runtime with one trial at a time: as many slots as that asks for."""

    device: str = "auto"


SlotSpec = int | Sequence[str] | Sole | None
