"""On a GPU: throughput, the cost of determinism, the stall for 2 GB, and recovery."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from _figures import Effort, Figure, by_side, ratios
from _sides import BARE, ENDLESS, PERIOD, TRIALOG, Job, finished, milliseconds_a_batch
from attrs import evolve
from recovery import start_and_kill
from stall import stalls

_FREE = f"{BARE}, not deterministic"
_NAME_GPU = "import torch; print(torch.cuda.get_device_name() if torch.cuda.is_available() else '')"


def measure(effort: Effort, scratch: Path) -> Iterator[Figure]:
    """Measure on the GPU. Without one, `--quick` still runs everything, shrunk, on the CPU."""
    gpu = subprocess.check_output([sys.executable, "-c", _NAME_GPU], text=True).strip()
    if not (gpu or effort.quick):
        print("  Skipped: there is no GPU.")
        return
    print(f"  On {gpu or 'the CPU'}.", flush=True)
    period = 4 if effort.quick else PERIOD
    job = Job(
        batches=4 * period,
        step=period,
        stamp_every=period,
        save_batches=period,
        device="cuda" if gpu else "cpu",
        deterministic=True,
        shrunk=effort.quick,
    )
    yield from _throughput(effort, scratch, "ResNet", evolve(job, net="resnet"))
    yield from _throughput(effort, scratch, "transformer", evolve(job, net="transformer"))
    yield from stalls(effort, scratch, 8 if effort.quick else 2000, job.device)

    job = evolve(job, net="resnet", batches=ENDLESS, stamp_every=1)
    rounds = [start_and_kill(scratch, TRIALOG, job) for _ in range(effort.rounds)]
    cold, restarted, _ = zip(*rounds, strict=True)
    yield Figure("ResNet, cold start to first batch", cold, "ms")
    yield Figure("ResNet, kill to next batch", restarted, "ms")


def _throughput(effort: Effort, scratch: Path, name: str, job: Job) -> Iterator[Figure]:
    plans = {
        TRIALOG: (TRIALOG, job),
        BARE: (BARE, job),
        _FREE: (BARE, evolve(job, deterministic=False)),
    }
    pace: dict[str, list[float]] = {side: [] for side in plans}
    for side in effort.turns(list(plans)):
        pace[side].append(milliseconds_a_batch(finished(scratch, *plans[side]).stamps(), job.step))
    yield from by_side(f"{name} batch", pace, "ms")
    speed = ratios(pace[BARE], pace[TRIALOG])
    yield Figure(f"{name}, speed against the bare loop", speed, at_least=0.98)
    yield Figure(f"{name}, speed with determinism over without", ratios(pace[_FREE], pace[BARE]))
