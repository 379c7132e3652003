"""Trials that make the usual mistakes which keep a resumed run from giving the same bits."""

import itertools
import random

from noisy import Noisy

from trialog import pytorch


class UnsavedCounter(Noisy):
    counts = (each for each in itertools.count(1))

    def train_batch(self, batch, epoch_idx, batch_idx):
        return super().train_batch(batch, epoch_idx, batch_idx) | {"seen": next(self.counts)}


class PrivateGenerator(Noisy):
    def train_batch(self, batch, epoch_idx, batch_idx):
        jitter = random.Random().random() if batch_idx >= 3 else 0
        return super().train_batch([batch[0], batch[1] + jitter], epoch_idx, batch_idx)


class ChangedDataSet(Noisy):
    def build_training_data_loader(self):
        self.loader = super().build_training_data_loader()
        return self.loader

    def build_callbacks(self):
        return {"curriculum": Harden(self)}


class Harden(pytorch.PyTorchCallback):
    def __init__(self, trial):
        self.trial = trial

    def on_training_epoch_end(self, epoch_idx):
        self.trial.loader.dataset.points *= 2
