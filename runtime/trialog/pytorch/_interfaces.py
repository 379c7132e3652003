"""The network interface on which a trial's ranks listen for each other."""

import os
import sys


def choose_interface(machines: int) -> None:
    """Call this before the process group is made. A choice that the user has made stands."""
    if machines == 1:  # gloo and NCCL trust whoever connects.
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo" if sys.platform == "linux" else "lo0")
