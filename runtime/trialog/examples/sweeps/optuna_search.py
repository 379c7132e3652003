"""Optuna's ask and tell with pruning, under asyncio. It needs the extra `examples`.

python -m trialog.examples.sweeps.optuna_search DIR

The study lives in memory. A second start builds it again from the journal and the trials' logs.
"""

import argparse
import asyncio
import math
from pathlib import Path

import optuna
from optuna.trial import TrialState

import trialog.aio

CONFIG = Path(__file__).with_name("config.yaml")
CHECKS = (20, 60, 180)
AT_ONCE = 2


async def attempt(runtime: trialog.aio.Runtime, study: optuna.Study, path: Path) -> None:
    """Run one trial that the study suggests, until it ends or is pruned."""
    if path.name in runtime.records:
        study.enqueue_trial(runtime.records[path.name])
    asked = study.ask()
    asked.set_user_attr("name", path.name)
    asked.suggest_float("lr", 1e-3, 1, log=True)
    asked.suggest_int("width", 8, 64, log=True)
    params = await runtime.record(path.name, asked.params)

    overrides = {f"hyperparameters.{name}": value for name, value in params.items()}
    async with runtime.open_trial(path, CONFIG, overrides=overrides) as trial:
        for batches in CHECKS:
            try:
                outcome = await trial.run(until=batches)
            except trialog.TrialFailed:
                study.tell(asked, state=TrialState.FAIL)
                return
            loss = math.nan if outcome.metric is None else outcome.metric
            asked.report(loss, batches)
            if outcome.status != "paused":
                study.tell(asked, loss)
                return
            if await runtime.record(f"{path.name}@{batches}", bool(asked.should_prune())):
                await trial.stop()
                study.tell(asked, state=TrialState.PRUNED)
                return


async def main(folder: Path, count: int) -> None:
    async with trialog.aio.open_runtime(AT_ONCE, journal=folder / "sweep.log") as runtime:
        study = optuna.create_study(
            # With one fixed seed, a second start would suggest the first start's values again.
            sampler=optuna.samplers.TPESampler(n_startup_trials=5, seed=len(runtime.records)),
            pruner=optuna.pruners.MedianPruner(n_startup_trials=2),
        )
        paths = (folder / f"trial-{number:02}" for number in range(count))

        async def work() -> None:
            for path in paths:
                await attempt(runtime, study, path)

        async with asyncio.TaskGroup() as group:
            for _ in range(AT_ONCE):
                group.create_task(work())
    pruned = study.get_trials(states=[TrialState.PRUNED])
    print(f"{len(study.trials)} trials, {len(pruned)} pruned")
    print(f"Best: {study.best_trial.user_attrs['name']} {study.best_params}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="An Optuna search with pruning.")
    parser.add_argument("folder", metavar="DIR", type=Path)
    parser.add_argument("--trials", type=int, default=16)
    arguments = parser.parse_args()
    asyncio.run(main(arguments.folder, arguments.trials))
