"""One-call entry points that work in a script, a notebook, or under any event loop."""

import contextlib
import sys
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import trio

from trialog import sync
from trialog._coordinator.portal import Portal
from trialog._coordinator.runtime import open_runtime, services
from trialog._inspect.weights import weights_at
from trialog._store.branch import At
from trialog._store.config import ConfigLike, StrPath
from trialog._store.output import OutputTail
from trialog._store.views import Outcome

T = TypeVar("T")

_RELAY_SECONDS = 0.2


def run(config: ConfigLike, dir: StrPath, **options: Any) -> Outcome:
    """Run one trial to its `max_length`, or resume it. What it prints goes to stderr.

    `options` are those of `open_trial`. An interrupt saves the trial before it is raised.
    """

    async def relay(output: OutputTail) -> None:
        try:
            while True:
                sys.stderr.writelines(output.new_lines())
                await trio.sleep(_RELAY_SECONDS)
        finally:
            sys.stderr.writelines(output.new_lines(last=True))

    async def run_trial() -> Outcome:
        async with (
            open_runtime(slots=1) as runtime,
            services() as background,
            runtime.open_trial(dir, config, **options) as trial,
        ):
            background.start_soon(relay, OutputTail(trial._ledger.folder.worker_log))
            return await trial.run()

    return block_on(run_trial)


def load_weights(dir: StrPath, at: At = "best", model: str | None = None) -> dict[str, Any]:
    """The `state_dict` of a model, by default the first, on the CPU. This imports torch.

    `at` is "best", "latest" or a number of batches. Weights with no checkpoint are rebuilt.
    """
    return block_on(lambda: weights_at(dir, at, model))


def block_on(work: Callable[[], Awaitable[T]]) -> T:
    with contextlib.closing(Portal()) as portal:
        return sync._wait(portal, work)
