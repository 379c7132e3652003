"""The network interface on which a trial's ranks listen for each other."""

import contextlib
import ctypes
import logging
import os
import re
import socket
import sys
from pathlib import Path

NODE_ADDRESS = "TRIALOG_NODE_ADDRESS"
"""The variable in which a launcher gives the address by which other machines reach this one."""

_GLOO, _NCCL = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"

_log = logging.getLogger("trialog")


def choose_interface(machines: int) -> None:
    """Set the interface for gloo and NCCL, unless the user has chosen one.

    Call this before the process group is made.
    """
    if machines == 1:  # Use loopback, since gloo and NCCL trust whoever connects.
        for name in (_GLOO, _NCCL):
            os.environ.setdefault(name, "lo" if sys.platform == "linux" else "lo0")
    elif address := os.environ.get(NODE_ADDRESS):
        _choose_interface_with(address)


def _choose_interface_with(address: str) -> None:
    """Choose the interface that has the node's address.

    By default gloo listens at the address of the host name, which is often 127.0.1.1.
    """
    interfaces = _ipv4_addresses()
    interface = next((name for name, each in interfaces.items() if address in each), None)
    if interface is None:
        if _GLOO not in os.environ:
            _log.warning(
                "No interface of %s has its node's IPv4 address %s, so gloo listens at what that "
                "host name resolves to. If the ranks cannot connect, set %s on that node.",
                *(socket.gethostname(), address, _GLOO),
            )
        return
    # gloo takes an interface's first address. If that one is wrong and the host name resolves to
    # the right one, gloo's default is better.
    if interfaces[interface][0] != address and _host_address() == address:
        return
    os.environ.setdefault(_GLOO, interface)
    if not _nccl_has_configured_interface():
        os.environ.setdefault(_NCCL, f"={interface}")  # Without "=", eth1 also matches eth10.


def _host_address() -> str | None:
    with contextlib.suppress(OSError):
        return str(socket.getaddrinfo(socket.gethostname(), None)[0][4][0])
    return None


def _nccl_has_configured_interface() -> bool:
    """Whether one of NCCL's own files names an interface, which a variable would override."""
    for name in (os.environ.get("NCCL_CONF_FILE", "~/.nccl.conf"), "/etc/nccl.conf"):
        with contextlib.suppress(OSError, RuntimeError):
            text = Path(name).expanduser().read_text(errors="replace")
            if re.search(f"^{_NCCL}=", text, re.MULTILINE):
                return True
    return False


class _IfAddrs(ctypes.Structure):
    """The first fields of an entry in the list that getifaddrs(3) makes."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
    )


class _SockAddrIn(ctypes.Structure):
    """Linux's `sockaddr_in`. An address of any family begins with the same first field."""

    _fields_ = (
        ("family", ctypes.c_ushort),
        ("port", ctypes.c_ushort),
        ("host", ctypes.c_ubyte * 4),
    )


def _ipv4_addresses() -> dict[str, list[str]]:
    """Each interface's addresses, with the names and in the order that gloo finds them."""
    libc, first = ctypes.CDLL(None), ctypes.c_void_p()
    found: dict[str, list[str]] = {}
    if sys.platform != "linux" or libc.getifaddrs(ctypes.byref(first)) != 0:
        return found
    try:
        pointer = first.value
        while pointer:
            entry = _IfAddrs.from_address(pointer)
            if entry.address:
                address = _SockAddrIn.from_address(entry.address)
                if address.family == socket.AF_INET:
                    host = socket.inet_ntoa(bytes(address.host))
                    found.setdefault(os.fsdecode(entry.name), []).append(host)
            pointer = entry.next
    finally:
        libc.freeifaddrs(first)
    return found
