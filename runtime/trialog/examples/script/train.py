"""Tells three spirals apart. It runs under `python` and under `trialog run` alike."""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import trialog


def spirals(count: int) -> TensorDataset:
    """Noisy points, each labelled with the arm that it lies on."""
    arm, radius = torch.randint(3, (count,)), torch.rand(count)
    angle = 6 * radius + arm * 2 * torch.pi / 3 + 0.2 * torch.randn(count)
    return TensorDataset(radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), arm)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--lr", type=float, default=0.01)
    args = parser.parse_args()

    torch.manual_seed(0)
    device = trialog.get_context().device
    loader = DataLoader(spirals(3200), batch_size=32, shuffle=True)
    held_out, answers = (each.to(device) for each in spirals(1000).tensors)
    model = nn.Sequential(
        nn.Linear(2, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 3)
    ).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), args.lr)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    # The four calls of trialog below are all that a trial needs. It finds and saves the variables.
    for epoch in trialog.epochs(range(args.epochs)):
        model.train()
        for points, arms in trialog.batches(loader):
            loss = nn.functional.cross_entropy(model(points.to(device)), arms.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            trialog.log({"loss": loss})
        scheduler.step()
        model.eval()
        with torch.no_grad():
            error = (model(held_out).argmax(1) != answers).float().mean().item()
        trialog.log_validation({"error": error})
        print(f"epoch {epoch}: error {error:.3f}")


if __name__ == "__main__":
    main()
