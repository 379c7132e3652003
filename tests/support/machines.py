"""Stand-ins for other machines, made of Linux namespaces. None has a way to the outside."""

import contextlib
import shutil
import subprocess

import pytest

from support.disturbances import tree

# The first process reaps orphans until its input closes. The kernel then kills all the others.
_FIRST_PROCESS = """
set -e
hostname "$1"
mount --bind "$2" /etc/hosts
ip link set lo up
echo ready
read -r || true
"""
_NAMESPACES = "--net", "--uts", "--mount", "--pid"


class Machine:
    """A machine with its own network, host name, /etc/hosts and processes. It shares the rest."""

    def __init__(self, pid):
        self.pid = pid

    def command(self, *words):
        """The command line that runs `words` on this machine, in the caller's working folder."""
        return ["nsenter", f"--target={self.pid}", *_NAMESPACES, "--wd=.", *map(str, words)]

    def run(self, *words, **options):
        """Run a command that must succeed, and return what it printed."""
        done = subprocess.run(self.command(*words), capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def connect(self, interface, other, other_interface):
        """Join two machines, or one to itself, by a veth pair."""
        peer = "peer", "name", other_interface, "netns", str(other.pid)
        link = "ip", "link", "add", "name", interface, "type", "veth", *peer
        subprocess.run(["nsenter", f"--target={self.pid}", "--net", *link], check=True)
        self.run("ip", "link", "set", "dev", interface, "up")
        other.run("ip", "link", "set", "dev", other_interface, "up")

    def add_address(self, interface, address, *options):
        self.run("ip", "address", "add", f"{address}/24", "dev", interface, *options)


@contextlib.contextmanager
def machine(name, folder, resolves_to="127.0.1.1"):
    """Yield a new `Machine`, or skip the test if none can be made.

    No process that ran on the machine outlasts the block.
    """
    if not all(map(shutil.which, ("unshare", "nsenter", "ip", "hostname"))):
        pytest.skip("Needs unshare, nsenter and ip: apt install util-linux iproute2 hostname")
    hosts = folder / f"{name}.hosts"
    hosts.write_text(f"127.0.0.1 localhost\n{resolves_to} {name}\n")
    unshare = "unshare", *_NAMESPACES, "--mount-proc", "--kill-child"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [*unshare, "bash", "-c", _FIRST_PROCESS, "bash", name, hosts]
    with subprocess.Popen(command, text=True, **pipes) as process:
        if not process.stdout.readline():
            pytest.skip(f"Needs the right to make namespaces, as root has: {process.stderr.read()}")
        yield Machine(tree(process.pid)[0])
