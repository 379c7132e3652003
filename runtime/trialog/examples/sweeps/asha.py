"""Asynchronous successive halving under trio, with a live table.

python -m trialog.examples.sweeps.asha DIR
"""

import argparse
import contextlib
import functools
import math
import random
from collections.abc import Callable, Sequence
from pathlib import Path

import trio
from rich.live import Live
from rich.table import Table

import trialog

CONFIG = Path(__file__).with_name("config.yaml")
KEEP_ONE_IN = 3


def sample(name: str) -> dict[str, float]:
    """Draw the hyperparameters of a trial, as config overrides."""
    chance = random.Random(name)  # Seeding by name gives the same values after a restart.
    lr, width = 10 ** chance.uniform(-3, 0), chance.choice([8, 16, 32, 64])
    return {"hyperparameters.lr": lr, "hyperparameters.width": width}


async def asha(
    runtime: trialog.Runtime,
    folder: Path = Path("runs"),
    trials: int = 18,
    rungs: Sequence[int] = (20, 60, 180),
    on_open: Callable[[trialog.Trial], object] = lambda trial: None,
) -> str | None:
    """Run the sweep, and return the name of the best trial that reached the last rung."""
    config = trialog.Config.load(CONFIG, {"searcher.max_length": rungs[-1]})
    losses: dict[int, dict[str, float]] = {rung: {} for rung in rungs}
    for each in runtime.records.values():
        losses[each["rung"]][each["name"]] = each["loss"]

    async def is_promoted(name: str, rung: int) -> bool:
        """Whether a trial goes on. That depends on order of arrival, so the journal keeps it."""
        loss, rivals = losses[rung][name], losses[rung].values()
        leads = loss < math.inf and sum(each < loss for each in rivals) < len(rivals) / KEEP_ONE_IN
        verdict = {"name": name, "rung": rung, "loss": loss, "promoted": leads}
        return bool((await runtime.record(f"{name}@{rung}", verdict))["promoted"])

    async def climb(name: str) -> None:
        async with runtime.open_trial(folder / name, config, overrides=sample(name)) as trial:
            on_open(trial)
            # A failed trial shows in its status, and must not end the sweep.
            with contextlib.suppress(trialog.TrialFailed):
                for rung in rungs:
                    while (outcome := await trial.run(until=rung)).status == "preempted":
                        pass
                    # An operator's `trialog pause` ends the call short of the rung.
                    if (
                        outcome.status not in ("paused", "completed")
                        or outcome.steps_completed < rung
                    ):
                        return
                    loss = outcome.metric
                    losses[rung][name] = math.inf if loss is None or math.isnan(loss) else loss
                    if rung != rungs[-1] and not await is_promoted(name, rung):
                        await trial.stop()
                        return

    async with trio.open_nursery() as nursery:
        for number in range(trials):
            nursery.start_soon(climb, f"trial-{number:02}")
    finalists = losses[rungs[-1]]
    return min(sorted(finalists), key=finalists.__getitem__, default=None)


def table(trials: list[trialog.Trial]) -> Table:
    rows = []
    for trial in trials:
        state = trial.state
        loss = state.best.metric if state.best and state.best.metric is not None else math.inf
        rows.append((loss, trial.path.name, state.status, state.steps_completed))
    shown = Table("trial", "status", "batches", "best loss")
    for loss, name, status, batches in sorted(rows):
        shown.add_row(name, status, str(batches), f"{loss:.4f}" if loss < math.inf else "")
    return shown


async def main(folder: Path, count: int) -> None:
    opened: list[trialog.Trial] = []
    async with trialog.open_runtime(journal=folder / "sweep.log") as runtime:
        with Live(get_renderable=functools.partial(table, opened)):
            best = await asha(runtime, folder, count, on_open=opened.append)
    print(f"\nBest: {best}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Asynchronous successive halving.")
    parser.add_argument("folder", metavar="DIR", type=Path)
    parser.add_argument("--trials", type=int, default=18)
    arguments = parser.parse_args()
    trio.run(main, arguments.folder, arguments.trials)
