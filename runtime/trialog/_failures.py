"""Describes an exception as a `Failure` for the log, with trialog's own frames left out."""

import contextlib
import re
import traceback
from pathlib import Path
from typing import Any

from attrs import evolve

import trialog_wire
from trialog._errors import ConfigError, InvalidHP, InvalidTrial
from trialog_wire.values import UnstorableError, plain
from trialog_wire.workloads import Failure, FailureKind

_PACKAGE = Path(__file__).parent
_OURS = (
    *(str(_PACKAGE / start) for start in ("_", "metrics", "pytorch", "testing")),
    str(Path(trialog_wire.__file__).parent),
    "<frozen importlib",
)
_DUMPED_FRAME = re.compile(r'  File "(.*)", line \S+ in ')
_LONGEST_MESSAGE = 4_000
_LONGEST_TRACEBACK = 60_000


class DescribedError(Exception):
    """Carries a `Failure` up from where it happened, where its batch and samples were known."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure = failure


def describe(
    error: BaseException, batch_idx: int | None = None, sample_indices: Any = None
) -> Failure:
    """The `Failure` for an exception, with its message and traceback cut to a bounded size."""
    if isinstance(error, DescribedError):
        failure = error.failure
        return failure if failure.batch_idx is not None else evolve(failure, batch_idx=batch_idx)
    report = traceback.TracebackException.from_exception(error)
    _hide_our_frames(report)
    return Failure(
        kind=_kind(error),
        type=type(error).__name__,
        message=str(report)[:_LONGEST_MESSAGE],
        batch_idx=batch_idx,
        sample_indices=plain_indices(sample_indices),
        traceback="".join(report.format())[-_LONGEST_TRACEBACK:] if _has_source(report) else "",
    )


def injected_failure(action: str, batch_idx: int | None) -> Failure:
    """The `Failure` that the fault `raise` or `out-of-memory` causes."""
    error = MemoryError if action == "out-of-memory" else RuntimeError
    return describe(error(f"The fault {action} was injected here."), batch_idx)


def is_ours(filename: str) -> bool:
    """Whether a frame in this file is trialog's or importlib's, and so is hidden from users."""
    return filename.startswith(_OURS)


def without_our_frames(dump: str) -> str:
    """Remove trialog's frames from the stack of a crash or a hang, as faulthandler writes it."""

    def is_noise(line: str) -> bool:
        if frame := _DUMPED_FRAME.match(line):
            return is_ours(frame[1]) or frame[1] == "<string>"
        return line.startswith("Extension modules:")

    return "".join(line for line in dump.splitlines(keepends=True) if not is_noise(line))


def _kind(error: BaseException) -> FailureKind:
    if isinstance(error, InvalidHP):
        return "invalid_hp"
    if isinstance(error, InvalidTrial | ConfigError | UnstorableError):
        return "misuse"
    message = str(error) if isinstance(error, RuntimeError) else ""
    # Classes are compared by name, since this module must not import torch.
    names = {kind.__name__ for kind in type(error).__mro__}
    # Only torch's own allocator raises OutOfMemoryError. CUDA's errors say so in their text.
    on_device = "AcceleratorError" in names or re.search(r"(?i)\b(cuda|hip)\b", message)
    if (
        names & {"MemoryError", "OutOfMemoryError"}
        or (on_device and "out of memory" in message)
        or re.search(r"allocate memory|\b(CU|HIP)[A-Z_]+_ALLOC(ATION)?_FAILED\b", message)
    ):
        return "out_of_memory"
    lost_peer = "DistError" in names or "gloo/transport" in message
    if isinstance(error, OSError) or lost_peer or message.startswith("DataLoader worker (pid"):
        return "transient"
    return "exception"


def _hide_our_frames(report: traceback.TracebackException | None) -> None:
    while report is not None:
        report.stack[:] = [frame for frame in report.stack if not is_ours(frame.filename)]
        report = report.__cause__ or report.__context__


def _has_source(report: traceback.TracebackException) -> bool:
    """Whether a traceback would show more than the message: a frame, a cause or a syntax error."""
    return bool(report.stack or report.__cause__ or getattr(report, "filename", None))


def plain_indices(indices: Any) -> list[object] | None:
    """A batch's sample indices as a list of plain values, or None if they cannot be stored."""
    with contextlib.suppress(UnstorableError):
        values = plain(indices, "indices")
        return values if values is None or isinstance(values, list) else [values]
    return None
