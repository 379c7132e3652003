"""Trials that report on themselves to a scheduler, or cause trouble for it."""

import os
import time
from pathlib import Path

import torch
from noisy import Noisy

import trialog
from trialog import pytorch


class Telling(Noisy):
    """Reports its learning rate and visible GPUs. `data.halve_every` gives it an LR scheduler."""

    def __init__(self, context):
        super().__init__(context)
        if period := self.data.get("halve_every"):
            scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, period, gamma=0.5)
            context.wrap_lr_scheduler(scheduler, pytorch.LRScheduler.StepMode.STEP_EVERY_BATCH)

    def train_batch(self, batch, epoch_idx, batch_idx):
        told = {"lr": self.optimizer.param_groups[0]["lr"]}
        told["gpus_shown"] = os.environ["CUDA_VISIBLE_DEVICES"]
        return super().train_batch(batch, epoch_idx, batch_idx) | told


class Troubled(Noisy):
    """Does what `data.trouble` names at batch 5."""

    def train_batch(self, batch, epoch_idx, batch_idx):
        match batch_idx == 5 and self.data["trouble"]:
            case "raise":
                raise ArithmeticError("bad batch")
            case "invalid":
                raise trialog.InvalidHP("too deep")
            case "crash":
                os.abort()
            case "stop":
                self.context.set_stop_requested(True)
        return super().train_batch(batch, epoch_idx, batch_idx)


class Slow(Noisy):
    """While the cue `slow` exists, a step lasts long enough for a message to reach it."""

    def obey_cues(self, batch_idx):
        super().obey_cues(batch_idx)
        if Path(self.data["cues"], "slow").exists():
            time.sleep(0.3)


class Unvalidated(Noisy):
    build_validation_data_loader = pytorch.PyTorchTrial.build_validation_data_loader
    evaluate_batch = pytorch.PyTorchTrial.evaluate_batch
