"""A script as most are written: arguments, then one loop at the top of the module."""

import argparse
import csv
import time

import parts
import torch

import trialog

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--lr", type=float, default=0.05)
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--out")
args = parser.parse_args()

torch.manual_seed(args.seed)
began = time.time()
model, loader = parts.new_model(), parts.new_loader(num_workers=args.workers)
optimizer = torch.optim.SGD(model.parameters(), args.lr, momentum=0.9)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
best, history = float("inf"), []

for epoch in trialog.epochs(range(args.epochs)):
    total = 0.0
    for i, batch in trialog.batches(enumerate(loader)):
        total += parts.step(model, optimizer, batch) * (i + 1)
        trialog.log({"lr": optimizer.param_groups[0]["lr"]})
    scheduler.step()
    history.append(total)
    error = parts.error_of(model)
    trialog.log_validation({"error": error})
    if args.out:
        with open(f"{args.out}/log.csv", "a") as file:
            csv.writer(file).writerow([epoch, error])
        if error < best:
            torch.save(model.state_dict(), f"{args.out}/best.pt")
    best = min(best, error)

parts.show(best=best, history=history)
