"""Ways into the shared runtime, so that tests of trio and asyncio hosts need no fork server."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

from support import events, noisy, wait_for
from trialog import Runtime, aio
from trialog._coordinator.runtime import Coordinator


def under_trio(runtime, scheduler):
    """Await `scheduler(runtime)` with the trio runtime that the blocking one wraps."""
    return runtime._portal.call(scheduler, Runtime(runtime._coordinator))


def with_journal(runtime, journal, scheduler):
    """As `under_trio`, with a runtime of its own that borrows the fork server."""

    async def borrowing(shared):
        async with Coordinator(shared._coordinator.platform, ["cpu"] * 2).serve(journal) as own:
            return await scheduler(Runtime(own))

    return under_trio(runtime, borrowing)


def for_asyncio(runtime):
    return aio.Runtime(runtime._portal, runtime._coordinator)


def contents(folder):
    return {
        path: path.is_file() and path.read_bytes()
        for path in folder.rglob("*")
        if not path.name.startswith("live.json")
    }


def asked(folder):
    """Return the kind and batch count of each answered workload that the runtime did not add."""
    workloads = [event.workload for event in events(folder, "WorkloadCompleted")]
    return [(each.kind.name, each.num_batches) for each in workloads if each.origin != "runtime"]


def workers(folder):
    return [event.pid for event in events(folder, "WorkerStarted")]


@contextlib.contextmanager
def held(cues, batch_idx, call, *arguments):
    """Make a call on a thread, and hold its worker before a batch until the block ends."""
    hold = cues / f"hold-{batch_idx}"
    hold.touch()
    with ThreadPoolExecutor(1) as pool:
        try:
            future = pool.submit(call, *arguments)
            wait_for(lambda: (cues / f"held-{batch_idx}").exists() or future.done())
            assert not future.done(), future.result()
            yield future
        finally:
            hold.unlink()


def preempt_at(trial, cues, batch_idx, call, *arguments):
    """Make a call on a trial of `slow(cues)`, and preempt it at a batch or soon after."""
    with held(cues, batch_idx, call, *arguments) as future:
        (cues / "slow").touch()
        trial.preempt()
    (cues / "slow").unlink()
    return future.result()


def slow(cues):
    return noisy({"entrypoint": "embedded:Slow", "data.cues": cues})


def troubled(trouble):
    return noisy({"entrypoint": "embedded:Troubled", "data.trouble": trouble})
