"""A trial with every usual source of randomness, which can misbehave on cue."""

import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

from trialog import pytorch


class Augmented(torch.utils.data.Dataset):
    def __init__(self, size):
        self.points = torch.randn(size, 4, generator=torch.Generator().manual_seed(size))

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        noise = torch.randn(4) + random.gauss(0, 1) + float(np.random.normal())
        return self.points[index] + 0.1 * noise, self.points[index].sum(0, keepdim=True)


class Noisy(pytorch.PyTorchTrial):
    """Cues are files in the folder `data.cues`, so they are no part of the trial's results.

    `kill-N` makes the worker SIGKILL itself before batch N, once. `hold-N` keeps it there for as
    long as the file exists, and it writes its pid to `held-N` on arriving.
    """

    def __init__(self, context):
        self.context = context
        self.data = context.get_data_config()
        layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 1)
        self.model = context.wrap_model(nn.Sequential(*layers))
        rate = context.get_hparams().get("lr", 0.01)
        self.optimizer = context.wrap_optimizer(torch.optim.Adam(self.model.parameters(), rate))

    def build_training_data_loader(self):
        size, workers = self.data.get("size", 40), self.data.get("loader_workers", 0)
        batch_size = self.context.get_per_slot_batch_size()
        return pytorch.DataLoader(Augmented(size), batch_size, shuffle=True, num_workers=workers)

    def build_validation_data_loader(self):
        return pytorch.DataLoader(Augmented(10), 4)

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.obey_cues(batch_idx)
        loss = self.loss(batch)
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        return {"loss": loss}

    def evaluate_batch(self, batch):
        return {"error": self.loss(batch)}

    def loss(self, batch):
        return nn.functional.mse_loss(self.model(batch[0]), batch[1])

    def obey_cues(self, batch_idx):
        if "cues" not in self.data:
            return
        kill, hold, held = (
            Path(self.data["cues"], f"{cue}-{batch_idx}") for cue in ("kill", "hold", "held")
        )
        if kill.exists():
            kill.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        if hold.exists():
            held.with_suffix(".new").write_text(str(os.getpid()))
            held.with_suffix(".new").rename(held)
        while hold.exists():
            time.sleep(0.002)


class Resized(Noisy):
    def __init__(self, context):
        super().__init__(context)
        self.data = self.data | {"size": int(Path(self.data["size_file"]).read_text())}
