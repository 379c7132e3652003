"""The Ray actors that run on the nodes. Ray ends them when the coordinator's job ends."""

import contextlib
import os
import socket
import urllib.parse

import ray

from trialog._coordinator.launch.server_process import ForkServerProcess

_CONNECT_SECONDS = 10


class Agent:
    """Runs a node's fork server, and relays the bytes between it and the coordinator."""

    def __init__(self) -> None:
        # Ray hides every GPU from an actor that holds none. Each worker is told its own.
        visible = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"}
        # Ranks on several machines listen on the interface that has this address.
        node = {"TRIALOG_NODE_ADDRESS": ray.util.get_node_ip_address()}
        self._server = ForkServerProcess(environment=visible | node)

    def problem(self, scratch: str, address: str) -> str | None:
        """The reason why a worker cannot run on this node, or None if it can."""
        if not os.access(scratch, os.W_OK):
            return (
                f"cannot write in {scratch}. Keep the trial folder on storage that every node "
                "mounts at the same path"
            )
        where = urllib.parse.urlsplit(address)
        try:
            socket.create_connection((where.hostname, where.port or 0), _CONNECT_SECONDS).close()
        except OSError as error:
            return f"cannot reach the coordinator at {address} ({error}). Open that port to it"
        return None

    def write(self, data: bytes) -> None:
        with contextlib.suppress(OSError):
            self._server.control.sendall(data)

    def read(self) -> bytes:
        """Wait for bytes from the fork server. The result is empty once the server has ended."""
        with contextlib.suppress(OSError):
            return self._server.control.recv(1 << 16)
        return b""


class GpuHolder:
    """Finds out which GPU a bundle reserves. Ray assigns one only when an actor claims it."""

    def device(self) -> str:
        return f"cuda:{ray.get_gpu_ids()[0]}"
