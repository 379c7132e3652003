"""A worker's connection to its coordinator."""

import threading

import zmq

from trialog_wire.codec import FROM_WORKER, MAX_MESSAGE, TO_WORKER
from trialog_wire.messages import FromWorker, ToWorker


class Link:
    """The main thread listens and speaks. The checkpoint writer speaks on a socket of its own."""

    def __init__(self, address: str, launch: str) -> None:
        self._context = zmq.Context()
        self._address = address
        self._launch = launch
        self._main = self._connect(launch)
        self._side: zmq.Socket[bytes] | None = None

    def send(self, message: FromWorker) -> None:
        socket = self._main
        if threading.current_thread() is not threading.main_thread():
            socket = self._side = self._side or self._connect(f"{self._launch}/writer")
        socket.send(FROM_WORKER.encode(message))

    def receive(self) -> ToWorker:
        return TO_WORKER.decode(self._main.recv())

    def has_message(self) -> bool:
        return bool(int(self._main.get(zmq.EVENTS)) & int(zmq.POLLIN))

    def _connect(self, identity: str) -> zmq.Socket[bytes]:
        socket = self._context.socket(zmq.DEALER)
        socket.set(zmq.ROUTING_ID, identity.encode())
        socket.set(zmq.MAXMSGSIZE, MAX_MESSAGE)
        socket.connect(self._address)
        return socket
