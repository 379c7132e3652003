"""The training loop as a script with its loops marked. `python` and `trialog run` both run it."""

import itertools

import nets
import torch
from work import read_job, stamper

import trialog

job = read_job()
torch.set_num_threads(1)
model, loader, stamp = nets.build_model(job), nets.build_loader(job), stamper(job)
optimizer = nets.build_optimizer(job, model)
done = 0

for _ in trialog.epochs(itertools.count()):
    for batch in trialog.batches(loader):
        loss = nets.loss_of(model, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        trialog.log({"loss": loss})
        stamp(done := done + 1)
        if done == job.batches:
            break
    if done == job.batches:
        break
