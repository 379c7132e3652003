"""Connects to a Ray cluster. A process has one connection, which all its runtimes share."""

import contextlib
import logging
import os
import socket
import threading
import urllib.parse
from collections.abc import AsyncIterator

import ray
import trio
from ray._private import ray_constants

from trialog._errors import ConfigError

_CONNECT_SECONDS = 5
_JOIN_SECONDS = 60
_ADVICE = "Set RAY_ADDRESS to HOST:PORT of a running cluster's head, or call ray.init first."

_lock = threading.Lock()
_users: set[object] = set()
"""A token for each user of a connection that trialog made. The host's own is never shut down."""


@contextlib.asynccontextmanager
async def joined() -> AsyncIterator[None]:
    """Stay connected to a running Ray cluster during the block. This never starts a cluster."""
    user, gone = object(), threading.Event()

    def join() -> None:
        with _lock:
            if not ray.is_initialized():
                _connect(os.environ.get("RAY_ADDRESS", ""))
            elif not _users:
                return
            _users.add(user)
        if gone.is_set():
            leave()

    def leave() -> None:
        with _lock:
            if user in _users:
                _users.remove(user)
                if not _users:
                    ray.shutdown()

    try:
        with trio.move_on_after(_JOIN_SECONDS) as patience:  # Ray keeps trying for minutes.
            await trio.to_thread.run_sync(join, abandon_on_cancel=True)
        if patience.cancelled_caught:
            raise ConfigError(
                f"Cannot join the Ray cluster at {os.environ.get('RAY_ADDRESS')} within "
                f"{_JOIN_SECONDS} s. {_ADVICE} This machine must be one of its nodes."
            )
        yield
    finally:
        gone.set()
        if user in _users:
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(leave)


def _connect(address: str) -> None:
    if address in ("", "local") or "://" in address:
        raise ConfigError(f"There is no Ray cluster to join: RAY_ADDRESS is {address!r}. {_ADVICE}")
    # Ray has two handlers for SIGTERM, and either would end a host that is saving its trials. One
    # is installed only from the main thread, which this is not. The other, which is disabled here,
    # is in C++ and aborts after three seconds.
    ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER = True
    logging.getLogger("ray._private.worker").addFilter(_is_not_about_sigterm)
    try:
        if address != "auto":
            head = urllib.parse.urlsplit(f"//{address}")
            socket.create_connection((head.hostname, head.port or 0), _CONNECT_SECONDS).close()
        ray.init(address, configure_logging=False, log_to_driver=False)
    except (OSError, ValueError) as error:
        raise ConfigError(f"No Ray cluster answers at {address} ({error}). {_ADVICE}") from None
    except (RuntimeError, ray.exceptions.RayError) as error:
        raise ConfigError(f"Cannot join the Ray cluster at {address}.\n{error}") from None


def _is_not_about_sigterm(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith("SIGTERM handler is not set")
