"""A trial that fails in the way that `data.doom` names, at batch 13 or in its validation."""

import ctypes
import threading
from pathlib import Path

import torch
from torch import nn

from trialog import pytorch

FIXED = False
BATCH = 13


def crash():
    ctypes.string_at(0)


def hang():
    threading.Event().wait()


def exhaust_memory():
    torch.empty(1 << 60, dtype=torch.uint8)


def throw():
    raise ValueError("bad \x1b[31m luck")


DEEDS = {"raise": throw, "memory": exhaust_memory, "crash": crash, "hang": hang}


class Points(torch.utils.data.Dataset):
    """Read in order in batches of four, so batch 13 holds the samples 52 to 55."""

    def __init__(self, size, meet):
        self.points = torch.randn(size, 4, generator=torch.Generator().manual_seed(size))
        self.meet = meet

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        point = self.points[index] + 0.1 * torch.randn(4)
        if index == 4 * BATCH + 1 and self.meet("data"):
            point[0] = torch.nan
        return point, self.points[index].sum(0, keepdim=True), index


class Root(nn.Module):
    """The root of a negative number is NaN. That of 0 is finite, but its gradient is not."""

    scale = 1.0

    def forward(self, x):
        return ((x * x + 1) * self.scale).sqrt()


class Doomed(pytorch.PyTorchTrial):
    """`data.doom` is "PLACE DEED": where and how to fail, unless a file `data.reprieve` exists."""

    def __init__(self, context):
        self.context = context
        self.data = context.get_data_config()
        self.place, _, self.deed = self.data.get("doom", "").partition(" ")
        layers = nn.Linear(4, 8), Root(), nn.Dropout(0.2), nn.Linear(8, 1)
        self.model = context.wrap_model(nn.Sequential(*layers))
        self.optimizer = context.wrap_optimizer(torch.optim.SGD(self.model.parameters(), 0.01))
        self.meet("start")

    def meet(self, place):
        """Do the deed if the trial is to fail at `place`, and return whether it is."""
        is_reprieved = FIXED or Path(self.data.get("reprieve", "/nonexistent")).exists()
        if place != self.place or is_reprieved:
            return False
        if self.context.distributed.get_rank() != self.data.get("rank", 0):
            return False
        DEEDS.get(self.deed, bool)()
        return True

    def collate(self, samples):
        if samples[0][2] == 4 * BATCH:
            self.meet("collation")
        return torch.utils.data.default_collate(samples)

    def build_training_data_loader(self):
        workers = self.data.get("loader_workers", 0)
        points = Points(160, self.meet)
        return pytorch.DataLoader(points, 4, collate_fn=self.collate, num_workers=workers)

    def build_validation_data_loader(self):
        return pytorch.DataLoader(Points(4, self.meet), 4)

    def train_batch(self, batch, epoch_idx, batch_idx):
        print(f"training {batch_idx}")
        self.model[1].scale = 1.0
        if batch_idx == BATCH - 1 and self.meet("gradient"):
            self.model[1].scale = 0.0
        if batch_idx == BATCH and self.meet("module"):
            self.model[1].scale = -1.0
        if batch_idx == BATCH and self.meet("breakpoint"):
            breakpoint()
        loss = self.loss(batch)
        if batch_idx == BATCH and self.meet("trial"):
            loss = loss * torch.inf
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        return {"loss": loss}

    def evaluate_batch(self, batch):
        self.meet("validation")
        return {"error": self.loss(batch)}

    def loss(self, batch):
        return nn.functional.mse_loss(self.model(batch[0]), batch[1])


class Sums(pytorch.PyTorchTrial):
    """One weight, whose updates can be worked out by hand."""

    def __init__(self, context):
        self.context = context
        self.model = context.wrap_model(nn.Linear(1, 1, bias=False))
        nn.init.zeros_(self.model.weight)
        self.optimizer = context.wrap_optimizer(torch.optim.SGD(self.model.parameters(), 1))

    def build_training_data_loader(self):
        return pytorch.DataLoader(2.0 ** torch.arange(12))

    def train_batch(self, batch, epoch_idx, batch_idx):
        weight = self.model.weight.item()
        self.context.backward(self.model(batch).sum())
        self.context.step_optimizer(self.optimizer)
        return {"weight": weight}
