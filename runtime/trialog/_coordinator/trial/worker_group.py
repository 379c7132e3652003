"""One launch of a trial's worker processes, which the coordinator treats as one."""

import math
import signal
from collections import deque
from collections.abc import Callable
from pathlib import Path

import trio
from attrs import define, evolve

from trialog._coordinator.notifier import Notifier
from trialog._coordinator.platform import LaunchFolders, Platform, Process, RankSpec
from trialog._failures import without_our_frames
from trialog_wire import messages
from trialog_wire.workloads import Failure

_FIRST_RESEND = 1.0
_LONGEST_RESEND = 300.0
_GRACE = 1.0
"""How long the other ranks may take to follow one that has failed."""

News = (
    messages.Reply
    | messages.Progress
    | messages.Notice
    | messages.Written
    | messages.WriteFailed
    | messages.OtherData
    | messages.SaveHere
)


class WorkerGone(Exception):
    """A worker has exited, hung or sent what cannot be decoded. The log does not say so yet."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class WorkerUnusable(Exception):
    """The workers cannot go on, and the log says why.

    `failure` is None if they did nothing wrong: their checkpoint was damaged, or a grace ran out.
    """

    def __init__(self, failure: Failure | None = None) -> None:
        self.failure = failure


class CheckpointUnusable(WorkerUnusable):
    """The workers needed something that their checkpoint could not hold, so that was dropped."""

    def __init__(self, reason: str) -> None:
        super().__init__()
        self.reason = reason


class Interrupted(Exception):
    """A goal was given up, since the trial is being preempted or its caller has been cancelled."""


@define(eq=False)
class _Rank:
    """One worker process, with its current request and what it has reported."""

    index: int
    process: Process | None = None
    request: messages.Request | None = None
    result: messages.Result | None = None
    written: messages.Written | None = None
    exited: messages.Exited | None = None
    is_stranded: bool = False
    """This rank waits for one that has failed, so it will answer nothing more."""

    @property
    def is_busy(self) -> bool:
        return self.request is not None and self.result is None

    @property
    def stack(self) -> str:
        return self.exited.stack if self.exited else ""

    @property
    def activity(self) -> messages.Activity:
        return self.exited.activity if self.exited else messages.Activity()

    @property
    def was_working(self) -> bool:
        """Whether it had an answer or a checkpoint to give when it was killed."""
        return self.is_busy or self.activity.writing

    def send(self, message: messages.ToWorker | None) -> None:
        if self.process and message and not self.exited:
            self.process.send(message)


class WorkerGroup:
    """Numbers requests, sends them again, drops duplicates, and notices an exit or a hang."""

    def __init__(self, notifier: Notifier, scratch: Path, hang_timeout: float) -> None:
        self.scratch = scratch
        self.is_debugging = False
        self.in_burst = False
        """The worker has gone on to the next step of a burst, and will answer it unasked."""
        self.notifier = notifier
        self._hang_timeout = hang_timeout or math.inf
        self._ranks: list[_Rank] = []
        self._asked: list[_Rank] = []
        self._inbox: deque[tuple[_Rank, messages.FromWorker]] = deque()
        self._number = self._index = 0
        self._silence = 0.0
        self._resend_at = _FIRST_RESEND
        self._grace_ends = math.inf
        self._first_exit: _Rank | None = None
        self._undecodable: Failure | None = None

    async def launch(
        self,
        platform: Platform,
        devices: list[str],
        folders: LaunchFolders,
        env: dict[str, str | None],
    ) -> None:
        self._ranks = [_Rank(index) for index in range(len(devices))]
        specs = [
            RankSpec(f"{self.scratch.name}-{rank.index}", devices[rank.index], self._receiver(rank))
            for rank in self._ranks
        ]
        processes = await platform.launcher.launch(specs, folders, env)
        for rank, process in zip(self._ranks, processes, strict=True):
            rank.process = process

    @property
    def pids(self) -> list[int]:
        return [rank.process.pid if rank.process else 0 for rank in self._ranks]

    @property
    def in_sync(self) -> bool:
        """False once a failure has left some ranks waiting for others."""
        return not any(rank.is_stranded for rank in self._ranks)

    def send(self, command: messages.Command) -> None:
        """Send a command to all ranks. `listen` gives their merged reply."""
        if len(self._ranks) > 1 and isinstance(command, messages.Execute):
            # A burst ends by the worker's clock, so the ranks would end theirs at different steps.
            command = evolve(command, more=0)
        self._number, self._index, self.in_burst = self._number + 1, 0, False
        self._asked = [rank for rank in self._ranks if not rank.is_stranded]
        self._silence, self._grace_ends = 0.0, math.inf
        for rank in self._asked:
            own = evolve(command, rank=rank.index) if type(command) is messages.Start else command
            rank.request, rank.result = messages.Request(self._number, own), None
            rank.send(rank.request)

    def suspend(self) -> None:
        """Ask for the running step to stop at a batch boundary. Rank 0 tells the others."""
        self._ranks[0].send(messages.Suspend(self._number))

    async def listen(self, seconds: float) -> News | None:
        """Return the next news of the workers, or raise `WorkerGone`.

        This returns None after `seconds`, or if the notifier wakes it for another reason.
        """
        if not self._inbox and not self._first_exit and not self._undecodable:
            await self._wait(seconds)
        while self._inbox:
            if news := self._handle(*self._inbox.popleft()):
                return news
        if self._undecodable:
            raise WorkerGone(self._undecodable)
        if (lost := self._first_exit) and lost.exited:
            raise WorkerGone(self._describe_exit(lost.exited, lost.index))
        if trio.current_time() >= self._grace_ends:
            return self._merge_results()
        if self._silence >= self._hang_timeout:
            await self.kill(want_stack=True)
            raise WorkerGone(self._describe_hang())
        return None

    async def kill(self, *, want_stack: bool = False) -> None:
        for rank in self._ranks:
            if rank.process and not rank.exited:
                rank.process.kill(want_stack=want_stack)
        while any(rank.process and not rank.exited for rank in self._ranks):
            await self.notifier.wait()

    async def _wait(self, seconds: float) -> None:
        """Wait for a notification, count the silence, and send the request again if none came."""
        if not self._silence:
            self._resend_at = _FIRST_RESEND
        patience = max(min(min(self._resend_at, self._hang_timeout) - self._silence, seconds), 0)
        began = trio.current_time()
        was_woken = await self.notifier.wait(min(began + patience, self._grace_ends))
        # Only the planned wait counts, so that freezing the whole job with SIGSTOP is not a hang.
        self._silence += min(trio.current_time() - began, patience) if was_woken else patience
        if not was_woken:
            gap = min(7 * self._silence, self._hang_timeout / 4, _LONGEST_RESEND)
            self._resend_at = self._silence + max(gap, _FIRST_RESEND)
            for rank in self._ranks:
                rank.send(rank.request)

    def _handle(self, rank: _Rank, message: messages.FromWorker) -> News | None:
        match message:
            case messages.Reply(number, result, index, goes_on):
                is_next = number == self._number and index == self._index
                if is_next and rank.is_busy and rank in self._asked:
                    self.in_burst, self._silence = goes_on, 0.0
                    if goes_on:
                        self._index += 1
                        return message
                    rank.result = result
                    if not any(each.is_busy for each in self._asked):
                        return self._merge_results()
                    if isinstance(result, Failure | messages.Damaged):
                        self._grace_ends = min(self._grace_ends, trio.current_time() + _GRACE)
            case messages.Progress():
                self._silence = 0.0
                return message
            case messages.Written(attempt=attempt):
                if rank.written is None or rank.written.attempt <= attempt:
                    rank.written = message
                parts = [each.written for each in self._ranks if each.written]
                if len(parts) == len(self._ranks) and all(p.attempt == attempt for p in parts):
                    files = {name: sums for each in parts for name, sums in each.files.items()}
                    seconds, is_live = (
                        max(p.seconds for p in parts),
                        any(p.has_live_graph for p in parts),
                    )
                    chunks = {name: it for each in parts for name, it in each.chunks.items()}
                    return evolve(
                        parts[0],
                        files=files,
                        seconds=seconds,
                        has_live_graph=is_live,
                        chunks=chunks,
                    )
            case messages.WriteFailed(failure=failure):
                return evolve(message, failure=evolve(failure, rank=rank.index))
            case messages.Undecodable(reason):
                text = (
                    f"{self._name(rank.index)} and its coordinator cannot decode a message "
                    f"({reason}). Check that both have the same version of trialog, and start "
                    "the coordinator again if trialog was upgraded while it ran."
                )
                self._undecodable = Failure("misuse", "ProtocolError", text, rank=rank.index)
            case messages.Notice() | messages.OtherData() | messages.SaveHere():
                return message
            case messages.Hello():
                rank.send(rank.request)
            case messages.Debugging():
                self._hang_timeout, self.is_debugging = math.inf, True
        return None

    def _merge_results(self) -> messages.Reply:
        """One reply for all ranks: a failure if there is one, or else rank 0's merged result."""

        def precedence(rank: _Rank) -> int:
            # A transient failure comes second, since it may only be the effect of another failure.
            if isinstance(rank.result, Failure):
                return int(rank.result.kind == "transient")
            return 0 if isinstance(rank.result, messages.Damaged) else 2 + rank.is_busy

        for rank in self._asked:
            rank.is_stranded = rank.is_busy
        chosen, self._asked, self._grace_ends = min(self._asked, key=precedence), [], math.inf
        result = chosen.result
        assert result is not None, "some rank has answered"
        if isinstance(result, Failure):
            result = evolve(result, rank=chosen.index)
        elif isinstance(result, messages.Done):
            answers = [
                each.result for each in self._ranks if isinstance(each.result, messages.Done)
            ]
            result = messages.Done([each for answer in answers for each in answer.witness])
        return messages.Reply(self._number, result)

    def _receiver(self, rank: _Rank) -> Callable[[messages.FromWorker | messages.Exited], None]:
        def take(message: messages.FromWorker | messages.Exited) -> None:
            if isinstance(message, messages.Exited):
                rank.exited, self._first_exit = message, self._first_exit or rank
            else:
                self._inbox.append((rank, message))
            self.notifier.notify()

        return take

    def _name(self, rank: int) -> str:
        return f"The worker of rank {rank}" if len(self._ranks) > 1 else "The worker"

    def _describe_exit(self, exited: messages.Exited, rank: int) -> Failure:
        code = exited.returncode
        how = f"exited with code {code}"
        if code < 0:
            how = f"was killed by signal {-code} ({signal.strsignal(-code)})"
        message = f"{self._name(rank)} {how}."
        stack = without_our_frames(exited.stack)
        number = -code if code < 0 else None
        return Failure("exit", "WorkerExit", message, exited.batch_idx, None, rank, stack, number)

    def _describe_hang(self) -> Failure:
        """Blame the rank that the others wait for, once all have been killed."""
        fewest = min(each.activity.collectives for each in self._ranks)

        def waits(rank: _Rank) -> bool:
            """Whether a rank waits for others. NCCL's calls do not block, so they are counted."""
            return rank.activity.waiting or rank.activity.collectives > fewest

        # A rank that gave no stack is suspect, since a stopped process cannot write one.
        suspects = [
            each for each in self._ranks if not each.stack or (each.was_working and not waits(each))
        ]
        rank = min(
            suspects or self._ranks, key=lambda each: (bool(each.stack), not each.was_working)
        )
        assert rank.exited, "all were killed"
        advice = "If it needs longer, raise recovery.hang_timeout."
        if waits(rank) and len(self._ranks) > 1:
            advice = (
                "It waits for ranks that do not come. Each rank must make the same calls of "
                "backward, step_optimizer and context.distributed."
            )
        name, batch_idx = self._name(rank.index), rank.exited.batch_idx
        message = f"{name} made no progress for {self._hang_timeout:g} s. {advice}"
        stack = without_our_frames(rank.stack)
        return Failure("hang", "WorkerHang", message, batch_idx, None, rank.index, stack)
