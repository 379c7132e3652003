"""A worker's connection to its coordinator."""

import contextlib
import logging
import os
import signal
import threading

import zmq
from zmq.utils.monitor import recv_monitor_message

from trialog_wire.codec import FROM_WORKER, MAX_MESSAGE, TO_WORKER
from trialog_wire.messages import Fork, FromWorker, Notice, ToWorker, Undecodable
from trialog_wire.schema import WireError

_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)
_HANDSHAKE = int(zmq.EVENT_HANDSHAKE_SUCCEEDED)
_HEARTBEAT_MS = 2_000
_CUT_OFF_MS = 20_000
_PRINT_SECONDS = 1


class Connection:
    """A worker's ZeroMQ sockets.

    The main thread sends and receives on one. Sockets are not thread-safe, so the checkpoint
    writer's thread sends on a second one.
    """

    def __init__(self, request: Fork) -> None:
        self._context = zmq.Context()
        self._request = request
        self._main = self._connect(request.launch)
        self._writer: zmq.Socket[bytes] | None = None
        self._writer_lock = threading.Lock()

    def send(self, message: FromWorker) -> None:
        body = FROM_WORKER.encode(message)
        if threading.current_thread() is threading.main_thread():
            self._main.send(body)
            return
        with self._writer_lock:
            self._writer = self._writer or self._connect(f"{self._request.launch}/writer")
            self._writer.send(body)

    def receive(self) -> ToWorker:
        while True:
            try:
                return TO_WORKER.decode(self._main.recv())
            except WireError as error:
                self.send(Undecodable(str(error)))  # The coordinator then ends this worker.

    def has_message(self) -> bool:
        return bool(int(self._main.get(_EVENTS)) & _POLLIN)

    def _connect(self, identity: str) -> zmq.Socket[bytes]:
        socket = self._context.socket(zmq.DEALER)
        socket.set(zmq.ROUTING_ID, identity.encode())
        socket.set(zmq.MAXMSGSIZE, MAX_MESSAGE)
        if keys := self._request.keys:
            socket.curve_serverkey = keys.server
            socket.curve_publickey, socket.curve_secretkey = keys.public, keys.secret
            # libzmq's own threads answer these, so a busy coordinator is not taken for a lost one.
            socket.set(zmq.HEARTBEAT_IVL, _HEARTBEAT_MS)
            socket.set(zmq.HEARTBEAT_TIMEOUT, _CUT_OFF_MS)
            monitor = socket.get_monitor_socket(_HANDSHAKE | zmq.EVENT_DISCONNECTED)
            threading.Thread(target=_end_when_cut_off, args=(monitor,), daemon=True).start()
        socket.connect(self._request.address)
        return socket


class NoticeHandler(logging.Handler):
    """Sends the worker's warnings to the coordinator, since the user may not read its output."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(logging.WARNING)
        self._connection = connection
        self._owner = os.getpid(), threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        if (os.getpid(), threading.get_ident()) == self._owner:
            self._connection.send(Notice(record.getMessage()))
        else:  # A socket belongs to one thread of one process.
            print(record.getMessage())


def _end_when_cut_off(monitor: zmq.Socket[bytes]) -> None:
    """Kill the worker's process group if the connection is not made in time, or is lost later.

    A worker on another machine has no other way to learn that its coordinator is gone.
    """
    if monitor.poll(_CUT_OFF_MS) and recv_monitor_message(monitor)["event"] == _HANDSHAKE:
        monitor.recv_multipart()
    try:  # The output is on shared storage, where the same fault may make a write hang.
        (printer := threading.Thread(target=_print_cut_off, daemon=True)).start()
        printer.join(_PRINT_SECONDS)
    finally:
        os.killpg(0, signal.SIGKILL)


def _print_cut_off() -> None:
    with contextlib.suppress(OSError):
        os.write(2, b"This worker is cut off from its coordinator, so it ends.\n")
