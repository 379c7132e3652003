"""Population-based training with forks, on plain threads.

python -m trialog.examples.sweeps.pbt DIR

Each choice follows from a seed and from results that the trials' logs keep, so a second start
makes the same choices and there is no need for a journal.
"""

import argparse
import math
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path

import trialog.sync

CONFIG = Path(__file__).with_name("config.yaml")
GENERATIONS = (60, 120, 180)
POPULATION = 4


def loss_at(runtime: trialog.sync.Runtime, member: Path, lr: float, batches: int) -> float:
    """Train a member up to `batches`, and return its loss, or infinity if it has no finite one."""
    with runtime.open_trial(member, CONFIG, overrides={"hyperparameters.lr": lr}) as trial:
        loss = trial.run(until=batches).metric
    return loss if loss is not None and math.isfinite(loss) else math.inf


def evolve(runtime: trialog.sync.Runtime, pool: ThreadPoolExecutor, folder: Path) -> Path:
    """Replace the worse half by forks of the better half between generations. Return the best."""
    chance = random.Random(0)
    rates = {folder / f"founder-{n}": 10 ** chance.uniform(-3, -1) for n in range(POPULATION)}
    for batches in GENERATIONS:
        losses = pool.map(loss_at, repeat(runtime), rates, rates.values(), repeat(batches))
        ranked = sorted(zip(losses, rates, strict=True))
        for loss, member in ranked:
            print(
                f"{batches:>4} batches  {member.name:<12} lr {rates[member]:.4f}  loss {loss:.4f}"
            )
        if batches == GENERATIONS[-1]:
            break
        for place in range(POPULATION // 2):
            (_, winner), (_, loser) = ranked[place], ranked[-1 - place]
            child, lr = folder / f"fork-{batches}-{place}", rates[winner] * chance.choice([0.5, 2])
            runtime.fork(winner, child, at=batches, overrides={"hyperparameters.lr": lr})
            rates[child] = lr
            del rates[loser]
    return ranked[0][1]


def main(folder: Path) -> None:
    # The runtime closes first, so that an interrupt saves the trials and frees their threads.
    with ThreadPoolExecutor(POPULATION) as pool, trialog.sync.open_runtime() as runtime:
        print(f"Best: {evolve(runtime, pool, folder).name}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Population-based training.")
    parser.add_argument("folder", metavar="DIR", type=Path)
    main(parser.parse_args().folder)
