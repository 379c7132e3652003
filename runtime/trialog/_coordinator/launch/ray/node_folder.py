"""The folder in which one launch of a bucket trial works on another node than its coordinator's."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import attrs
import trio
from ray.exceptions import RayError, RayTaskError

from trialog._coordinator.launch.ray import cluster
from trialog._coordinator.launch.ray.mirror import Editor, Watcher
from trialog._coordinator.platform import LaunchFolders, Process
from trialog._errors import StorageError
from trialog._store.disk import storage_errors
from trialog_wire import messages

T = TypeVar("T")

_PATHS = {
    messages.Request: ("command",),
    messages.Start: ("code", "output_dir", "rendezvous", "side_files", "checkpoint"),
    messages.StoredCheckpoint: ("path",),
    messages.Save: ("path", "previous", "upload"),
    messages.Upload: ("cached",),
    messages.RunCommitHooks: ("path",),
}
"""The fields of each message that lead to a path in the trial's local folder."""


class NodeFolder:
    """The node gets the code and `output/` at first, and sends back what its workers write.

    Checkpoints do not pass through here, since workers move those to and from the bucket.
    """

    def __init__(self, agent: Any, folders: LaunchFolders) -> None:
        self._agent, self._folders, self._launch = agent, folders, folders.scratch.name
        self._here = self._there = folders.scratch.parents[1]
        self._editor = Editor(self._here, folders.scratch / f"received-{id(self)}")
        self._collecting = trio.Lock()
        self._is_open = False

    async def open(self) -> None:
        agent, launch = self._agent, self._launch
        self._is_open = True
        with _node_errors():
            self._there = Path(await cluster.result(agent.attach.remote(launch, self._folders.url)))
            watcher, has_more = Watcher(self._here, ("code", "output")), True
            while has_more:
                edits, has_more = await _on_disk(watcher.take)
                await cluster.result(agent.receive.remote(launch, edits, has_more))
        self._folders.collectors.append(self.collect)

    async def collect(self, *, is_last: bool = False) -> None:
        """Bring over what the workers have written and printed. A lost node has nothing."""
        async with self._collecting:
            has_more = self._is_open
            with contextlib.suppress(RayError), trio.CancelScope(shield=True), _node_errors():
                while has_more:
                    asked = self._agent.collect.remote(self._launch, is_last)
                    edits, has_more, printed = await cluster.result(asked)
                    await _on_disk(functools.partial(self._apply, edits, printed))

    async def close(self) -> None:
        """Collect for the last time, and free the node's folder."""
        collectors = self._folders.collectors
        if self.collect in collectors:
            try:
                await self.collect(is_last=True)
            except StorageError as error:
                collectors.append(functools.partial(_fail, error))
            collectors.remove(self.collect)
        async with self._collecting:
            self._is_open = False
            with contextlib.suppress(RayError):
                await cluster.result(self._agent.detach.remote(self._launch))

    def moved(self, value: Any) -> Any:
        """A message or a path, with the node's folder in place of the coordinator's."""
        if isinstance(value, str) and Path(value).is_relative_to(self._here):
            return str(self._there / Path(value).relative_to(self._here))
        names = _PATHS.get(type(value), ())
        changes = {name: self.moved(getattr(value, name)) for name in names}
        return attrs.evolve(value, **changes) if changes else value

    def _apply(self, edits: Any, printed: dict[str, bytes]) -> None:
        self._editor.apply(edits)
        for name, data in printed.items():
            with self._folders.output.with_name(name).open("ab") as file:
                file.write(data)


@attrs.frozen
class Placed:
    """A worker on a node. Its requests get the node's paths, and where to meet the other ranks."""

    _process: Process
    _folder: NodeFolder | None
    _meeting_address: str | None

    @property
    def pid(self) -> int:
        return self._process.pid

    def send(self, message: messages.ToWorker) -> None:
        match message:
            case messages.Request(command=messages.Start() as start) if self._meeting_address:
                start = attrs.evolve(start, meeting_address=self._meeting_address)
                message = attrs.evolve(message, command=start)
        self._process.send(self._folder.moved(message) if self._folder else message)

    def kill(self, *, want_stack: bool = False) -> None:
        self._process.kill(want_stack=want_stack)


@contextlib.contextmanager
def _node_errors() -> Iterator[None]:
    """Tell an error on a live node from the loss of the node."""
    try:
        yield
    except RayTaskError as error:
        raise StorageError(f"A Ray node cannot use its cache: {error.cause}") from None


async def _fail(error: StorageError) -> None:
    raise error


async def _on_disk(work: Callable[[], T]) -> T:
    with storage_errors("use"):
        return await trio.to_thread.run_sync(work)
