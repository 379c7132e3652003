"""Trials whose data can only be read in order. `data.kind` names the data set's class."""

import random

import numpy as np
import torch
from torch.utils import data

from trialog import pytorch


def noise():
    return (random.random() + np.random.rand() + torch.rand(()).item()) / 3


class Counting(data.IterableDataset):
    """0 to 6, plus 100 for each earlier pass and a random fraction. Loader children share them."""

    read = epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def share(self):
        child = data.get_worker_info()
        return range(child.id, 7, child.num_workers) if child else range(7)

    def sample(self, number):
        self.read += 1
        return 100 * self.epoch + number + noise()

    def __iter__(self):
        for number in self.share():
            yield self.sample(number)


class Sized(Counting):
    def __len__(self):
        return 7


class Resumable(Counting):
    given = 0

    def __iter__(self):
        for number in self.share()[self.given :]:
            self.given += 1
            yield self.sample(number)
        self.given = 0

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


class Streamed(pytorch.PyTorchTrial):
    def __init__(self, context):
        self.context, self.data = context, context.get_data_config()
        self.model = context.wrap_model(torch.nn.Linear(1, 1, dtype=torch.float64))
        self.optimizer = context.wrap_optimizer(torch.optim.SGD(self.model.parameters(), 1.0))
        halving = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.5)
        context.wrap_lr_scheduler(halving, pytorch.LRScheduler.StepMode.STEP_EVERY_EPOCH)
        self.dataset = globals()[self.data["kind"]]()

    def loader(self, dataset):
        kind, workers = data.DataLoader, self.data.get("workers", 0)
        if self.data.get("torchdata"):
            from torchdata.stateful_dataloader import StatefulDataLoader as kind
        return kind(dataset, 2, num_workers=workers, persistent_workers=bool(workers))

    def build_training_data_loader(self):
        return self.loader(self.dataset)

    def build_validation_data_loader(self):
        return self.loader(Counting())

    def train_batch(self, batch, epoch_idx, batch_idx):
        rate = self.optimizer.param_groups[0]["lr"]
        self.context.backward(self.model(batch.view(-1, 1)).mean())
        self.context.step_optimizer(self.optimizer)
        return {"samples": batch, "epoch": epoch_idx, "rate": rate}

    def evaluate_batch(self, batch):
        return {"error": batch.mean()}
