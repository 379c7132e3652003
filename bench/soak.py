"""Many simulated fault schedules, and real kills and preemptions at random instants.

Exits with 1 on any breach. docs/performance.md gives the method.
"""

import argparse
import contextlib
import ctypes
import faulthandler
import itertools
import json
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from pathlib import Path

import psutil

import trialog
from trialog_wire.events import Event
from trialog_wire.workloads import Saved

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support import TRIALOG, TRIALS, events, noisy, results, run
from support.oracle import check_seed

_PATIENCE = 120
_MOST_FAULTS_A_TRIAL = 12
_PR_SET_CHILD_SUBREAPER = 36
_LONG = {"searcher.max_length": 240, "min_validation_period": 60, "min_checkpoint_period": 40}
_PHASES = "start-up", "catch-up", "checkpoint write", "training"
_BREACHES = "invariant", "differing results", "lost result", "orphan", "hang", "error"
_PREEMPTING = signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2
_BLOWS = (
    "kill coordinator",
    "kill fork server",
    "kill whole tree",
    "signal coordinator",
    "signal every process",
)


class Breach(Exception):
    """A guarantee was broken. The arguments are one of `_BREACHES`, and the details."""


class Victim:
    """One trial, with the faults that it was dealt and the events that were seen of it."""

    def __init__(self, folder: Path, loader_workers: int) -> None:
        self.folder = folder
        self.config = noisy(_LONG | {"data.loader_workers": loader_workers, "max_restarts": 99})
        self.faults: list[tuple[str, float, float]] = []
        """Each with its kind, when its coordinator began, and when it struck."""
        self._seen: list[Event] = []

    def log(self) -> list[Event]:
        with contextlib.suppress(trialog.ConfigError):  # It may not have been created yet.
            return events(self.folder)
        return []

    def check_log(self) -> None:
        before, self._seen = self._seen, self.log()
        if self._seen[: len(before)] != before:
            raise Breach("lost result", "the log no longer begins as it did")

    def phase(self, began: float, struck: float) -> str:
        phase, is_writing = "start-up", False
        for event in (each for each in self._seen if began <= each.time <= struck):
            if event.type in ("WorkerLost", "TrialHalted"):
                phase, is_writing = "start-up", False
            phase = {"WorkerStarted": "catch-up", "WorkloadIssued": "training"}.get(
                event.type, phase
            )
            is_writing |= isinstance(getattr(event, "response", None), Saved)
            is_writing &= event.type != "CheckpointCommitted"
        return "checkpoint write" if is_writing else phase


class Soak:
    def __init__(self, scratch: Path, seed: int) -> None:
        self._scratch = scratch
        self._chance = random.Random(seed)
        self._numbers = itertools.count()
        self._calm: dict[str, object] = {}
        self._cold_seconds = self._warm_seconds = 0.0
        self.faults = Counter[tuple[str, str]]()
        self.breaches = Counter[str]()

    def simulated(self, seeds: range, home: str) -> None:
        for done, seed in enumerate(seeds, 1):
            _watch_for_a_deadlock()
            try:
                check_seed(seed, home)
            except Exception:
                self._report("invariant", f"check_seed({seed}, {home!r})\n{traceback.format_exc()}")
            self._show("simulated", done, len(seeds))

    def real(self, embedded: int, commands: int) -> None:
        # As a subreaper, this process adopts any orphans, so that it can count them.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        with trialog.sync.open_runtime(["cpu"]) as runtime:
            self._cold_seconds = _timed(runtime, self._scratch / "cold", until=1)
            self._warm_seconds = _timed(runtime, self._scratch / "calm")
            self._calm = results(self._scratch / "calm")
            (server,) = psutil.Process().children()
            self._deal("embedded", embedded, lambda *args: self._embedded(runtime, server, *args))
        self._deal("commands", commands, self._commands)

    def _deal(self, part: str, total: int, shake: Callable[[Victim, int], None]) -> None:
        done = 0
        while done < total:
            folder = self._scratch / f"trial-{next(self._numbers)}"
            victim = Victim(folder, loader_workers=int(self._chance.random() < 0.2))
            _watch_for_a_deadlock()
            try:
                shake(victim, min(total - done, _MOST_FAULTS_A_TRIAL))
                victim.check_log()
                if results(folder) != self._calm:
                    raise Breach("differing results", "they are not those of the run in peace")
                shutil.rmtree(folder)
            except Breach as breach:
                self._report(breach.args[0], f"{folder}: {breach.args[1]}")
                done += not victim.faults
            self.faults.update((kind, victim.phase(*when)) for kind, *when in victim.faults)
            done += len(victim.faults)
            self._show(part, done, total)

    def _embedded(
        self, runtime: trialog.sync.Runtime, server: psutil.Process, victim: Victim, most: int
    ) -> None:
        began, status = time.time(), "preempted"
        with (
            futures.ThreadPoolExecutor(1) as pool,
            runtime.open_trial(victim.folder, victim.config) as trial,
        ):
            while status == "preempted":
                call = pool.submit(trial.run)
                while len(victim.faults) < most:
                    _wait(lambda call=call: call.done() or _family(server)[1:], "a worker")
                    if futures.wait([call], self._delay()).done:
                        break
                    workers = _family(server)[1:]
                    kind = self._chance.choice(("kill worker", "preempt"))
                    if kind == "preempt":
                        trial.preempt()
                    elif not _send(workers, signal.SIGKILL):
                        continue
                    victim.faults.append((kind, began, time.time()))
                    victim.check_log()
                    if kind == "preempt":
                        break
                    psutil.wait_procs(workers, _PATIENCE)
                _wait(call.done, "the run to end")
                if error := call.exception():
                    raise Breach("error", repr(error))
                status = call.result().status
        _check_no_process(but=[server, *_family(server)[:1]])

    def _commands(self, victim: Victim, most: int) -> None:
        values = victim.config.to_dict() | {"entrypoint": f"{TRIALS / 'noisy.py'}:Noisy"}
        (config := self._scratch / "config.json").write_text(json.dumps(values))
        line = [*TRIALOG, "run", config, "--dir", victim.folder, "--device", "cpu"]
        output, code = self._scratch / "output", None
        while code != 0:
            with (
                output.open("w") as file,
                subprocess.Popen(line, stdout=file, stderr=file) as command,
            ):
                try:
                    expected = self._strike(command, victim, most)
                    _wait(lambda: command.poll() is not None, "the command to end")
                finally:
                    command.kill()
            _check_no_process()
            victim.check_log()
            if (code := command.returncode) not in (0, *expected):
                raise Breach("error", f"exit code {code}\n{output.read_text()}")

    def _strike(self, command: subprocess.Popen[bytes], victim: Victim, most: int) -> list[int]:
        """Deal faults until one must end the command, and return the exit codes that it allows."""
        coordinator, began = psutil.Process(command.pid), time.time()
        since = began

        def has_worker() -> bool:
            starts = [event.time for event in victim.log() if event.type == "WorkerStarted"]
            return command.poll() is not None or max(starts, default=0) > since

        while len(victim.faults) < most:
            if self._chance.random() < 0.3:
                time.sleep(self._chance.uniform(0, self._cold_seconds))
            else:
                _wait(has_worker, "a worker", every=0.03)
                time.sleep(self._delay())
            if command.poll() is not None:
                break
            kind = self._chance.choice(_BLOWS)
            number = signal.SIGKILL if "kill" in kind else self._chance.choice(_PREEMPTING)
            targets = [coordinator]
            if kind == "kill fork server":
                targets = coordinator.children()
            elif "coordinator" not in kind:
                targets += coordinator.children(recursive=True)
            if _send(targets, number):
                victim.faults.append((kind, began, since := time.time()))
                if kind != "kill fork server":
                    return [-number, 75]  # Python itself dies of a signal that comes very early.
        return []

    def _delay(self) -> float:
        """Draw the wait before a fault. Most are short, so as to hit start-up and catch-up."""
        return self._warm_seconds / 3 * self._chance.random() ** 2

    def _report(self, kind: str, details: str) -> None:
        self.breaches[kind] += 1
        print(f"\nBREACH, {kind}: {details}", flush=True)

    def _show(self, part: str, done: int, total: int) -> None:
        line = f"{part}: {done:,}/{total:,}, {self.breaches.total()} breaches"
        if sys.stderr.isatty():
            print(f"\r{line}", end="\n" * (done >= total), file=sys.stderr, flush=True)
        elif part != "simulated" or done % 500 == 0 or done == total:
            print(line, file=sys.stderr, flush=True)


def _watch_for_a_deadlock() -> None:
    """Restart a watchdog that ends the soak and prints each thread's stack.

    A deadlock in this process could not be counted as a breach in the usual way.
    """
    faulthandler.dump_traceback_later(5 * _PATIENCE, exit=True)


def _timed(runtime: trialog.sync.Runtime, folder: Path, until: int | None = None) -> float:
    began = time.monotonic()
    run(runtime, folder, noisy(_LONG), until)
    return time.monotonic() - began


def _wait(condition: Callable[[], object], what: str, every: float = 0.01) -> None:
    deadline = time.monotonic() + _PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            for child in psutil.Process().children():
                _send(child.children(recursive=True), signal.SIGKILL)
            raise Breach("hang", f"waited {_PATIENCE} s for {what}")
        time.sleep(every)


def _send(processes: Iterable[psutil.Process], number: int) -> bool:
    """Signal the processes, and return whether any of them was still alive."""
    reached = False
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            is_alive = process.status() != psutil.STATUS_ZOMBIE
            process.send_signal(number)
            reached |= is_alive
    return reached


def _family(server: psutil.Process) -> list[psutil.Process]:
    """Return a fork server's children, newest first: its spare, and then the workers."""
    return sorted(server.children(), key=lambda each: (each.create_time(), each.pid), reverse=True)


def _check_no_process(but: Iterable[psutil.Process] = ()) -> None:
    left = set(psutil.Process().children(recursive=True)) - set(but)
    if alive := psutil.wait_procs(left, _PATIENCE / 4)[1]:
        _send(alive, signal.SIGKILL)
        raise Breach("orphan", str(alive))


def _summary(soak: Soak, simulated: int) -> Iterator[str]:
    yield f"{simulated:,} simulated fault schedules, {soak.faults.total():,} real faults"
    yield f"{'':<22}" + "".join(f"{title:>18}" for title in (*_PHASES, "all"))
    for kind in sorted({kind for kind, _ in soak.faults}):
        counts = [soak.faults[kind, phase] for phase in _PHASES]
        yield f"{kind:<22}" + "".join(f"{count:>18}" for count in (*counts, sum(counts)))
    yield "Breaches: " + ", ".join(f"{kind} {soak.breaches[kind]}" for kind in _BREACHES)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulated", type=int, default=10_000, help="fault schedules")
    parser.add_argument("--in-bucket", type=int, default=10_000, help="those with a bucket")
    parser.add_argument("--embedded", type=int, default=960, help="worker kills and preemptions")
    parser.add_argument("--commands", type=int, default=40, help="blows to `trialog run`")
    parser.add_argument("--seed", type=int, default=0, help="the first simulated one, too")
    arguments = parser.parse_args()
    scratch = Path(tempfile.mkdtemp(prefix="trialog-soak-"))
    soak = Soak(scratch, arguments.seed)
    try:
        soak.simulated(range(arguments.seed, arguments.seed + arguments.simulated), "")
        soak.simulated(range(arguments.seed, arguments.seed + arguments.in_bucket), "s3://bucket/")
        if arguments.embedded or arguments.commands:
            soak.real(arguments.embedded, arguments.commands)
    finally:
        if not soak.breaches:  # After a breach, the folders are kept as evidence.
            shutil.rmtree(scratch)
    print(*_summary(soak, arguments.simulated + arguments.in_bucket), sep="\n")
    return int(bool(soak.breaches))


if __name__ == "__main__":
    sys.exit(main())
