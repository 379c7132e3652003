"""A job queue for several tenants under asyncio, with priorities and deadlines.

python -m trialog.examples.sweeps.job_queue DIR
"""

import argparse
import asyncio
import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import trialog
from trialog import aio

CONFIG = Path(__file__).with_name("config.yaml")
GRACE = 5.0
LATE = -1
"""The priority of a job that has missed its deadline."""


class Job(NamedTuple):
    name: str
    tenant: str
    batches: int
    priority: int
    arrives: float
    """Seconds after the queue starts."""
    deadline: float
    """Seconds after it arrives, at which it makes room and goes to the back of the queue."""


JOBS = [
    Job("nightly", "ada", 6000, priority=0, arrives=0, deadline=600),
    Job("greedy", "bo", 6000, priority=1, arrives=0, deadline=5),
    Job("urgent", "bo", 500, priority=9, arrives=4, deadline=60),
]


def config_of(job: Job) -> trialog.Config:
    return trialog.Config.load(
        CONFIG, {"searcher.max_length": job.batches, "recovery.grace": GRACE}
    )


def environment_of(tenant: str) -> dict[str, str]:
    """A service would ask its store of secrets. This file is recorded with the trials' code."""
    return {"DATA_TOKEN": f"{tenant}-secret"}


async def serve(runtime: aio.Runtime, folder: Path, jobs: Sequence[Job] = JOBS) -> dict[str, str]:
    """Run the jobs, and return each one's status. After a kill, the same call goes on."""

    async def run(job: Job, priority: int, deadline: float | None) -> bool:
        """Run a job, and return False if its deadline came first."""
        path, env = folder / job.name, environment_of(job.tenant)
        async with runtime.open_trial(path, config_of(job), env=env, priority=priority) as trial:
            with contextlib.suppress(trialog.TrialFailed):  # That shows in the job's status.
                running = asyncio.ensure_future(trial.run())
                try:
                    return (
                        await asyncio.wait_for(asyncio.shield(running), deadline)
                    ).status != "preempted"
                except TimeoutError:
                    trial.preempt(grace=GRACE)
                    return (await running).status != "preempted"
                finally:
                    running.cancel()
        return True

    async def handle(job: Job) -> None:
        if f"{job.name} arrived" not in runtime.records:
            await asyncio.sleep(job.arrives)
            await runtime.record(f"{job.name} arrived", True)
        if f"{job.name} is late" in runtime.records or not await run(
            job, job.priority, job.deadline
        ):
            await runtime.record(f"{job.name} is late", True)
            while not await run(job, LATE, None):
                pass

    async with asyncio.TaskGroup() as group:
        for job in jobs:
            group.create_task(handle(job))
    return {job.name: runtime.read(folder / job.name).state.status for job in jobs}


async def main(folder: Path) -> None:
    async with aio.open_runtime(slots=1, journal=folder / "queue.log") as runtime:
        for name, status in (await serve(runtime, folder)).items():
            print(f"{name}: {status}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A job queue with priorities and deadlines.")
    parser.add_argument("folder", metavar="DIR", type=Path)
    asyncio.run(main(parser.parse_args().folder))
