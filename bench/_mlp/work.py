"""One piece of training, as a trial and, when run as a script, as a bare loop."""

import itertools
import os
import sys
import time

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset

from trialog import pytorch


class NoisyDigits(Dataset):
    def __init__(self):
        with np.load("digits.npz") as saved:
            self.images = torch.from_numpy(saved["images"])
            self.labels = torch.from_numpy(saved["labels"])

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.images[index] + 0.05 * torch.randn(64), self.labels[index]


def build_loader():
    return DataLoader(NoisyDigits(), batch_size=32, shuffle=True, drop_last=True)


def build_model():
    def layer(inputs, outputs):
        return nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ReLU(), nn.Dropout(0.2)

    return nn.Sequential(*layer(64, 256), *layer(256, 128), nn.Linear(128, 10))


def stamper(path, every):
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)

    def stamp(batches):
        if batches % every == 0:
            os.write(descriptor, f"{os.getpid()} {batches} {time.monotonic()}\n".encode())

    return stamp


class Mlp(pytorch.PyTorchTrial):
    def __init__(self, context):
        self.context = context
        self.model = context.wrap_model(build_model())
        self.optimizer = context.wrap_optimizer(torch.optim.AdamW(self.model.parameters()))
        data = context.get_data_config()
        self.stamp = stamper(data["stamps"], data["stamp_every"])

    def build_training_data_loader(self):
        return build_loader()

    def train_batch(self, batch, epoch_idx, batch_idx):
        loss = cross_entropy(self.model(batch[0]), batch[1])
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        self.stamp(batch_idx + 1)
        return {"loss": loss}


def bare_loop(batches, stamp):
    torch.set_num_threads(1)
    model = build_model()
    optimizer = torch.optim.AdamW(model.parameters())
    passes = itertools.chain.from_iterable(itertools.repeat(build_loader()))
    for done, (images, labels) in enumerate(itertools.islice(passes, batches), 1):
        cross_entropy(model(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        stamp(done)


if __name__ == "__main__":
    bare_loop(int(sys.argv[2]), stamper(sys.argv[1], int(sys.argv[3])))
