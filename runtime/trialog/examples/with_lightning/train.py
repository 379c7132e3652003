"""Fits a sine wave with Lightning. It does not import trialog, and runs under it unchanged."""

import argparse

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

Batch = tuple[torch.Tensor, torch.Tensor]


class Sine(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Dropout(0.1), nn.Linear(64, 1))

    def training_step(self, batch: Batch) -> torch.Tensor:
        noisy = batch[0] + 0.05 * torch.randn_like(batch[0])
        return nn.functional.mse_loss(self.net(noisy), batch[1])

    def validation_step(self, batch: Batch) -> None:
        self.log("error", nn.functional.mse_loss(self.net(batch[0]), batch[1]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-2)


def sine(points: int) -> TensorDataset:
    x = torch.linspace(-3, 3, points).unsqueeze(1)
    return TensorDataset(x, x.sin())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    trainer = lightning.Trainer(max_epochs=parser.parse_args().epochs, log_every_n_steps=8)
    trainer.fit(Sine(), DataLoader(sine(1024), 32, shuffle=True), DataLoader(sine(100), 50))
