"""What a script's driver needs of its worker, since the script owns the stack."""

from contextlib import AbstractContextManager
from typing import NoReturn, Protocol

from trialog_wire import messages


class Host(Protocol):
    """The worker, as a script's driver sees it."""

    def answer(self, result: messages.Result) -> messages.Execute:
        """Answer the current command, serve any that need no training, and return the next."""

    def fail(self, error: BaseException) -> NoReturn:
        """Answer with a failure, and wait for the end. The script cannot catch anything."""

    def reject_checkpoint(self, reason: str) -> NoReturn:
        """Say that the restored checkpoint is of no use, since `reason`, and wait for the end."""

    def should_suspend(self, batch_idx: int) -> bool:
        """Whether to suspend the step before this batch. An injected fault acts here."""

    def leave_batch(self) -> None:
        """Note that a crash from here on is in no batch."""

    def tick(self) -> None:
        """Show that the script is not hung."""

    def ask_for_save(self) -> None:
        """Suspend the step here, and have a checkpoint taken."""

    def report_other_data(self, batch_idx: int, expected: str, found: str) -> None:
        """Say that a batch differs from its witness."""

    def protecting_files(self) -> AbstractContextManager[None]:
        """A block in which the script's writes do not reach the user's files."""


class Unusable(Exception):
    """The script cannot go on exactly from its checkpoint. The message completes "since ..."."""
