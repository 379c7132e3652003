"""The trial of `trialog demo`: the starter trial, which waits so that it cannot outrun a kill."""

import contextlib
import fcntl
from pathlib import Path

from torch import Tensor

from trialog.examples.transformer.trial import CharTransformer


class GatedTransformer(CharTransformer):
    """Waits before batch N for as long as the file `gate-N` beside the config is locked."""

    def train_batch(self, batch: list[Tensor], epoch_idx: int, batch_idx: int) -> dict[str, Tensor]:
        with contextlib.suppress(FileNotFoundError), Path(f"gate-{batch_idx}").open() as gate:
            fcntl.flock(gate, fcntl.LOCK_SH)
        return super().train_batch(batch, epoch_idx, batch_idx)
