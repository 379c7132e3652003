"""A classifier of two spirals. It trains quickly, and is sensitive to its learning rate."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from trialog import pytorch


def spirals(size: int, seed: int) -> TensorDataset:
    """Noisy points on two interleaved spirals, each labelled with its spiral."""
    chance = torch.Generator().manual_seed(seed)
    labels = torch.arange(size) % 2
    radius = 0.3 + 2 * torch.rand(size, generator=chance)
    angle = 3 * radius + torch.pi * labels + 0.4 * torch.randn(size, generator=chance)
    return TensorDataset(torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1), labels)


class Spirals(pytorch.PyTorchTrial):
    def __init__(self, context: pytorch.PyTorchTrialContext) -> None:
        self.context = context
        width = context.get_hparam("width")
        hidden = nn.Linear(2, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        self.model = context.wrap_model(nn.Sequential(*hidden, nn.Linear(width, 2)))
        self.optimizer = context.wrap_optimizer(
            torch.optim.SGD(self.model.parameters(), context.get_hparam("lr"), momentum=0.9)
        )

    def build_training_data_loader(self) -> DataLoader[Any]:
        size = self.context.get_per_slot_batch_size()
        return DataLoader(spirals(2048, seed=0), size, shuffle=True)

    def build_validation_data_loader(self) -> DataLoader[Any]:
        return DataLoader(spirals(256, seed=1), 256)

    def train_batch(self, batch: list[Tensor], epoch_idx: int, batch_idx: int) -> dict[str, Tensor]:
        points, labels = batch
        loss = F.cross_entropy(self.model(points), labels)
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        return {"loss": loss}

    def evaluate_batch(self, batch: list[Tensor]) -> dict[str, Tensor]:
        points, labels = batch
        return {"validation_loss": F.cross_entropy(self.model(points), labels)}
