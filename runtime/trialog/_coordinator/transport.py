"""One ZeroMQ socket for all the workers of a runtime."""

import contextlib
from collections.abc import Callable
from typing import NoReturn

import trio
import zmq

from trialog_wire.codec import FROM_WORKER, MAX_MESSAGE, TO_WORKER, WireError
from trialog_wire.messages import FromWorker, ToWorker

_EVENTS, _POLLIN, _DONTWAIT = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.DONTWAIT)


class Transport:
    def __init__(self, address: str, deliver: Callable[[str, FromWorker], None]) -> None:
        self.address = address
        self._deliver = deliver
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.set(zmq.LINGER, 0)
        self._socket.set(zmq.MAXMSGSIZE, MAX_MESSAGE)
        self._socket.bind(address)

    @trio.lowlevel.enable_ki_protection
    async def receive_forever(self) -> NoReturn:
        descriptor = self._socket.fileno()
        while True:
            self.drain()
            await trio.lowlevel.wait_readable(descriptor)

    def send(self, launch: str, message: ToWorker) -> None:
        self._socket.send_multipart([launch.encode(), TO_WORKER.encode(message)], _DONTWAIT)
        self.drain()

    def drain(self) -> None:
        """The descriptor is edge-triggered, and a send can use up the edge."""
        while int(self._socket.get(_EVENTS)) & _POLLIN:
            identity, *parts = self._socket.recv_multipart(_DONTWAIT)
            launch = identity.decode(errors="replace").partition("/")[0]
            with contextlib.suppress(WireError):
                self._deliver(launch, FROM_WORKER.decode(b"".join(parts)))

    def close(self) -> None:
        self._socket.close()
        self._context.term()
