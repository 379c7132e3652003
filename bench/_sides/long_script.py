"""A script with very many cheap batches. Its argument says how they are arranged."""

import sys

import torch
from torch.utils.data import DataLoader

import trialog

EPOCHS, BATCHES = {"one pass": (1, 1_100_000), "short epochs": (11_000, 100)}[sys.argv[1]]

model = torch.nn.Linear(8, 2)
loader = DataLoader(range(4 * BATCHES), batch_size=4, shuffle=True, collate_fn=sum)
total = 0

for _ in trialog.epochs(range(EPOCHS)):
    for batch in trialog.batches(loader):
        total += batch
