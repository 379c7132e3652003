"""One-call entry points that work in a script, a notebook, or under any event loop."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

import trio

from trialog import sync
from trialog._coordinator.portal import Portal
from trialog._coordinator.runtime import open_runtime, services
from trialog._coordinator.trial import Trial
from trialog._core.placement import Sole
from trialog._inspect import replay as replaying
from trialog._inspect.weights import weights_at
from trialog._store.branch import At
from trialog._store.config import ConfigLike, StrPath
from trialog._store.output import OutputTail, tolerating_closed_stderr
from trialog._store.views import Outcome

T = TypeVar("T")

_RELAY_SECONDS = 0.2


def run(config: ConfigLike, dir: StrPath, **options: Any) -> Outcome:
    """Run one trial to its `max_length`, or resume it. What it prints goes to stderr.

    `options` are those of `open_trial`. An interrupt saves the trial before it is raised.
    """

    async def run_trial() -> Outcome:
        async with (
            open_runtime(Sole()) as runtime,
            runtime.open_trial(dir, config, **options) as trial,
            _relaying(trial),
        ):
            return await trial.run()

    return block_on(run_trial)


def load_weights(dir: StrPath, at: At = "best", model: str | None = None) -> dict[str, Any]:
    """The `state_dict` of a model, by default the first, on the CPU. This imports torch.

    `at` is "best", "latest" or a number of batches. Weights with no checkpoint are rebuilt.
    """
    return block_on(lambda: weights_at(dir, at, model))


def replay(
    dir: StrPath,
    *,
    start: int | None = None,
    end: int | None = None,
    debug: bool = False,
    rank: int | None = None,
    first_nan: bool = False,
    current_code: bool = False,
) -> replaying.Replay:
    """`trialog replay`, where `start` is --from and `end` is --to. It changes nothing in `dir`."""
    wishes = replaying.Wishes(start, end, debug, rank, first_nan, current_code)
    return block_on(lambda: replaying.replay(dir, wishes, _relaying))


@contextlib.asynccontextmanager
async def _relaying(trial: Trial) -> AsyncIterator[None]:
    output = OutputTail(trial._ledger.folder.worker_log)

    async def relay() -> None:
        while True:
            output.relay()
            await trio.sleep(_RELAY_SECONDS)

    try:
        async with services() as background:
            background.start_soon(relay)
            yield
    finally:
        output.relay(last=True)


def block_on(work: Callable[[], Awaitable[T]]) -> T:
    with tolerating_closed_stderr(), contextlib.closing(Portal()) as portal:
        return sync._wait(portal, work)
