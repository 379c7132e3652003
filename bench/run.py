"""Run the benchmarks. docs/performance.md gives the method and the current figures.

A benchmark is a module beside this one with `measure(effort, scratch)`, which yields `Figure`s.
"""

import argparse
import importlib
import importlib.metadata
import os
import platform
import sys
import tempfile
from pathlib import Path

from _figures import Effort

HERE = Path(__file__).parent
BENCHMARKS = sorted(path.stem for path in HERE.glob("[!_]*.py") if path.stem not in ("run", "soak"))


def main() -> int:
    parser = argparse.ArgumentParser(description="Measure trialog. Exits 1 if a target is missed.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of: {', '.join(BENCHMARKS)}")
    parser.add_argument("--rounds", type=int, help="how often to measure (default 7; quick, 1)")
    parser.add_argument("--quick", action="store_true", help="small sizes, and no verdicts")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark {unknown[0]}; choose from {', '.join(BENCHMARKS)}")
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    effort = Effort(arguments.rounds or (1 if arguments.quick else 7), arguments.quick)

    print(
        f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, "
        f"load {os.getloadavg()[0]:.1f}, Python {platform.python_version()}, "
        f"torch {importlib.metadata.version('torch')}. Rounds: {effort.rounds}; median (range)."
    )
    missed = False
    for name in arguments.names or BENCHMARKS:
        benchmark = importlib.import_module(name)
        print(f"\n{name}: {benchmark.__doc__.splitlines()[0]}", flush=True)
        with tempfile.TemporaryDirectory(prefix="trialog-bench-") as scratch:
            for figure in benchmark.measure(effort, Path(scratch)):
                verdict = "" if effort.quick else figure.verdict
                print(f"  {figure.name:<44} {figure.summary:<30} {verdict}".rstrip(), flush=True)
                missed |= not (effort.quick or figure.meets_target)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
