"""How much of the machine's CPU this process may use."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path


def visible_cores() -> int:
    """The number of cores that this process may run on, regardless of any CPU quota."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def default_threads(slots: int) -> int:
    """The number of threads for each worker, if `slots` workers share the CPU."""
    # A fraction rounds down, since a thread that the kernel throttles holds up all the others.
    return max(1, int(min(visible_cores(), cpu_limit())) // slots)


def cpu_limit(proc: Path = Path("/proc/self")) -> float:
    """The cores' worth of time that a process's cgroups allow it, given its folder in /proc.

    It is infinite if there is no limit, or none that can be read.
    """
    try:
        return min(map(_quota, _cgroup_folders(proc)), default=math.inf)
    except (OSError, ValueError):
        return math.inf


def _cgroup_folders(proc: Path) -> Iterator[Path]:
    """The folder of each cgroup that may limit the process: its own, and the visible ancestors."""
    groups = {}
    for line in _lines(proc / "cgroup"):
        _, controllers, group = line.split(":", 2)
        if not controllers:
            groups["cgroup2"] = Path(group)
        elif "cpu" in controllers.split(","):
            groups["cgroup"] = Path(group)
    for line in _lines(proc / "mountinfo"):
        mount, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split(" ")
        if kind not in groups or (kind == "cgroup" and "cpu" not in options.split(",")):
            continue
        # A container's mount often shows only a part of the hierarchy, which begins at `root`.
        root, mount_point = map(_unescape, mount.split(" ")[3:5])
        if groups[kind].is_relative_to(root):
            below = groups[kind].relative_to(root)
            if ".." not in below.parts:
                yield from (mount_point / each for each in (below, *below.parents))


def _quota(folder: Path) -> float:
    """The cores' worth of time that one cgroup allows, or infinity."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        try:
            text = " ".join((folder / name).read_text() for name in names)
            quota, period = map(int, text.split())
        except (OSError, ValueError):  # Version 2 writes "max" for no limit, and version 1 "-1".
            continue
        if quota > 0 and period > 0:
            return quota / period
    return math.inf


def _lines(path: Path) -> list[str]:
    return [os.fsdecode(line) for line in path.read_bytes().splitlines()]


def _unescape(field: str) -> Path:
    return Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field))
