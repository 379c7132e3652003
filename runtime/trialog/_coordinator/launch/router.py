"""Who hears each message. Every launcher routes through one of these."""

from trialog._coordinator.platform import Deliver
from trialog_wire.messages import Exited, FromWorker


class MessageRouter:
    """Drops what comes from a launch that has ended, or that another runtime made."""

    def __init__(self) -> None:
        self._lines: dict[str, Deliver] = {}

    def connect(self, launch: str, deliver: Deliver) -> None:
        self._lines[launch] = deliver

    def route(self, launch: str, message: FromWorker) -> None:
        if launch in self._lines:
            self._lines[launch](message)

    def disconnect(self, exited: Exited) -> None:
        if deliver := self._lines.pop(exited.launch, None):
            deliver(exited)
