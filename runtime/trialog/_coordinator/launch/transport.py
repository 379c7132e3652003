"""One ZeroMQ socket for all the workers of a runtime."""

from collections.abc import Callable
from typing import NoReturn

import trio
import zmq
from zmq.utils import z85

from trialog_wire.codec import FROM_WORKER, MAX_MESSAGE, TO_WORKER
from trialog_wire.messages import FromWorker, Keys, ToWorker, Undecodable
from trialog_wire.schema import WireError

_EVENTS, _POLLIN, _DONTWAIT = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.DONTWAIT)
_MORE = int(zmq.SNDMORE) | _DONTWAIT

Route = Callable[[str, FromWorker], None]


class Transport:
    """Sends messages to workers, and passes theirs to `route` with the name of their launch.

    It accepts anyone who can reach its address, so give it an address in a private folder.
    """

    def __init__(self, route: Route) -> None:
        self._route = route
        self._context = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, 8)
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.set(zmq.LINGER, 0)
        self._socket.set(zmq.MAXMSGSIZE, MAX_MESSAGE)

    def listen(self, address: str) -> str:
        """Bind to an address, and return it with any wildcard port filled in."""
        self._socket.bind(address)
        return self._socket.get_string(zmq.LAST_ENDPOINT)

    @trio.lowlevel.enable_ki_protection  # Ctrl-C must go to the host's task, which shuts down.
    async def receive_forever(self) -> NoReturn:
        await _serve(self._socket, self.drain)

    def send(self, launch: str, message: ToWorker) -> None:
        body = TO_WORKER.encode(message)
        self._socket.send(launch.encode(), _MORE)
        self._socket.send(body, _DONTWAIT)
        self.drain()

    def drain(self) -> None:
        """Route every message that has arrived.

        This must follow each send: the descriptor is edge-triggered, and a send can use up the
        edge.
        """
        while _has_message(self._socket):
            launch, body = self._receive()
            try:
                message = FROM_WORKER.decode(body)
            except WireError as error:
                message = Undecodable(str(error))
            self._route(launch, message)

    def close(self) -> None:
        self._context.destroy(linger=0)

    def _receive(self) -> tuple[str, bytes]:
        identity, *parts = self._socket.recv_multipart(_DONTWAIT)
        return identity.decode(errors="replace").partition("/")[0], b"".join(parts)


class EncryptedTransport(Transport):
    """Encrypted by CURVE, and open only to launches that hold a key of their own."""

    def __init__(self, route: Route) -> None:
        super().__init__(route)
        self._admitted: dict[bytes, str] = {}
        # Without this authentication (ZAP) handler, a CURVE server accepts any client.
        self._zap = self._context.socket(zmq.REP)
        self._zap.bind("inproc://zeromq.zap.01")
        self._public, self._socket.curve_secretkey = zmq.curve_keypair()
        self._socket.curve_server = True
        self._socket.zap_domain = b"trialog"

    def admit(self, launch: str) -> Keys:
        """Create the keys with which one launch may connect."""
        public, secret = zmq.curve_keypair()
        self._admitted[z85.decode(public)] = launch
        return Keys(self._public, public, secret)

    def revoke(self, keys: Keys) -> None:
        self._admitted.pop(z85.decode(keys.public), None)

    @trio.lowlevel.enable_ki_protection
    async def admit_forever(self) -> NoReturn:
        await _serve(self._zap, self._authenticate)

    def _authenticate(self) -> None:
        while _has_message(self._zap):
            version, request, *_, mechanism, key = self._zap.recv_multipart(_DONTWAIT)
            launch = self._admitted.get(key, "") if mechanism == b"CURVE" else ""
            status = b"200" if launch else b"400"
            self._zap.send_multipart([version, request, status, b"", launch.encode(), b""])

    def _receive(self) -> tuple[str, bytes]:
        """Attribute a message to the launch that owns its key, whatever identity it claims."""
        last = self._socket.recv_multipart(_DONTWAIT, copy=False)[-1]
        return str(last.get("User-Id")), last.bytes


async def _serve(socket: zmq.Socket[bytes], drain: Callable[[], None]) -> NoReturn:
    descriptor = socket.fileno()
    while True:
        drain()
        await trio.lowlevel.wait_readable(descriptor)


def _has_message(socket: zmq.Socket[bytes]) -> bool:
    return bool(int(socket.get(_EVENTS)) & _POLLIN)
