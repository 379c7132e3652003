"""Trials whose kernels on a GPU are the usual sources of different bits."""

import os
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from trialog import pytorch


def tokens(count, length):
    return torch.randint(50, (count, length), generator=torch.Generator().manual_seed(count))


class Classifier(pytorch.PyTorchTrial):
    """Learns to predict the first token of each sequence."""

    length = 64

    def __init__(self, context):
        self.context = context
        self.model = context.wrap_model(self.network())
        self.optimizer = context.wrap_optimizer(torch.optim.AdamW(self.model.parameters()))

    def loader(self, count):
        pinned = self.context.device.type == "cuda"
        return pytorch.DataLoader(tokens(count, self.length), 8, shuffle=True, pin_memory=pinned)

    def build_training_data_loader(self):
        return self.loader(80)

    def build_validation_data_loader(self):
        return self.loader(16)

    def train_batch(self, batch, epoch_idx, batch_idx):
        loss = cross_entropy(self.model(batch), batch[:, 0])
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        return {"loss": loss}

    def evaluate_batch(self, batch):
        return {"error": cross_entropy(self.model(batch), batch[:, 0])}


class Convolutional(Classifier):
    def network(self):
        return nn.Sequential(
            nn.Embedding(50, 16),
            nn.Unflatten(1, (4, 16)),
            *(nn.Conv2d(4, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.2)),
            *(nn.Conv2d(16, 8, 3), nn.Flatten(), nn.Linear(200, 50)),
        ).to(memory_format=torch.channels_last)


class Mean(nn.Module):
    def forward(self, states):
        return (states[0] if isinstance(states, tuple) else states).mean(1)


class Transformer(Classifier):
    @property
    def length(self):
        """On a GPU this spans several blocks of keys, so the backward pass can vary its order."""
        return 512 if self.context.device.type == "cuda" else 16

    def network(self):
        layer = nn.TransformerEncoderLayer(64, 2, 64, 0.1, batch_first=True)
        return nn.Sequential(nn.Embedding(50, 64), layer, Mean(), nn.Linear(64, 50))


class Recurrent(Classifier):
    def network(self):
        lstm = nn.LSTM(16, 16, num_layers=2, dropout=0.3, batch_first=True)
        return nn.Sequential(nn.Embedding(50, 16), lstm, Mean(), nn.Linear(16, 50))


class Compiled(Classifier):
    """Each worker starts with an empty cache, under `data.caches`."""

    def network(self):
        cache = str(Path(self.context.get_data_config()["caches"], str(os.getpid())))
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=cache)
        layers = nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU(), nn.Dropout(0.2)
        return torch.compile(
            nn.Sequential(nn.Embedding(50, 64), *layers, Mean(), nn.Linear(64, 50))
        )


class Unrepeatable(Recurrent):
    """It uses an operator that has no deterministic kernel on any device."""

    def train_batch(self, batch, epoch_idx, batch_idx):
        batch.clone().put_(batch[0, :2], batch[1, :2])
        return {"deterministic": torch.are_deterministic_algorithms_enabled()}


class DeviceNoise(torch.utils.data.Dataset):
    def __init__(self, device, length):
        self.device, self.length = device, length

    def __len__(self):
        return 80

    def __getitem__(self, index):
        return torch.randint(50, (self.length,), device=self.device)


class LoadsOnDevice(Recurrent):
    def loader(self, count):
        return pytorch.DataLoader(DeviceNoise(self.context.device, self.length), 8)


class Benchmarking(Convolutional):
    def train_batch(self, batch, epoch_idx, batch_idx):
        torch.backends.cudnn.benchmark = True
        return super().train_batch(batch, epoch_idx, batch_idx)


class Greedy(Recurrent):
    """It asks CUDA itself for too much, so torch's allocator does not raise the error."""

    def train_batch(self, batch, epoch_idx, batch_idx):
        torch.empty(1 << 50, dtype=torch.uint8, pin_memory=batch.is_cuda)


class Placed(Recurrent):
    def train_batch(self, batch, epoch_idx, batch_idx):
        devices = self.context.device, batch.device, self.model[0].weight.device
        return {"devices": list(map(str, devices)), "visible": torch.cuda.device_count()}


class NeverWaits(Convolutional):
    """From its second batch to its last, anything that makes the host wait is an error."""

    def train_batch(self, batch, epoch_idx, batch_idx):
        metrics = super().train_batch(batch, epoch_idx, batch_idx)
        if batch.is_cuda:
            torch.cuda.set_sync_debug_mode("error" if 1 <= batch_idx < 3 else "default")
        return metrics
