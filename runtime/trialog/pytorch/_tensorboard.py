"""A TensorBoard writer that does not report repeated work twice."""

from pathlib import Path
from typing import Any

from trialog._errors import InvalidTrial
from trialog.pytorch._setup import Moment


class _Discard:
    def __getattr__(self, name: str) -> Any:
        return lambda *_, **__: None


def open_writer(folder: Path, moment: Moment) -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise InvalidTrial(
            "get_tensorboard_writer needs TensorBoard. Install it: pip install 'trialog[report]'."
        ) from None

    class Writer(SummaryWriter):
        def _get_file_writer(self) -> Any:
            return _Discard() if moment.replaying else super()._get_file_writer()  # type: ignore[no-untyped-call]

    return Writer(str(folder))
