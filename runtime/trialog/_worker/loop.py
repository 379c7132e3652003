"""A worker: it takes numbered requests, one at a time, until it is killed."""

import logging
import os
import sys
import threading
import time
from pathlib import Path
from typing import NoReturn, assert_never

import torch

from trialog._core.bursts import sequel
from trialog._core.parsing import recorded
from trialog._failures import Reported, describe, injected
from trialog._store import checkpoints
from trialog._store.disk import Disk, storage_advice
from trialog._worker import lifetime
from trialog._worker.activity import SharedActivity
from trialog._worker.imports import deliver_warnings, load_entrypoint
from trialog._worker.link import Link, Notices
from trialog._worker.probe import Probe, ignore_breakpoint
from trialog._worker.writer import BackgroundWrite
from trialog.pytorch import _environment, _snapshot
from trialog.pytorch._engine import Engine
from trialog.pytorch._ranks import Group, Ranks
from trialog.pytorch._seeding import Seeds
from trialog.pytorch._setup import Observer, Setup
from trialog_wire import messages
from trialog_wire.codec import MAX_MESSAGE
from trialog_wire.schema import WireError
from trialog_wire.workloads import Failure, Saved, Workload

_LISTEN_SECONDS = 0.02
_PROGRESS_SECONDS = 0.1
_SECONDS_TO_CLEAR_SCREEN = 0.3


class _Worker:
    def __init__(self, link: Link, device: torch.device, activity: SharedActivity) -> None:
        self._link = link
        self._device = device
        self._activity = activity
        self._built: Engine | None = None
        self._ranks = Ranks()
        self._probe: Probe | None = None
        self._pid = os.getpid()
        self._number = 0
        self._replies: list[messages.Reply] = []
        self._write: BackgroundWrite | None = None
        self._suspend = False
        self._pause_from: int | None = None
        self._traps: list[int | None] = []
        self._anticipated = False
        self._listen_at = 0.0
        self._report_at = 0.0

    @property
    def _engine(self) -> Engine:
        assert self._built, "the first request is Start"
        return self._built

    def serve(self) -> NoReturn:
        self._link.send(messages.Hello())
        while True:
            request = self._link.receive()
            if not isinstance(request, messages.Request):
                self._heed(request)
            elif request.number > self._number:
                self._number, self._suspend, self._traps = request.number, False, request.traps
                self._answer(request.command)
            else:  # The coordinator asks again when it has heard nothing for a while.
                for reply in self._replies:
                    self._link.send(reply)
                if self._write and self._write.report:
                    self._link.send(self._write.report)

    def _answer(self, command: messages.Command | None) -> None:
        self._replies, began = [], time.monotonic()
        while command:
            result = self._try(command)
            command = None if self._suspend else sequel(command, result, time.monotonic() - began)
            try:
                self._reply(result, goes_on=command is not None)
            except WireError:
                message = (
                    f"The metrics of one workload are over {MAX_MESSAGE >> 20} MiB. "
                    "Report less from each batch, or lower scheduling_unit."
                )
                self._reply(Failure("misuse", "InvalidTrial", message), goes_on=False)
                return

    def _reply(self, result: messages.Result, *, goes_on: bool) -> None:
        reply = messages.Reply(self._number, result, len(self._replies), goes_on)
        self._link.send(reply)
        self._replies.append(reply)
        if self._write and isinstance(result, Saved):
            # Only now, so that its hold on the GIL overlaps the round trip.
            self._write.start(self._link, self._activity)

    def _try(self, command: messages.Command) -> messages.Result:
        try:
            result = self._perform(command)
        except (Exception, SystemExit) as error:
            if os.getpid() != self._pid:
                raise
            if self._probe:
                self._probe.examine(error)
            result = describe(error)
        self._activity.set_batch(None)
        deliver_warnings()
        lifetime.flush_output()
        return result

    def _perform(self, command: messages.Command) -> messages.Result:
        match command:
            case messages.Start():
                return self._start(command)
            case messages.Execute(workload, replaying, suspend_at):
                self._engine.moment.replaying, self._pause_from = replaying, command.pause_from
                if workload.kind is Workload.Kind.RUN_STEP:
                    self._ranks._call_vote()
                    return self._engine.train(workload, suspend_at, self._wants_pause)
                self._trap(None)
                return self._engine.validate(self._tick)
            case messages.Save():
                return self._save(command)
            case messages.Announce(uuid, path):
                self._engine.announce(uuid, path)
                return messages.Done()
            case messages.Terminate():
                return self._terminate()
            case _:
                assert_never(command)

    def _start(self, start: messages.Start) -> messages.Ready | messages.Damaged:
        stored = start.checkpoint
        if stored:
            names = {_snapshot.file_name(0), _snapshot.file_name(start.rank)}
            files = {name: sums for name, sums in stored.files.items() if name in names}
            try:
                if damage := checkpoints.damage(Disk(), Path(stored.path), files):
                    return messages.Damaged(damage)
            except OSError as error:
                advice = storage_advice(error.filename or stored.path, error, "read")
                raise Reported(Failure("transient", checkpoints.REFUSED, advice)) from None
        settings = recorded(start.config)
        reproducibility = settings.reproducibility
        if start.probe:  # Or else a kernel's error is raised in some later call, or a later batch.
            os.environ.setdefault("CUDA_LAUNCH_BLOCKING", "1")
        environment = _environment.prepare(
            self._device, start.threads, reproducibility.deterministic
        )
        if (size := settings.resources.slots_per_trial) > 1:
            waiting = self._activity.waiting
            self._ranks = Group(start.rank, size, start.rendezvous, self._device, waiting)
            self._activity.follow_collectives(self._ranks._count_collectives)
        sys.breakpointhook = ignore_breakpoint
        if start.probe:
            self._probe = Probe(start.probe, start.rank, self._stop_for_debugger)
        setup = Setup(
            start.trial_id,
            settings,
            recorded(start.first_config),
            self._device,
            Path(start.output_dir),
            stored.batches if stored else 0,
            self._ranks,
            self._probe or Observer(),
            start.engine_scheme,
        )
        Seeds(reproducibility.experiment_seed, self._device).stream("import")(0)
        trial_class = load_entrypoint(settings.entrypoint, Path(start.root), Path(start.code))
        self._built = Engine(trial_class, setup, start.replaying, stored.uuid if stored else None)
        self._trap(None)
        self._built.start(Path(stored.path) if stored else None)
        return messages.Ready(self._built.shape, environment, bool(self._built.hooks.on_any_rank))

    def _stop_for_debugger(self) -> None:
        if os.getpid() == self._pid:
            self._link.send(messages.Debugging())
            time.sleep(_SECONDS_TO_CLEAR_SCREEN)

    def _wants_pause(self, batch_idx: int) -> bool:
        self._activity.set_batch(batch_idx)
        self._tick()
        if self._pause_from is not None and batch_idx >= self._pause_from:
            self._suspend = True
        if self._traps and not self._suspend:
            self._trap(batch_idx)
        is_urgent = bool(self._traps) or self._pause_from is not None
        return self._ranks._agree_to_pause(batch_idx, self._suspend, is_urgent)

    def _trap(self, batch_idx: int | None) -> None:
        if batch_idx in self._traps:
            self._link.send(messages.Trapped(batch_idx))
            while (message := self._link.receive()) != messages.Act("go-on"):
                self._heed(message, batch_idx)

    def _heed(self, message: messages.ToWorker, batch_idx: int | None = None) -> None:
        match message:
            case messages.Suspend(number):
                self._suspend |= number == self._number
            case messages.Act("hang"):
                threading.Event().wait()
            case messages.Act("raise" | "out-of-memory" as action):
                raise Reported(injected(action, batch_idx))

    def _tick(self) -> None:
        """Between two batches. Quick ones pay for no more than a look at the clock."""
        now = time.monotonic()
        if now < self._listen_at:
            return
        self._listen_at = now + _LISTEN_SECONDS
        while self._link.has_message():
            self._heed(self._link.receive())
        if now >= self._report_at:
            self._report_at = now + _PROGRESS_SECONDS
            self._link.send(messages.Progress(self._engine.moment.batches))
            self._anticipated = self._anticipated or self._engine.anticipate_snapshot()

    def _save(self, save: messages.Save) -> Saved:
        last, self._write = self._write, None
        if last:
            last.give_up()
        if save.again:
            assert last, "only a write that has begun is tried again"
            snapshot, seconds = last.snapshot, last.copy_seconds
        else:
            self._engine.moment.replaying, began = save.replaying, time.monotonic()
            snapshot, seconds = self._engine.snapshot(), time.monotonic() - began
        self._write = BackgroundWrite(save, snapshot, self._ranks.rank, seconds)
        return Saved(save.uuid, self._engine.moment.stop_requested)

    def _terminate(self) -> messages.Done:
        try:
            if self._built:
                self._built.hooks.run("on_trial_shutdown", self._built.moment.batches)
        finally:
            lifetime.wind_down()
        return messages.Done()


def _redirect_output(path: str) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    for number in (1, 2):
        os.dup2(descriptor, number)
    os.close(descriptor)
    sys.stdout = sys.stderr = os.fdopen(1, "w", 1, "utf-8", "backslashreplace", closefd=False)


def _claim(device: str) -> torch.device:
    """Hide every GPU but this worker's own. CUDA reads the variable at its first call."""
    kind, _, index = device.partition(":")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if kind == "cuda" and visible:
        index = visible.split(",")[int(index)]
    os.environ["CUDA_VISIBLE_DEVICES"] = index
    return torch.device("cuda:0" if kind == "cuda" else "cpu")


def serve(request: messages.Fork, activity: SharedActivity) -> NoReturn:
    _redirect_output(request.output)
    link = Link(request)
    logging.getLogger("trialog").addHandler(Notices(link))
    logging.getLogger("trialog").propagate = False
    _Worker(link, _claim(request.device), activity).serve()
