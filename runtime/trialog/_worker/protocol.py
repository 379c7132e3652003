"""The worker's side of the protocol, with no I/O. The real worker and the simulator's both use it.

The caller owns the loop, so a training script can drive the protocol from inside its own loop:

    while protocol.command is None:
        send(*protocol.receive(next_message(), now()))
    send(protocol.answer(perform(protocol.command), now()))
"""

from trialog._core.bursts import next_in_burst
from trialog._failures import DescribedError, injected_failure
from trialog_wire import messages
from trialog_wire.workloads import Failure


class WorkerProtocol:
    """Turns the coordinator's messages into commands, and their results into replies.

    A request that arrives twice is carried out once. The protocol also tracks the bursts,
    suspensions and traps that come with a request.
    """

    def __init__(self) -> None:
        self.command: messages.Command | None = None
        """The command to carry out. It stays the same until it is answered."""
        self.traps: list[int | None] = []
        """The batches before which the coordinator wants to inject a fault."""
        self.is_suspending = False
        """Whether the step should stop before its next batch."""
        self.is_hung = False
        """Whether an injected hang has told the worker to do nothing more."""
        self._number = 0
        self._received_at = 0.0
        self._replies: list[messages.Reply] = []
        self._report: messages.Written | messages.WriteFailed | None = None
        self._trap: messages.Trapped | None = None

    @property
    def is_trapped(self) -> bool:
        """Whether the worker must do nothing but receive, until the coordinator has acted."""
        return self._trap is not None

    @property
    def suspend_from(self) -> int | None:
        """The batch from which the step should be suspended, if the request names one."""
        return self.command.suspend_from if isinstance(self.command, messages.Execute) else None

    def is_working_on(self, message: messages.ToWorker) -> bool:
        """Whether a message only repeats the request that is under way."""
        is_repeat = isinstance(message, messages.Request) and message.number == self._number
        return is_repeat and self.command is not None

    def receive(self, message: messages.ToWorker, now: float) -> list[messages.FromWorker]:
        """Handle a message, and return the messages to send. Raises an injected error."""
        match message:
            case messages.Request() if self.command:
                pass  # The coordinator sends a request again until it is answered.
            case messages.Request(number, command, traps) if number > self._number:
                self._number, self.command, self.traps = number, command, traps
                self._received_at, self._replies, self.is_suspending = now, [], False
            case messages.Request():
                return [*self._replies, *filter(None, [self._report])]
            case messages.Suspend(number):
                self.is_suspending |= number == self._number
            case messages.Act(action):
                trap, self._trap, self.is_hung = self._trap, None, action == "hang"
                if action in ("raise", "out-of-memory"):
                    raise DescribedError(injected_failure(action, trap.batch_idx if trap else None))
        return []

    def before_batch(self, batch_idx: int | None) -> messages.Trapped | None:
        """Check whether a suspension or a trap is due, and return the message for a trap.

        Call this before a batch, or with None in a command that has no batches. If it returns a
        message, send that, and go on receiving while `is_trapped`.
        """
        if batch_idx is not None:
            first = self.suspend_from
            self.is_suspending |= first is not None and batch_idx >= first
        if batch_idx in self.traps and (batch_idx is None or not self.is_suspending):
            self._trap = messages.Trapped(batch_idx)
        return self._trap

    def answer(self, result: messages.Result, now: float) -> messages.Reply:
        """End the command, and return the reply to send. In a burst, the next step follows."""
        assert self.command, "only a command has a result"
        seconds = now - self._received_at
        self.command = None if self.is_suspending else next_in_burst(self.command, result, seconds)
        return self._reply(result)

    def answer_instead(self, failure: Failure) -> messages.Reply:
        """Replace a reply that could not be sent, and end its burst."""
        self.command = None
        self._replies.pop()
        return self._reply(failure)

    def keep_report(self, report: messages.Written | messages.WriteFailed) -> None:
        """Keep the report on a checkpoint's write, to send it again. Any thread may call this."""
        self._report = report

    def _reply(self, result: messages.Result) -> messages.Reply:
        goes_on = self.command is not None
        self._replies.append(messages.Reply(self._number, result, len(self._replies), goes_on))
        return self._replies[-1]
