"""Routes each worker's messages to the callback of its launch. Every launcher uses this."""

from trialog._coordinator.platform import Deliver
from trialog_wire.messages import Exited, FromWorker


class MessageRouter:
    """Delivers messages by launch, and drops those of a launch that has ended or is unknown."""

    def __init__(self) -> None:
        self._callbacks: dict[str, Deliver] = {}

    def connect(self, launch: str, deliver: Deliver) -> None:
        self._callbacks[launch] = deliver

    def route(self, launch: str, message: FromWorker) -> None:
        if launch in self._callbacks:
            self._callbacks[launch](message)

    def disconnect(self, exited: Exited) -> None:
        """Deliver the exit as the launch's last message."""
        if deliver := self._callbacks.pop(exited.launch, None):
            deliver(exited)
