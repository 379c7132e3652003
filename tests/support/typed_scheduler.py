"""A scheduler for each kind of host, with only public names and no `Any`."""

import asyncio
import sys
from pathlib import Path

import trio

import trialog
from trialog import aio, events, sync


def describe(event: trialog.Event) -> str | None:
    match event:
        case events.WorkloadCompleted(workload, events.Trained(num_inputs=inputs)):
            return f"step {workload.step_id} of {inputs} inputs"
        case events.WorkloadCompleted(workload, events.Validated()):
            return f"validation after {workload.total_batches_processed}"
        case events.CheckpointCommitted(position=position):
            return f"checkpoint after {position.batches}"
    if isinstance(event, events.WorkerLost):
        failure: trialog.Failure = event.failure
        return f"lost at {failure.batch_idx}"
    return None


def report(
    step: trialog.StepResult,
    validation: trialog.ValidationResult,
    saved: trialog.SavedCheckpoint,
    seen: list[trialog.Event],
) -> None:
    lines = filter(None, map(describe, seen))
    print(step.num_inputs, validation.stop_requested, saved.steps_completed, *lines, sep="; ")


async def under_trio(runtime: trialog.Runtime, folder: Path, config: trialog.Config | str) -> None:
    async with runtime.open_trial(folder, config, faults=["kill-worker@batch=1"]) as trial:
        step, validation, saved = (
            await trial.train(2),
            await trial.validate(),
            await trial.checkpoint(),
        )
    report(step, validation, saved, [event async for event in trial.events()])


async def under_asyncio(runtime: aio.Runtime, folder: Path, config: trialog.Config | str) -> None:
    async with runtime.open_trial(folder, config, faults=["kill-worker@batch=1"]) as trial:
        step, validation, saved = (
            await trial.train(2),
            await trial.validate(),
            await trial.checkpoint(),
        )
    report(step, validation, saved, [event async for event in trial.events()])


def under_threads(runtime: sync.Runtime, folder: Path, config: trialog.Config | str) -> None:
    with runtime.open_trial(folder, config, faults=["kill-worker@batch=1"]) as trial:
        step, validation, saved = trial.train(2), trial.validate(), trial.checkpoint()
    report(step, validation, saved, list(trial.events()))


def main(folder: Path, config: trialog.Config | str) -> None:
    async def with_trio() -> None:
        async with trialog.open_runtime(1, journal=folder / "journal") as runtime:
            await under_trio(runtime, folder / "trio", config)

    async def with_asyncio() -> None:
        async with trialog.aio.open_runtime(1, launcher="local") as runtime:
            await under_asyncio(runtime, folder / "asyncio", config)

    trio.run(with_trio)
    asyncio.run(with_asyncio())
    with trialog.sync.open_runtime(["cpu"]) as runtime:
        under_threads(runtime, folder / "threads", config)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
