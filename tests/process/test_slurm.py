"""The Slurm script of docs/clusters.md, under real Slurm."""

import json
import signal

import pytest

import trialog
from support import events, results
from support import slurm as real_slurm
from support.job_files import WARNING, Project

pytestmark = pytest.mark.slow

TASKS = """
import os
from cued import Cued

class Task(Cued):
    def obey_cues(self, point):
        super().obey_cues(f"{os.environ['SLURM_ARRAY_TASK_ID']}-{point}")
"""


@pytest.fixture
def slurm():
    with real_slurm.cluster() as cluster:
        yield cluster


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def submit_and_hold(slurm, project):
    """Submit a job, wait until its trial is held in mid-step, and return the job's id."""
    project.dawdle_from(5)
    job = slurm.submit("train.sbatch", cwd=project.path)
    project.held(5)
    return job


def assert_saved(folder):
    state = trialog.read(folder).state
    assert state.status == "preempted"
    assert state.checkpoints[-1].steps_completed == state.steps_completed > 5


def assert_requeued(slurm, job):
    shown = slurm.until_stopped(job)
    assert (shown["JobState"], shown["Restarts"]) == ("PENDING", "1")


def finish(slurm, job, folder):
    """Let a requeued job run to its end, and return its results."""
    slurm.start_again(job)
    shown = slurm.until_stopped(job)
    assert (shown["JobState"], shown["Restarts"]) == ("COMPLETED", "1")
    assert not events(folder, "WorkerLost", "WorkloadRepeated")
    return results(folder)


def test_the_warning_of_the_time_limit_saves_and_requeues(slurm, project, undisturbed):
    job = submit_and_hold(slurm, project)
    slurm.update(job, "TimeLimit=5")  # Slurm looks at time limits twice a minute.
    slurm.until_signalled(job, WARNING)
    project.release(5)
    assert_requeued(slurm, job)
    assert_saved(project.runs / job)
    slurm.update(job, "TimeLimit=240")
    assert finish(slurm, job, project.runs / job) == undisturbed


def test_in_an_array_only_the_signalled_task_is_requeued(slurm, project, undisturbed):
    (project.path / "tasks.py").write_text(TASKS)
    config = project.config({"entrypoint": "tasks:Task"}, project.path)
    (project.path / "config.yaml").write_text(json.dumps(config.to_dict()))
    project.hold("0-5")
    project.dawdle_from("1-5")
    array = slurm.submit("--array=0-1", "train.sbatch", cwd=project.path)
    other, warned = f"{array}_0", f"{array}_1"
    for task in (0, 1):
        project.held(f"{task}-5")
    assert slurm.show(warned)["JobId"] == array  # So its SLURM_JOB_ID also names the whole array.
    slurm.run("scancel", "--batch", f"--signal={WARNING:d}", warned)
    slurm.until_signalled(warned, WARNING)
    project.release("1-5")
    assert_requeued(slurm, warned)
    assert (slurm.show(other)["JobState"], slurm.show(other)["Restarts"]) == ("RUNNING", "0")
    assert_saved(project.runs / warned)
    project.release("0-5")
    assert finish(slurm, warned, project.runs / warned) == undisturbed
    shown = slurm.until_stopped(other)
    assert (shown["JobState"], shown["Restarts"]) == ("COMPLETED", "0")
    assert results(project.runs / other) == undisturbed
    assert sorted(each.name for each in project.runs.iterdir()) == [other, warned]


@pytest.mark.parametrize(
    ("options", "state"), [([], "CANCELLED"), (["--full", "--signal=TERM"], "FAILED")]
)
def test_scancel_saves_and_does_not_requeue(slurm, project, options, state):
    job = submit_and_hold(slurm, project)
    slurm.run("scancel", *options, job)
    slurm.until_signalled(job, signal.SIGTERM)
    project.release(5)
    shown = slurm.until_stopped(job)
    assert (shown["JobState"], shown["Restarts"]) == (state, "0")
    assert_saved(project.runs / job)


def test_a_preempted_job_saves_and_slurm_requeues_it(slurm, project, undisturbed):
    job = submit_and_hold(slurm, project)
    slurm.submit("--partition=urgent", "--cpus-per-task=2", "--wrap=true", cwd=project.path)
    slurm.until_signalled(job, signal.SIGTERM)
    project.release(5)
    assert_requeued(slurm, job)
    assert_saved(project.runs / job)
    assert finish(slurm, job, project.runs / job) == undisturbed
