"""The Ray actors that run on the nodes. Ray ends them when the coordinator's job ends."""

import contextlib
import os
import socket
import urllib.parse

import ray

from trialog._coordinator.launch.ray.mirror import Edit, Editor, Watcher
from trialog._coordinator.launch.server_process import ForkServerProcess
from trialog._coordinator.launch.variables import applied
from trialog._store.bucket.cache import CacheFolder
from trialog._store.bucket.requests import Cloud
from trialog._store.disk import Disk
from trialog._store.output import RECORDS
from trialog._store.urls import Url

_CONNECT_SECONDS = 10
_PRINTED_AT_ONCE = 8 << 20


class _Attached:
    """A folder in this node's cache, in which one launch of a trial from a bucket works."""

    def __init__(self, launch: str, url: str) -> None:
        self.cache = CacheFolder(Disk(), Cloud(), Url(url))
        folder = self.cache.path
        self.scratch, self.log = folder / "scratch" / launch, folder / "logs" / "worker.log"
        for name in ("code", "logs", "output"):
            Disk().remove(folder / name)
        for each in (self.scratch, self.log.parent):
            each.mkdir(parents=True)
        self.log.touch()
        self.editor = Editor(folder, self.scratch / "received")
        self.watcher = Watcher(folder, ["output"])
        self.printed = dict.fromkeys([self.log.name, RECORDS], 0)

    def new_output(self, name: str) -> bytes:
        with contextlib.suppress(FileNotFoundError), self.log.with_name(name).open("rb") as file:
            data = os.pread(file.fileno(), _PRINTED_AT_ONCE, self.printed[name])
            if name == RECORDS:  # Those of other nodes go to the same file, so send whole ones.
                data = data[: data.rfind(b"\n") + 1]
            self.printed[name] += len(data)
            return data
        return b""


class Agent:
    """Runs a node's fork server, and relays the bytes between it and the coordinator."""

    def __init__(self, base: dict[str, str] | None, changes: dict[str, str | None]) -> None:
        """The server's environment is `base`, by default the node's, with those changes."""
        environment = applied(os.environ if base is None else base, changes)
        # Ray hides every GPU from an actor that holds none. Each worker is told its own.
        visible = {k: v for k, v in environment.items() if k != "CUDA_VISIBLE_DEVICES"}
        # Ranks on several machines listen on the interface that has this address.
        node = {"TRIALOG_NODE_ADDRESS": ray.util.get_node_ip_address()}
        self._server = ForkServerProcess(environment=visible | node)
        self._attached: dict[str, _Attached] = {}

    def attach(self, launch: str, url: str) -> str:
        """Take a folder in the cache for a launch, and return its path."""
        self._attached[launch] = _Attached(launch, url)
        return str(self._attached[launch].cache.path)

    def receive(self, launch: str, edits: list[Edit], has_more: bool) -> None:
        self._attached[launch].editor.apply(edits)
        if not has_more:
            self._attached[launch].watcher.skip()

    def collect(self, launch: str, is_last: bool) -> tuple[list[Edit], bool, dict[str, bytes]]:
        """Edits of `output/`, whether there is more, and what the workers have printed."""
        attached = self._attached[launch]
        printed = {name: attached.new_output(name) for name in attached.printed}
        edits, has_more = attached.watcher.take(is_last=is_last)
        return edits, has_more or max(map(len, printed.values())) > _PRINTED_AT_ONCE // 2, printed

    def detach(self, launch: str) -> None:
        if attached := self._attached.pop(launch, None):
            Disk().remove(attached.scratch)
            attached.cache.release()

    def free_port(self) -> int:
        with socket.create_server((ray.util.get_node_ip_address(), 0)) as server:
            return int(server.getsockname()[1])

    def problem(self, scratch: str | None, address: str) -> str | None:
        """The reason why a worker cannot run on this node, or None if it can."""
        if scratch and not os.access(scratch, os.W_OK):
            return (
                f"cannot write in {scratch}. Keep the trial folder in a bucket, or on storage "
                "that every node mounts at the same path"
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
