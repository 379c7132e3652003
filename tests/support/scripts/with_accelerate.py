"""Marked loops over what Accelerate has prepared. The argument is a style."""

import sys

import torch
from accelerate import Accelerator
from parts import Stream, build, loss_of, new_loader, show
from torch.utils.data import DataLoader

import trialog

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3, mixed_precision="bf16")
model, optimizer, _ = build()
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)


def step(batch):
    with accelerator.accumulate(model):
        accelerator.backward(loss := loss_of(model, batch))
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    trialog.log({"loss": loss, "stepped": accelerator.sync_gradients})


def forever(loader):
    while True:
        yield from loader


if sys.argv[1] == "endless":
    source = forever(accelerator.prepare(new_loader()))
    for _ in trialog.batches(range(10)):
        step(next(source))
else:
    built = accelerator.prepare(
        DataLoader(Stream(), 2) if sys.argv[1] == "streamed" else new_loader()
    )
    for epoch in trialog.epochs(range(3)):
        for _, batch in trialog.batches(
            enumerate(accelerator.prepare(new_loader()) if epoch == 1 else built)
        ):
            step(batch)
        show(rate=scheduler.get_last_lr())
