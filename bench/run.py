"""Run the benchmarks. docs/performance.md gives the method and the current figures.

A benchmark is a module beside this one with `measure(effort, scratch)`, which yields `Figure`s.
"""

import argparse
import importlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from _figures import Effort, Figure
from _sides import tune_client

HERE = Path(__file__).parent
WITH_PEERS = ["training", "steps", "trials", "recovery", "endurance"]
"""These come first and share one Ray, which would disturb the others."""
BENCHMARKS = WITH_PEERS + sorted(
    {path.stem for path in HERE.glob("[!_]*.py")} - {"run", "soak", *WITH_PEERS}
)
_PEERS = ["lightning", "ray"]


def main() -> int:
    arguments = _arguments()
    # SIGTERM must unwind the stack, since some child processes run until they are stopped.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    rounds = arguments.rounds or (1 if arguments.quick else 7)
    effort = Effort(rounds, arguments.quick, arguments.peers)
    machine = _machine()
    print(f"{machine}. Rounds: {rounds}; median (range).")
    saved = {"machine": machine, "rounds": rounds, "quick": effort.quick, "figures": []}
    missed = False
    try:
        for name in arguments.names:
            for figure in _measure(name, effort):
                verdict = "" if effort.quick else figure.verdict
                print(f"  {figure.name:<52} {figure.summary:<30} {verdict}".rstrip(), flush=True)
                missed |= not (effort.quick or figure.meets_target)
                saved["figures"].append(_record(name, figure, verdict))
                # Saving after each figure means that an interruption loses nothing.
                if arguments.json:
                    arguments.json.write_text(json.dumps(saved, indent=1) + "\n")
    finally:
        tune_client.stop()
    return int(missed)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Measure trialog. Exits 1 if a target is missed.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of: {', '.join(BENCHMARKS)}")
    parser.add_argument("--rounds", type=int, help="how often to measure (default 7; quick, 1)")
    parser.add_argument("--quick", action="store_true", help="small sizes, and no verdicts")
    parser.add_argument(
        "--no-peers", dest="peers", action="store_false", help="leave out Lightning and Ray Tune"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="save every figure's samples")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark {unknown[0]}; choose from {', '.join(BENCHMARKS)}")
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"there is no folder {arguments.json.parent}")
    arguments.names = [name for name in BENCHMARKS if name in (arguments.names or BENCHMARKS)]
    arguments.peers &= arguments.names[0] in WITH_PEERS
    if arguments.peers and not all(map(importlib.util.find_spec, _PEERS)):
        parser.error('the peers are missing; pip install -e ".[bench]", or pass --no-peers')
    return arguments


def _machine() -> str:
    packages = ["torch", *filter(importlib.util.find_spec, _PEERS)]
    return (
        f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, "
        f"load {os.getloadavg()[0]:.1f}, Python {platform.python_version()}, "
    ) + ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)


def _measure(name: str, effort: Effort) -> Iterator[Figure]:
    if name not in WITH_PEERS:
        tune_client.stop()
    benchmark = importlib.import_module(name)
    print(f"\n{name}: {benchmark.__doc__.splitlines()[0]}", flush=True)
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="trialog-bench-") as scratch:
        yield from benchmark.measure(effort, Path(scratch))
    print(f"  (measured in {time.monotonic() - began:.0f} s)", flush=True)


def _record(benchmark: str, figure: Figure, verdict: str) -> dict[str, object]:
    return {
        "benchmark": benchmark,
        "name": figure.name,
        "unit": figure.unit,
        "median": statistics.median(figure.samples),
        "samples": list(figure.samples),
        "summary": figure.summary,
        "verdict": verdict,
    }


if __name__ == "__main__":
    sys.exit(main())
