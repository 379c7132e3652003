"""The Slurm script and the Kubernetes Job of docs/clusters.md, under the signals each sends."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import trialog
from disturbances import Scene, signal_all, tree, wait_until_gone
from support import CHECKOUT, TRIALS, events, results, run, wait_for
from trialog._store.config import parse_value

PAGE = (CHECKOUT / "docs" / "clusters.md").read_text()
FILES = dict(re.findall(r'title="(.+)"\n((?:.*\n)*?)```', PAGE))
WARNING = signal.Signals["SIG" + re.search(r"--signal=(\w+)@", FILES["train.sbatch"])[1]]
SBATCH = "bash", "train.sbatch"
STAND_INS = {"srun": 'exec "$@"', "scontrol": 'echo "$@" >> scontrol.log'}


class Job(Scene):
    def __init__(self, path):
        super().__init__(path)
        self.project, self.folder = path, path / "runs" / "train"
        for name in ("noisy.py", "cued.py"):
            shutil.copy(TRIALS / name, path)
        (path / "config.yaml").write_text(json.dumps(self.config().to_dict()))
        (path / "train.sbatch").write_text(FILES["train.sbatch"])
        for name, script in STAND_INS.items():
            (path / name).write_text(f"#!/bin/sh\n{script}\n")
            (path / name).chmod(0o755)

    @contextlib.contextmanager
    def started(self, command):
        path = os.pathsep.join([str(self.project), str(Path(sys.executable).parent), os.defpath])
        environment = os.environ | {"PATH": path, "SLURM_JOB_ID": "train"}
        with subprocess.Popen(command, cwd=self.project, env=environment) as process:
            try:
                yield process
            finally:
                if process.poll() is None:
                    signal_all(tree(process.pid))

    def interrupt(self, command, send, *, in_training):
        """Call `send` with the job's processes, its first last. Return the exit code."""
        self.dawdle_from(5)
        with self.started(command) as process:
            if in_training:
                self.held(5)
            else:
                wait_for(lambda: any(map(is_fork_server, tree(process.pid))))
            send(processes := tree(process.pid))
            self.release(5)
            process.wait()
            wait_until_gone(processes)
        assert (trialog.read(self.folder).state.status, self.failures()) == ("preempted", [])
        return process.returncode

    def scontrol_calls(self):
        log = self.project / "scontrol.log"
        return log.read_text().splitlines() if log.exists() else []

    def finish(self, runtime, command):
        """The shared runtime does the training, and the job then finds it complete."""
        run(runtime, self.folder)
        assert not events(self.folder, "WorkloadRepeated")
        with self.started(command) as process:
            assert process.wait() == 0
        return results(self.folder)


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def is_fork_server(pid):
    with contextlib.suppress(OSError):
        return b"trialog._worker.server" in Path(f"/proc/{pid}/cmdline").read_bytes()


def test_slurms_warning_to_the_step_saves_and_requeues(job, runtime, undisturbed):
    assert (
        job.interrupt(SBATCH, lambda pids: signal_all(pids[:-1], WARNING), in_training=True) == 75
    )
    assert trialog.read(job.folder).state.checkpoints[-1].steps_completed > 5
    assert job.finish(runtime, SBATCH) == undisturbed
    assert job.scontrol_calls() == ["requeue train"]


def test_slurms_preemption_of_a_step_that_is_starting_requeues(job):
    def preempt(pids):
        for number in (signal.SIGCONT, signal.SIGTERM) * 2:
            signal_all(pids[:-1], number)

    assert job.interrupt(SBATCH, preempt, in_training=False) == 75
    assert job.scontrol_calls() == ["requeue train"]


def test_a_cancelled_slurm_job_is_waited_for_and_not_requeued(job):
    def cancel(pids):
        signal_all(reversed(pids), signal.SIGTERM)

    assert job.interrupt(SBATCH, cancel, in_training=False) == 75
    assert job.scontrol_calls() == []


def test_a_warning_to_the_batch_shell_reaches_trialog_after_exec(job):
    command = "bash", "-c", re.search(r"`(exec trialog .+?)`", PAGE)[1]
    assert job.interrupt(command, lambda pids: os.kill(pids[-1], WARNING), in_training=False) == 75


def test_sigterm_to_a_pods_first_process_saves_and_is_not_a_failure(job, runtime, undisturbed):
    spec = parse_value(FILES["job.yaml"], "job.yaml")["spec"]
    command = spec["template"]["spec"]["containers"][0]["command"]
    code = job.interrupt(command, lambda pids: os.kill(pids[-1], signal.SIGTERM), in_training=True)
    ignored = {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [code]}}
    assert ignored in spec["podFailurePolicy"]["rules"]
    assert job.finish(runtime, command) == undisturbed
