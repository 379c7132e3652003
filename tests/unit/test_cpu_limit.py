"""The default thread count under a cgroup's CPU limit."""

import contextlib
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from trialog._coordinator.launch import cores

V2 = "30 20 0:26 {root} {mount} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = "31 20 0:27 {root} {mount} rw,nosuid - cgroup cgroup rw,cpu,cpuacct"
CPUSET = "32 20 0:28 {root} {mount} rw,nosuid - cgroup cgroup rw,cpuset"


def v2(folder, quota, period=100_000):
    return {f"{folder}/cpu.max": f"{quota} {period}"}


def v1(folder, quota, period=100_000):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": period}


# Each has the process's cgroups, a mount, the cgroup at that mount's top, its files, and the limit.
LAYOUTS = {
    "a container with a cgroup namespace": ("0::/", V2, "/", v2(".", 400_000), 4),
    "a fraction, with another period": ("0::/a", V2, "/", v2("a", 125_000, 50_000), 2.5),
    "no limit": ("0::/a", V2, "/", v2("a", "max"), math.inf),
    "a tighter ancestor": ("0::/a/b/c", V2, "/", v2("a", 200_000) | v2("a/b/c", 300_000), 2),
    "a looser ancestor": ("0::/a/b", V2, "/", v2("a", 800_000) | v2("a/b", 50_000), 0.5),
    "a sibling's limit": ("0::/a", V2, "/", v2("b", 100_000), math.inf),
    "a colon in a name": ("0::/a:b", V2, "/", v2("a:b", 100_000), 1),
    "a cgroup outside the namespace": ("0::/../a", V2, "/", v2(".", 100_000), math.inf),
    "a damaged file": ("0::/a/b", V2, "/", v2("a", 300_000) | v2("a/b", "", ""), 3),
    "version 1": ("3:cpu,cpuacct:/a\n2:cpuset:/b\n0::/", V1, "/", v1("a", 150_000), 1.5),
    "version 1, no limit": ("3:cpu,cpuacct:/a", V1, "/", v1("a", -1), math.inf),
    "version 1, an ancestor": ("3:cpu:/a/b", V1, "/", v1("a", 200_000) | v1("a/b", -1), 2),
    "a mount of a part": ("3:cpu:/docker/a/b", V1, "/docker/a", v1("b", 300_000), 3),
    "a mount of another part": ("3:cpu:/a", V1, "/b", v1(".", 100_000), math.inf),
    "another controller": ("3:cpu:/a", CPUSET, "/", v1("a", 100_000), math.inf),
    "an unknown format": ("nonsense", V2, "/", v2(".", 100_000), math.inf),
}


@pytest.mark.parametrize(
    ("groups", "mount", "root", "files", "limit"), LAYOUTS.values(), ids=LAYOUTS
)
def test_the_limit_is_the_tightest_that_applies(tmp_path, groups, mount, root, files, limit):
    top = tmp_path / "with space"
    for name, text in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(f"{text}\n")
    line = mount.format(root=root, mount=str(top).replace(" ", r"\040"))
    not_utf8 = b"20 1 8:1 / /caf\xe9 rw - ext4 /dev/sda1 rw\n"
    (tmp_path / "mountinfo").write_bytes(not_utf8 + f"{line}\n".encode())
    (tmp_path / "cgroup").write_text(f"{groups}\n")
    assert cores.cpu_limit(tmp_path) == limit


def test_a_system_without_cgroups_has_no_limit(tmp_path):
    assert cores.cpu_limit(tmp_path) == math.inf


@pytest.mark.parametrize(
    ("limit", "slots", "threads"),
    [(math.inf, 1, 64), (100, 2, 32), (8, 2, 4), (2.9, 1, 2), (0.5, 1, 1), (4, 64, 1)],
)
def test_slots_share_the_whole_cores_of_the_limit(monkeypatch, limit, slots, threads):
    monkeypatch.setattr(cores, "visible_cores", lambda: 64)
    monkeypatch.setattr(cores, "cpu_limit", lambda: limit)
    assert cores.default_threads(slots) == threads


def own_cgroup():
    """Return this process's cgroup folder, assuming the CPU hierarchy is in the usual place."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    groups = {name: group for _, names, group in lines for name in names.split(",")}
    controller = "cpu" if "cpu" in groups else ""
    return Path(f"/sys/fs/cgroup/{controller}{groups.get(controller, '/')}")


@pytest.fixture
def limited():
    """A new cgroup with no limit of its own, in another that allows 1.5 cores."""
    with contextlib.ExitStack() as cleanup:
        try:
            outer = Path(tempfile.mkdtemp(prefix="trialog-test-", dir=own_cgroup()))
            cleanup.callback(outer.rmdir)
            name = "cpu.max" if (outer / "cgroup.controllers").exists() else "cpu.cfs_quota_us"
            with (outer / name).open("r+") as file:
                file.write("150000")
            (inner := outer / "inner").mkdir()
            cleanup.callback(inner.rmdir)
        except OSError as error:
            pytest.skip(f"No cgroup with a CPU limit can be made here: {error}")
        yield inner


def test_a_real_cgroup_lowers_the_threads_but_not_the_slots(limited):
    script = f"""
from pathlib import Path
from trialog._coordinator.launch import cores
Path({str(limited / "cgroup.procs")!r}).write_text("0")
print(cores.cpu_limit(), cores.default_threads(1), cores.visible_cores())
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    expected = [min(1.5, cores.cpu_limit()), 1, len(os.sched_getaffinity(0))]
    assert list(map(float, printed.split())) == expected
