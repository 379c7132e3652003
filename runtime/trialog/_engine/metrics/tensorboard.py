"""A TensorBoard writer that does not report repeated work twice."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from trialog._engine.setup import Progress
from trialog._errors import InvalidTrial

get_class_writer: Callable[[], Any] | None = None
"""Gives the writer of the `PyTorchTrial` that this process runs, to code that has no context."""


class LazyWriter:
    """A trial's one writer, which is opened when it is first asked for."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._writer: Any = None

    def get(self, folder: Path) -> Any:
        self._writer = self._writer or _open_writer(folder, self._progress)
        return self._writer

    def flush(self) -> None:
        """Call this after each workload: once that is logged, a replay does not write it again."""
        if self._writer:
            self._writer.flush()


def _open_writer(folder: Path, progress: Progress) -> Any:
    """Open a `SummaryWriter` that writes nothing while the trial is replaying."""
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise InvalidTrial(
            "get_tensorboard_writer needs TensorBoard. Install it: pip install tensorboard."
        ) from None

    def unless_replaying(method: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: None if progress.replaying else method(*args, **kwargs)

    # Muting `_get_file_writer` keeps the constructor from opening an event file during a replay.
    muted = [name for name in dir(SummaryWriter) if name.startswith(("add_", "_get_file_writer"))]
    methods = {name: unless_replaying(getattr(SummaryWriter, name)) for name in muted}
    return type("Writer", (SummaryWriter,), methods)(str(folder))
