"""The trials of `trialog demo`: the starters, which wait so that they cannot outrun a kill."""

import contextlib
import fcntl
from pathlib import Path

from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

import trialog
from trialog.examples.transformer.trial import CharTransformer


def _wait_at(batch_idx: int) -> None:
    """Wait for as long as the file `gate-N` in the working folder is locked."""
    with contextlib.suppress(FileNotFoundError), Path(f"gate-{batch_idx}").open() as gate:
        fcntl.flock(gate, fcntl.LOCK_SH)


class GatedTransformer(CharTransformer):
    def train_batch(self, batch: list[Tensor], epoch_idx: int, batch_idx: int) -> dict[str, Tensor]:
        _wait_at(batch_idx)
        return super().train_batch(batch, epoch_idx, batch_idx)


def gate_steps() -> None:
    """Make a script wait before each step of its optimizer."""
    context = trialog.get_context()
    register_optimizer_step_pre_hook(lambda *_: _wait_at(context.current_train_batch()))
