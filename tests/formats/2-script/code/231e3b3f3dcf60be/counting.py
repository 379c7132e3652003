import itertools
import random

import numpy as np
import torch
from torch.utils.data import DataLoader

import trialog


def forever(loader):
    for lap in itertools.count():
        for batch in loader:
            yield batch + lap


def train(model, optimizer, loader, source):
    total = 0.0
    for i, batch in trialog.batches(enumerate(loader)):
        noise = random.randrange(9) + int(np.random.randint(9)) + int(torch.randint(9, ()))
        loss = model(batch + next(source) + noise + i).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item()
        trialog.log({"loss": loss})
    return total


torch.manual_seed(1)
model = torch.nn.Linear(1, 1, bias=False, dtype=torch.float64)
torch.nn.init.zeros_(model.weight)
data = torch.arange(4, dtype=torch.float64)[:, None]
source = forever(DataLoader(data[:3], shuffle=True))
for epoch in trialog.epochs(range(3)):
    optimizer = torch.optim.SGD(model.parameters(), 0.5**epoch, momentum=0.5)
    total = train(model, optimizer, DataLoader(data, shuffle=True), source)
    trialog.log_validation({"total": total})
