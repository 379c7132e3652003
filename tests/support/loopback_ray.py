"""The only way in which tests and benchmarks start Ray.

Even with its usage statistics off, Ray queries cloud metadata addresses, may post a report, and
swaps 127.0.0.1 for an address that it detects. So Ray starts only in a process made by `python`
below, and there through `local` or `cluster`. Never use `ray stop`, which kills by name.
"""

import contextlib
import functools
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://none",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
# Unless HOME has this file, Ray queries cloud metadata addresses.
_BOOTSTRAP = "ray_bootstrap_config.yaml"
_LOOPBACK = "127.0.0.1"


def python(*arguments, cwd=None, env=None, timeout=240):
    """Run Python where Ray may start, and return the `CompletedProcess`, with its output as text.

    `env` adds variables. The process can import the modules of the tests' folder.
    """
    # Ray puts sockets in here, so the path must be shorter than pytest's are.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch:
        home = Path(scratch)
        (home / _BOOTSTRAP).write_text("{}")
        command = [*namespace(), sys.executable, *map(str, arguments)]
        stdout, stderr = home / "stdout", home / "stderr"
        with stdout.open("w") as out, stderr.open("w") as err:
            process = subprocess.Popen(
                command,
                cwd=cwd,
                env=_environment(scratch, env or {}),
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(timeout)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output = [path.read_text(errors="replace") for path in (stdout, stderr)]
        return subprocess.CompletedProcess(command, process.returncode, *output)


@functools.cache
def namespace():
    """Return a command prefix that allows only loopback networking, or () if that is impossible."""
    for flags in ("-n", "-rn"):
        prefix = ("unshare", flags, "sh", "-c", 'ip link set lo up && exec "$@"', "sh")
        with contextlib.suppress(FileNotFoundError):
            if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
                return prefix
    return ()


def node_options(resources=None, **options):
    """The arguments of `Cluster.add_node`."""
    _require_confinement()
    return options | {
        "node_ip_address": _LOOPBACK,
        "num_gpus": 0,
        "resources": {**(resources or {}), "TPU": 0},
        "include_dashboard": False,
    }


def init_options(**options):
    """The arguments of a `ray.init` that starts a node."""
    node = node_options(**{"object_store_memory": 80 * 2**20} | options)
    node["_node_ip_address"] = node.pop("node_ip_address")
    return node | {"address": "local"}


@contextlib.contextmanager
def local(**options):
    """One node, with this process connected to it."""
    options = init_options(**options)
    import ray

    try:
        yield ray.init(**options)
    finally:
        ray.shutdown()


@contextlib.contextmanager
def cluster(*nodes):
    """A `Cluster` with a node for each dict of options, and this process connected to it."""
    nodes = [node_options(**node) for node in nodes]
    import ray
    from ray.cluster_utils import Cluster

    made = Cluster()
    try:
        for node in nodes:
            made.add_node(**node)
        ray.init(address=made.address, _node_ip_address=_LOOPBACK)
        yield made
    finally:
        ray.shutdown()
        made.shutdown()


def _environment(home, extra):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    wanted = {name: value for name, value in (inherited | extra).items() if not _is_proxy(name)}
    path = filter(None, [str(Path(__file__).resolve().parents[1]), wanted.get("PYTHONPATH")])
    own = {"HOME": home, "RAY_TMPDIR": home, "PYTHONPATH": os.pathsep.join(path)}
    return wanted | own | _VARIABLES


def _is_proxy(name):
    return name.lower().endswith("_proxy")


def _require_confinement():
    if not (
        _VARIABLES.items() <= os.environ.items()
        and (Path.home() / _BOOTSTRAP).is_file()
        and not any(map(_is_proxy, os.environ))
    ):
        raise RuntimeError("Ray may start only in a process made by loopback_ray.python.")
