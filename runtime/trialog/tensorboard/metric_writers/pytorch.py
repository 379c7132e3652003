"""Determined's older way to a trial's TensorBoard writer, which needs no context."""

from typing import Any

from trialog._engine.metrics import tensorboard
from trialog._marks import get_context

__all__ = ["TorchWriter"]


class TorchWriter:
    """Writes through `context.get_tensorboard_writer()` of the class or script that is running."""

    @property
    def writer(self) -> Any:
        """The trial's `SummaryWriter`. Raises `InvalidTrial` if TensorBoard is not installed."""
        return (tensorboard.get_class_writer or get_context().get_tensorboard_writer)()

    def add_scalar(self, name: str, value: Any, step: int) -> None:
        """Write one number."""
        self.writer.add_scalar(name, value, step)

    def flush(self) -> None:
        """Put what has been written on disk. trialog does this after each workload."""
        self.writer.flush()

    def reset(self) -> None:
        """The same as `flush`."""
        self.flush()
