"""A trial whose hyperparameters can make it too big."""

import torch
from noisy import Noisy

import trialog


class Tuned(Noisy):
    """`too_big_at` is the batch at which it asks for more memory than there is, or "build"."""

    def __init__(self, context):
        super().__init__(context)
        self.trouble("build")

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.trouble(batch_idx)
        told = {"lr": self.optimizer.param_groups[0]["lr"]}
        return super().train_batch(batch, epoch_idx, batch_idx) | told

    def trouble(self, now):
        hparams = self.context.get_hparams()
        if hparams.get("too_big_at") == now:
            torch.empty(1 << 60, dtype=torch.uint8)
        if hparams.get("invalid_at") == now:
            raise trialog.InvalidHP("no good")
        if hparams.get("broken_at") == now:
            raise ArithmeticError("bad batch")
