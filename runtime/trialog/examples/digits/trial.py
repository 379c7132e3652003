"""A small convolutional classifier of scikit-learn's 8x8 handwritten digits."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from trialog import ConfigError, pytorch


def load_data() -> tuple[TensorDataset, TensorDataset]:
    """The training images, and every fifth image held out."""
    try:
        from sklearn.datasets import load_digits
    except ModuleNotFoundError:
        raise ConfigError(
            "This example takes its images from scikit-learn, which is not installed. "
            "Install it with: pip install scikit-learn"
        ) from None
    pixels, targets = load_digits(return_X_y=True)
    images = torch.tensor(pixels, dtype=torch.float32).view(-1, 1, 8, 8) / 16
    labels = torch.tensor(targets)
    held_out = torch.arange(len(labels)) % 5 == 0
    return (
        TensorDataset(images[~held_out], labels[~held_out]),
        TensorDataset(images[held_out], labels[held_out]),
    )


def build_model(dropout: float) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(dropout),
        nn.Linear(32 * 4 * 4, 10),
    )


class Digits(pytorch.PyTorchTrial):
    def __init__(self, context: pytorch.PyTorchTrialContext) -> None:
        self.context = context
        self.training_set, self.validation_set = load_data()
        self.model = context.wrap_model(build_model(context.get_hparam("dropout")))
        self.optimizer = context.wrap_optimizer(
            torch.optim.AdamW(self.model.parameters(), context.get_hparam("lr"))
        )

    def build_training_data_loader(self) -> DataLoader[Any]:
        return DataLoader(self.training_set, self.context.get_per_slot_batch_size(), shuffle=True)

    def build_validation_data_loader(self) -> DataLoader[Any]:
        return DataLoader(self.validation_set, self.context.get_per_slot_batch_size())

    def train_batch(self, batch: list[Tensor], epoch_idx: int, batch_idx: int) -> dict[str, Tensor]:
        images, labels = batch
        loss = F.cross_entropy(self.model(images), labels)
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        return {"loss": loss}

    def evaluate_batch(self, batch: list[Tensor]) -> dict[str, Tensor]:
        images, labels = batch
        logits = self.model(images)
        accuracy = (logits.argmax(dim=1) == labels).float().mean()
        return {"accuracy": accuracy, "validation_loss": F.cross_entropy(logits, labels)}
