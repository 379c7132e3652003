"""The coordinator's side of the fork server's protocol, for a local server or one on a Ray node."""

import signal
from collections.abc import Callable

import msgpack
from attrs import define

from trialog._coordinator.launch.router import MessageRouter
from trialog._coordinator.launch.transport import Transport
from trialog._coordinator.platform import Deliver
from trialog._errors import ProtocolError
from trialog_wire import messages
from trialog_wire.codec import FROM_SERVER, TO_SERVER, pack
from trialog_wire.version import VERSION

_ADVICE = (
    "Install the same version on every machine, and start the coordinator again if trialog was "
    "upgraded while it ran."
)


@define
class ForkedWorker:
    """The `Process` of a forked worker. `pid` is 0 until the server has reported the fork."""

    server: "ForkServerClient"
    launch: str
    pid: int = 0

    def send(self, message: messages.ToWorker) -> None:
        self.server.transport.send(self.launch, message)

    def kill(self, *, want_stack: bool = False) -> None:
        self.server.send(messages.Kill(self.launch, want_stack))


class ForkServerClient:
    """Sends requests to one fork server, and tracks its workers from its reports."""

    def __init__(
        self, transport: Transport, router: MessageRouter, write: Callable[[bytes], object]
    ) -> None:
        """`write` sends bytes to the server. If the server dies, the owner calls `lose_all`."""
        self.transport = transport
        self.gpus: int | None = None
        """The number of GPUs on the server's machine, or None until the server is ready."""
        self.variables_read = frozenset[str]()
        self.alive: dict[str, ForkedWorker] = {}
        self._router = router
        self._write = write
        self._reports = msgpack.Unpacker()

    def fork(self, request: messages.Fork, deliver: Deliver) -> ForkedWorker:
        process = self.alive[request.launch] = ForkedWorker(self, request.launch)
        self._router.connect(request.launch, deliver)
        self.send(request)
        return process

    def send(self, request: messages.ToServer) -> None:
        self._write(pack(TO_SERVER.encode(request)))

    def feed(self, data: bytes) -> None:
        """Handle bytes from the server. After a `ProtocolError`, the server cannot be used."""
        self._reports.feed(data)
        for report in self._decoded():
            match report:
                case messages.Serving(_, version) if version != VERSION:
                    raise ProtocolError(
                        f"The workers have trialog {version:.40}, and their coordinator has "
                        f"{VERSION}. {_ADVICE}"
                    )
                case messages.Serving(gpus):
                    self.gpus, self.variables_read = gpus, frozenset(report.variables_read)
                case messages.Forked(launch, pid):
                    self.alive[launch].pid = pid
                case messages.Lingering(launch, batches):
                    self._router.route(launch, messages.Progress(batches))
                case messages.Exited():
                    self.transport.drain()
                    self._report_exit(report)

    def lose_all(self, why: str) -> None:
        """Report every live worker as killed, with `why` in place of its stack."""
        for launch in list(self.alive):
            self._report_exit(messages.Exited(launch, -signal.SIGKILL, stack=why))

    def _decoded(self) -> list[messages.FromServer]:
        try:
            return list(map(FROM_SERVER.decode, self._reports))
        except (ValueError, TypeError) as error:
            raise ProtocolError(
                f"Cannot decode a message of the process that forks workers ({error}). {_ADVICE}"
            ) from None

    def _report_exit(self, exited: messages.Exited) -> None:
        del self.alive[exited.launch]
        self._router.disconnect(exited)
