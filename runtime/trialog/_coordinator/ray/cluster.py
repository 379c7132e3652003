"""Joining a cluster, and reserving its resources."""

import contextlib
import logging
import os
import socket
import urllib.parse
from concurrent.futures import Future
from typing import Any

import ray
import trio
from ray.util.placement_group import PlacementGroup

from trialog._errors import ConfigError

_CONNECT_SECONDS = 5
_PATIENCE_SECONDS = 10
_POLL_SECONDS = 0.5

_log = logging.getLogger("trialog")


def join() -> bool:
    """Return whether this call made the connection. It blocks, and never starts a cluster."""
    if ray.is_initialized():
        return False
    address = os.environ.get("RAY_ADDRESS", "")
    advice = "Set RAY_ADDRESS to HOST:PORT of a running cluster's head, or call ray.init first."
    if address in ("", "local") or "://" in address:
        raise ConfigError(f"There is no Ray cluster to join: RAY_ADDRESS is {address!r}. {advice}")
    try:
        if address != "auto":  # Ray itself would keep trying for minutes.
            head = urllib.parse.urlsplit(f"//{address}")
            socket.create_connection((head.hostname, head.port or 0), _CONNECT_SECONDS).close()
        ray.init(address, configure_logging=False, log_to_driver=False)
    except (OSError, ValueError) as error:
        raise ConfigError(f"No Ray cluster answers at {address} ({error}). {advice}") from None
    return True


def count(resource: str) -> int:
    return int(ray.cluster_resources().get(resource, 0))


async def result(reference: Any) -> Any:
    """`ray.get`, with no thread held up."""
    done, token = trio.Event(), trio.lowlevel.current_trio_token()

    def wake(_: object) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            token.run_sync_soon(done.set)

    future: Future[Any] = reference.future()
    future.add_done_callback(wake)
    await done.wait()
    return future.result()


async def until_placed(group: PlacementGroup, resource: str) -> list[str]:
    """Wait for all of a group's bundles, and return the node of each."""
    limiter, began = trio.CapacityLimiter(1), trio.current_time()
    feasible_at, warned = began, False
    while not await trio.to_thread.run_sync(group.wait, _POLL_SECONDS, limiter=limiter):
        now, total = trio.current_time(), await trio.to_thread.run_sync(count, resource)
        if total >= group.bundle_count:
            feasible_at = now
        if now - feasible_at > _PATIENCE_SECONDS:
            raise ConfigError(
                f"The trial needs {group.bundle_count} {resource}, but the Ray cluster has "
                f"{total}. Add a node and go on, or fork it with a lower resources.slots_per_trial."
            )
        if now - began > _PATIENCE_SECONDS and not warned:
            warned = True
            _log.warning("Waiting for %d %s that other jobs hold.", group.bundle_count, resource)
    table = await trio.to_thread.run_sync(ray.util.placement_group_table, group)
    return [table["bundles_to_node_id"][index] for index in range(group.bundle_count)]


def host_of(node: str) -> str:
    hosts = {each["NodeID"]: each["NodeManagerAddress"] for each in ray.nodes()}
    return str(hosts.get(node, node))
