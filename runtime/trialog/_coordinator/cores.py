"""How much of the machine's CPU this process may use."""

import os


def visible_cores() -> int:
    """The cores on which this process may run."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def default_threads(slots: int) -> int:
    """A worker's share of the CPU, in a runtime with so many slots."""
    return max(1, visible_cores() // slots)
