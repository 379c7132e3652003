"""Launches workers on Ray, which reserves a trial's slots and runs a fork server on each node.

The fork server, the workers and their messages are the same as with the local launcher.
"""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

import ray
import trio
import zmq
from attrs import Factory, define
from ray.exceptions import RayError
from ray.util import scheduling_strategies as strategies
from ray.util.placement_group import PlacementGroup

from trialog._coordinator.launch.ray import cluster, connection
from trialog._coordinator.launch.ray.agent import Agent, GpuHolder
from trialog._coordinator.launch.ray.node_folder import NodeFolder, Placed
from trialog._coordinator.launch.router import MessageRouter
from trialog._coordinator.launch.server_client import ForkedWorker, ForkServerClient
from trialog._coordinator.launch.transport import EncryptedTransport
from trialog._coordinator.launch.variables import ServerKey, server_for
from trialog._coordinator.notifier import Notifier
from trialog._coordinator.platform import LaunchFolders, Process, RankSpec
from trialog._coordinator.tasks import hold_nursery
from trialog._errors import ConfigError, ProtocolError, TrialogError
from trialog_wire import messages

_LOOPBACK = "127.0.0.1"
_TRIES = 4


class _NodeLost(Exception):
    pass


@define(eq=False)
class _Node:
    """A node's `Agent` actor for one environment. `lost` says why it was lost, once it is."""

    host: str
    agent: Any
    forks: ForkServerClient
    unsent: list[bytes]
    changed: Notifier
    lost: str | None = None


@define(eq=False)
class _Reservation:
    """The placement group of one launch. `in_use` counts the ranks that have not yet exited."""

    group: PlacementGroup
    holders: list[Any] = Factory(list)
    in_use: int = 0
    folders: dict[_Node, NodeFolder] = Factory(dict)
    """For a trial in a bucket, its folder on each node but the coordinator's."""


class RayLauncher:
    """The `Launcher` for a Ray cluster. Create it with `open_launcher`."""

    def __init__(
        self, nursery: trio.Nursery, cores: int, gpus: int, base: dict[str, str] | None
    ) -> None:
        self._base = base
        self.cores = cores
        self.while_full: cluster.WhileFull = lambda _: contextlib.nullcontext()
        self._gpus = gpus
        self._nursery = nursery
        self._router = MessageRouter()
        self._nodes: dict[tuple[str, ServerKey], _Node] = {}
        self._reservations: set[_Reservation] = set()
        self._addresses: dict[str, str] = {}
        self.transport = EncryptedTransport(self._router.route)
        nursery.start_soon(self.transport.receive_forever)
        nursery.start_soon(self.transport.admit_forever)

    def threads_for(self, slots: int) -> int:
        return 1

    async def count_gpus(self) -> int:
        return self._gpus

    async def launch(
        self, specs: Sequence[RankSpec], folders: LaunchFolders, env: dict[str, str | None]
    ) -> list[Process]:
        for _ in range(_TRIES):
            reservation = await self._reserve(specs)
            try:
                places = await self._prepare(reservation, specs, folders, env)
                address = await _meeting_address([node for node, _ in places], reservation)
                forks = [
                    (
                        node,
                        self._fork(
                            reservation, spec._replace(device=device), node, folders, rank, env
                        ),
                    )
                    for rank, (spec, (node, device)) in enumerate(zip(specs, places, strict=True))
                ]
            except (RayError, _NodeLost) as error:
                cause = str(error)
                continue
            finally:
                self._release_if_unused(reservation)
            return [
                Placed(await _with_pid(node, fork), reservation.folders.get(node), address)
                for node, fork in forks
            ]
        raise TrialogError(
            f"Ray cannot start a worker. Check that each node imports trialog and torch.\n{cause}"
        )

    def close(self) -> None:
        """Close the socket. Call this once the nursery has ended."""
        self.transport.close()

    def release_all(self) -> None:
        """Kill every agent and remove every placement group. This blocks, so use a thread."""
        for node in list(self._nodes.values()):
            _kill_agent(node.agent)
        for reservation in list(self._reservations):
            _remove_group(reservation.group)

    async def _reserve(self, specs: Sequence[RankSpec]) -> _Reservation:
        bundles = [{_resource(spec): 1.0} for spec in specs]
        with trio.CancelScope(shield=True):
            group = await trio.to_thread.run_sync(ray.util.placement_group, bundles)
        self._reservations.add(reservation := _Reservation(group))
        return reservation

    async def _prepare(
        self,
        reservation: _Reservation,
        specs: Sequence[RankSpec],
        folders: LaunchFolders,
        env: dict[str, str | None],
    ) -> list[tuple[_Node, str]]:
        """Wait until the reserved nodes are ready, and return each rank's node and device."""
        ids = await cluster.until_placed(reservation.group, _resource(specs[0]), self.while_full)
        for each in ids:  # This lets the nodes import torch side by side.
            await self._node(each, ServerKey())
        serving = (functools.partial(self._serving, each) for each in ids)
        nodes = [
            await server_for(env, each, lambda it: it.forks.variables_read) for each in serving
        ]
        devices = []
        for index, (spec, node) in enumerate(zip(specs, nodes, strict=True)):
            is_apart = folders.url and ids[index] != ray.get_runtime_context().get_node_id()
            scratch = None if is_apart else str(folders.scratch)
            check = node.agent.problem.remote(scratch, self._address_for(node))
            if node.lost is None and (problem := await cluster.result(check)):
                raise ConfigError(f"The Ray node at {node.host} {problem}.")
            if is_apart and node not in reservation.folders:
                reservation.folders[node] = NodeFolder(node.agent, folders)
                await reservation.folders[node].open()
            devices.append("cpu" if spec.device == "cpu" else await _take_gpu(reservation, index))
        if lost := next((node.lost for node in nodes if node.lost), None):
            raise _NodeLost(lost)
        return list(zip(nodes, devices, strict=True))

    def _fork(
        self,
        reservation: _Reservation,
        spec: RankSpec,
        node: _Node,
        folders: LaunchFolders,
        rank: int,
        env: dict[str, str | None],
    ) -> ForkedWorker:
        keys = self.transport.admit(spec.launch)
        reservation.in_use += 1

        def deliver(message: messages.FromWorker | messages.Exited) -> None:
            if isinstance(message, messages.Exited):
                self.transport.revoke(keys)
                reservation.in_use -= 1
                # The last exit waits for the files, since the trial is closed or restarted on it.
                if not reservation.in_use and reservation.folders:
                    self._release_if_unused(reservation, lambda: spec.deliver(message))
                    return
                self._release_if_unused(reservation)
            spec.deliver(message)

        address = self._address_for(node)
        output, folder = str(folders.output), reservation.folders.get(node)
        output = folder.moved(output) if folder else output
        request = messages.Fork(spec.launch, address, spec.device, output, keys, rank, env)
        return node.forks.fork(request, deliver)

    def _release_if_unused(
        self, reservation: _Reservation, then: Callable[[], None] = lambda: None
    ) -> None:
        async def release() -> None:
            for folder in reservation.folders.values():
                await folder.close()
            then()
            await trio.to_thread.run_sync(_remove_group, reservation.group)
            self._reservations.discard(reservation)

        if reservation.in_use == 0:
            self._nursery.start_soon(release)

    def _address_for(self, node: _Node) -> str:
        """The address at which a node's workers reach the coordinator.

        Nothing listens beyond the loopback interface until a worker is placed on another machine.
        """
        own = ray.util.get_node_ip_address()
        host = _LOOPBACK if node.host == own else own
        if host not in self._addresses:
            try:
                self._addresses[host] = self.transport.listen(f"tcp://{host}:*")
            except zmq.ZMQError as error:
                raise ConfigError(
                    f"Cannot listen for workers at {host} ({error.strerror}). Start this machine's "
                    "Ray node with a --node-ip-address that is an IPv4 address of its own."
                ) from None
        return self._addresses[host]

    async def _serving(self, node_id: str, key: ServerKey) -> _Node:
        node = await self._node(node_id, key)
        while node.forks.gpus is None and node.lost is None:
            await node.changed.wait()
        return node

    async def _node(self, node_id: str, key: ServerKey) -> _Node:
        if (place := (node_id, key)) in self._nodes:
            return self._nodes[place]
        host = await trio.to_thread.run_sync(cluster.host_of, node_id)
        if place not in self._nodes:  # Another launch may have added it during the wait.
            there = strategies.NodeAffinitySchedulingStrategy(node_id, soft=False)
            options = {"num_cpus": 0, "max_concurrency": 8, "scheduling_strategy": there}
            unsent, changed = list[bytes](), Notifier()

            def write(data: bytes) -> None:
                unsent.append(data)
                changed.notify()

            forks = ForkServerClient(self.transport, self._router, write)
            agent = _actor(Agent).options(**options).remote(self._base, dict(key))
            node = self._nodes[place] = _Node(host, agent, forks, unsent, changed)
            self._nursery.start_soon(self._read_from, place, node)
            self._nursery.start_soon(self._write_to, node)
        return self._nodes[place]

    @trio.lowlevel.enable_ki_protection
    async def _read_from(self, place: tuple[str, ServerKey], node: _Node) -> None:
        cause = "its fork server ended"
        try:
            while data := await cluster.result(node.agent.read.remote()):
                node.forks.feed(data)
                node.changed.notify()
        except (RayError, ProtocolError) as error:
            cause = str(error)
        node.lost = f"The Ray node at {node.host} was lost: {cause}"
        del self._nodes[place]
        node.forks.lose_all(node.lost)
        node.changed.notify()
        await trio.to_thread.run_sync(_kill_agent, node.agent)

    @trio.lowlevel.enable_ki_protection
    async def _write_to(self, node: _Node) -> None:
        """Send requests to a node one call at a time, since an actor's threads keep no order."""
        with contextlib.suppress(RayError):
            while node.lost is None:
                if data := b"".join(node.unsent):
                    node.unsent.clear()
                    await cluster.result(node.agent.write.remote(data))
                else:
                    await node.changed.wait()
        if node.lost is None:  # A write failed and requests may be lost, so drop this agent.
            await trio.to_thread.run_sync(_kill_agent, node.agent)


@contextlib.asynccontextmanager
async def open_launcher(
    nursery: trio.Nursery, base: dict[str, str] | None
) -> AsyncIterator[RayLauncher]:
    """Join the cluster and yield a launcher. On exit, release all that it holds there."""
    stop, stopped = trio.CancelScope(), trio.Event()

    async def hold(task_status: trio.TaskStatus[trio.Nursery]) -> None:
        try:
            await hold_nursery(stop, task_status)
        finally:
            stopped.set()

    async with connection.joined():
        cores, gpus = [await trio.to_thread.run_sync(cluster.count, r) for r in ("CPU", "GPU")]
        with trio.CancelScope(shield=True):
            launcher = RayLauncher(await nursery.start(hold), cores, gpus, base)
        try:
            yield launcher
        finally:
            # Stop the tasks first: a call to Ray after the connection ends would open a new one.
            stop.cancel()
            with trio.CancelScope(shield=True):
                await stopped.wait()
                await trio.to_thread.run_sync(launcher.release_all)


async def _meeting_address(nodes: list[_Node], reservation: _Reservation) -> str | None:
    """Where the ranks find each other, if they have no folder in common for that."""
    if not reservation.folders or len(set(nodes)) == 1:
        return None
    return f"{nodes[0].host}:{await cluster.result(nodes[0].agent.free_port.remote())}"


async def _with_pid(node: _Node, fork: ForkedWorker) -> Process:
    """Wait for a worker's pid, which comes through Ray and may lag behind its first answer."""
    with trio.CancelScope(shield=True):  # A cancelled caller would have no way to kill the worker.
        while not fork.pid and node.lost is None:
            await node.changed.wait()
    return fork


def _kill_agent(agent: Any) -> None:
    if ray.is_initialized():  # If the host has left the cluster, `kill` would start a new one.
        ray.kill(agent)


def _remove_group(group: PlacementGroup) -> None:
    if ray.is_initialized():
        ray.util.remove_placement_group(group)


async def _take_gpu(reservation: _Reservation, index: int) -> str:
    there = strategies.PlacementGroupSchedulingStrategy(reservation.group, index)
    holder = _actor(GpuHolder).options(num_cpus=0, num_gpus=1, scheduling_strategy=there).remote()
    reservation.holders.append(holder)
    return str(await cluster.result(holder.device.remote()))


@functools.cache
def _actor(cls: type) -> Any:
    return ray.remote(cls)


def _resource(spec: RankSpec) -> str:
    return "CPU" if spec.device == "cpu" else "GPU"
