"""Trials with poisoned samples, with metrics that were added later, and with schedules."""

import functools
import math

import torch
from noisy import Augmented, Noisy

from trialog import metrics, pytorch

Mode = pytorch.LRScheduler.StepMode


class Poisoned(Noisy):
    def build_training_data_loader(self):
        data = Augmented(120)
        data.points[self.data.get("poisoned", [9, 50, 53])] = math.nan
        return pytorch.DataLoader(data, self.context.get_per_slot_batch_size())

    def train_batch(self, batch, epoch_idx, batch_idx):
        if self.data.get("asserts"):
            assert self.model[0].weight.isfinite().all()
        return super().train_batch(batch, epoch_idx, batch_idx)


class Curious(Noisy):
    """The tests edit `ASKS`."""

    ASKS = False

    def train_batch(self, batch, epoch_idx, batch_idx):
        loss = self.loss(batch)
        self.context.backward(loss)
        found = {"loss": loss}
        norm = torch.nn.utils.get_total_norm([each.grad for each in self.model.parameters()])
        if self.ASKS:
            found["norm"] = norm
            metrics.log_scalar("gathered", norm)
        if self.ASKS or batch_idx % 5 == 0:
            found["sparse"] = 2 * loss
        self.context.step_optimizer(self.optimizer)
        return found

    def evaluate_batch(self, batch):
        extra = {"size": self.model(batch[0]).abs().mean()} if self.ASKS else {}
        return super().evaluate_batch(batch) | extra


def _cosine(step, *, num_training_steps):
    return (1 + math.cos(math.pi * step / num_training_steps)) / 2


class Scheduled(Noisy):
    def __init__(self, context):
        super().__init__(context)
        length, kinds = context.get_hparam("length"), torch.optim.lr_scheduler
        cosine = functools.partial(_cosine, num_training_steps=length)
        self.scheduler = {
            "cosine": lambda it: kinds.CosineAnnealingLR(it, length),
            "polynomial": lambda it: kinds.PolynomialLR(it, length),
            "linear": lambda it: kinds.LinearLR(it, 1.0, 0.0, length),
            "library": lambda it: kinds.LambdaLR(it, cosine),
            "own": lambda it: kinds.LambdaLR(it, lambda step: cosine(step)),
            "after warm-up": lambda it: kinds.SequentialLR(
                it, [kinds.LinearLR(it, 0.1, 1, 2), kinds.CosineAnnealingLR(it, length - 2)], [2]
            ),
        }[context.get_hparam("kind")](self.optimizer)
        context.wrap_lr_scheduler(self.scheduler, Mode[self.data.get("mode", "STEP_EVERY_BATCH")])

    def train_batch(self, batch, epoch_idx, batch_idx):
        rate = self.optimizer.param_groups[0]["lr"]
        found = super().train_batch(batch, epoch_idx, batch_idx)
        if self.data.get("by_hand"):
            self.scheduler.step()
        return found | {"rate": rate}


class Frozen(Noisy):
    """Its first layer is frozen for good, and its last one until batch 5."""

    def __init__(self, context):
        super().__init__(context)
        for index in (0, 4):
            self.model[index].requires_grad_(False)

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.model[4].requires_grad_(batch_idx == 5)
        return super().train_batch(batch, epoch_idx, batch_idx)
