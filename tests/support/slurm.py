"""A real Slurm cluster of one node, which lives in namespaces and a scratch folder of its own."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from support import wait_for
from support.machines import machine

_PROGRAMS = "munged", "slurmctld", "slurmd", "sbatch"
_PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])

# proctrack/linuxproc signals all of a job's processes, as `SignalChildrenProcesses` does.
_CONFIG = """
ClusterName=test
SlurmctldHost=node(127.0.0.1)
SlurmUser=root
AuthInfo=socket={home}/munge.socket
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
SlurmctldLogFile={home}/slurmctld.log
SlurmdLogFile={home}/slurmd.log
SlurmdDebug=debug2
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SlurmdParameters=config_overrides
NodeName=node NodeAddr=127.0.0.1 CPUs=2
PartitionName=usual Nodes=node Default=YES PriorityTier=1
PartitionName=urgent Nodes=node PriorityTier=2
"""


class Slurm:
    def __init__(self, node, home):
        self.node, self.home = node, home
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("SLURM_", "SBATCH_"))}
        self.environment = inherited | {"PATH": _PATH, "SLURM_CONF": str(home / "slurm.conf")}

    def run(self, *words, cwd=None):
        return self.node.run(*words, cwd=cwd, env=self.environment).strip()

    def is_idle(self):
        with contextlib.suppress(AssertionError):  # The controller may not be listening yet.
            return self.run("sinfo", "--noheader", "--format=%T") == "idle"

    def submit(self, *arguments, cwd):
        """Submit a job, and return its id."""
        return self.run("sbatch", "--parsable", *arguments, cwd=cwd)

    def show(self, job):
        """What `scontrol` says of a job or of one task of an array."""
        return dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job", job)))

    def update(self, job, *settings):
        self.run("scontrol", "update", f"JobId={job}", *settings)

    def until_stopped(self, job):
        """Wait until a job that has started is off its node, and return `show`'s answer."""

        def stopped():
            shown = self.show(job)
            return shown["JobState"] not in ("RUNNING", "COMPLETING") and shown

        return _poll(stopped)

    def until_signalled(self, job, number):
        """Wait for the node to send a signal to a job's batch script."""
        step = re.escape(f"[{self.show(job)['JobId']}.batch]")
        sent = re.compile(rf"{step} .*[Ss]ent signal {number:d} ")
        _poll(lambda: sent.search((self.home / "slurmd.log").read_text()))

    def start_again(self, job):
        """Spare a requeued job Slurm's two minutes of waiting, and wait for it to begin."""
        # The node refuses a launch from the same second in which it ended the job.
        self.update(job, "StartTime=now+2")
        _poll(lambda: self.show(job)["JobState"] != "PENDING")


@contextlib.contextmanager
def cluster():
    """Yield a running `Slurm`, or skip the test where Slurm cannot run."""
    if not all(shutil.which(name, path=_PATH) for name in _PROGRAMS):
        pytest.skip("Needs Slurm: apt install slurmctld slurmd slurm-client munge")
    with contextlib.ExitStack() as stack:
        # Sockets go in here, so the path must be short, and munged wants it open to all.
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        home.chmod(0o755)
        _configure(home)
        daemons = stack.enter_context(contextlib.ExitStack())  # They end with the machine.
        node = stack.enter_context(machine("node", home))
        # Slurm resolves no address unless the machine has one besides loopback. Not every kernel
        # has dummy links, so a veth pair that leads nowhere carries it.
        node.connect("dummy0", node, "dummy1")
        node.add_address("dummy0", "10.1.0.1")
        slurm = Slurm(node, home)

        def start(*words):
            options = {"env": slurm.environment, "cwd": home, "stdin": subprocess.DEVNULL}
            daemons.enter_context(subprocess.Popen(node.command(*words), **options))

        files = {"key-file": "key", "pid-file": "pid", "seed-file": "seed", "socket": "socket"}
        start("munged", "--foreground", *(f"--{k}={home}/munge.{v}" for k, v in files.items()))
        wait_for((home / "munge.pid").exists, 30)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        _poll(slurm.is_idle)
        yield slurm


def _poll(condition):
    """As `wait_for`, but less often, since each check starts processes or reads a long log."""
    return wait_for(lambda: condition() or time.sleep(0.1))


def _configure(home):
    (home / "slurm.conf").write_text(_CONFIG.format(home=home))
    # Nothing here uses cgroups, but slurmd would ask systemd for one if it found version 2.
    (home / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (home / "munge.key").write_bytes(os.urandom(128))
    (home / "munge.key").chmod(0o600)
    for name in ("state", "spool"):
        (home / name).mkdir()
