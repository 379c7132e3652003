"""What the test scripts build on: noisy data, a model with dropout, and a trace of the work."""

import os
import random
import signal
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import trialog


def trace(word):
    """Add a line to a file that outlives workers, and that no restore puts back."""
    with open(trialog.get_context().get_output_dir() / "trace", "a") as file:
        file.write(f"{word}\n")


def validating():
    """Trace a validation's batch. This kills the worker once, if the test has said from when."""
    trace("validation")
    order, words = Path("die from"), (trialog.get_context().get_output_dir() / "trace").read_text()
    if order.exists() and words.count("batch") >= int(order.read_text()):
        order.unlink()
        os.kill(os.getpid(), signal.SIGKILL)


def noise():
    return torch.randn(3) * 0.1 + random.random() * 0.1 + float(np.random.rand()) * 0.1


class Points(Dataset):
    """Each sample draws from all three global generators."""

    def __init__(self, count=8):
        self.x, self.scale = torch.randn(count, 3), 1.0

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        trace("load")
        x = self.x[index] * self.scale + noise()
        return x, x.sum(0, keepdim=True)


class Stream(IterableDataset):
    """A stream with no state to give, which shuffles its own list in place."""

    def __init__(self):
        self.order, self.rng, self.passes = list(range(8)), random.Random(5), 0

    def __iter__(self):
        self.passes += 1
        self.rng.shuffle(self.order)
        for number in self.order:
            x = noise() + number + self.passes + self.rng.random()
            yield x / 9, x.sum(0, keepdim=True) / 9


def new_loader(count=8, **options):
    return DataLoader(Points(count), batch_size=2, **{"shuffle": True} | options)


def new_model():
    return nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.25), nn.Tanh(), nn.Linear(4, 1))


def build(**options):
    model = new_model()
    return model, torch.optim.Adam(model.parameters(), 0.05), new_loader(**options)


def loss_of(model, batch):
    trace("batch")
    return nn.functional.mse_loss(model(batch[0] + noise()), batch[1])


def step(model, optimizer, batch):
    loss = loss_of(model, batch)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    trialog.log({"loss": loss})
    return loss.item()


def error_of(model):
    model.eval()
    with torch.no_grad():
        error = (model(torch.eye(3)) - 1).pow(2).mean().item()
    model.train()
    return error


def show(**variables):
    """Put variables into the log, so that a test can compare them."""
    trialog.log_validation({name: repr(each) for name, each in variables.items()})
