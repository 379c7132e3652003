"""Trials that each break one rule."""

import torch
from noisy import Augmented, Noisy

from trialog import pytorch


class Unrelated:
    pass


class Unfinished(pytorch.PyTorchTrial):
    def __init__(self, context):
        pass


class NoContext(Noisy):
    def __init__(self):
        pass


class OtherNames(Noisy):
    def train_batch(self, data):
        pass


class NothingWrapped(Noisy):
    def __init__(self, context):
        self.model = torch.nn.Linear(4, 1)


class StrayOptimizer(Noisy):
    def __init__(self, context):
        super().__init__(context)
        self.optimizer = torch.optim.SGD(self.model.parameters())


class TwoEvaluations(Noisy):
    def evaluate_full_dataset(self, data_loader):
        return {}


class HalfState(Noisy):
    def state_dict(self):
        return {}


class NoLoader(Noisy):
    def build_training_data_loader(self):
        return Augmented(8)


class EmptyLoader(Noisy):
    def build_training_data_loader(self):
        return pytorch.DataLoader(Augmented(3), 4, drop_last=True)


class ReturnsNothing(Noisy):
    def train_batch(self, batch, epoch_idx, batch_idx):
        pass


class OtherMetric(Noisy):
    def evaluate_batch(self, batch):
        return {"accuracy": 1}


class Holed(Augmented):
    def __getitem__(self, index):
        return {}["no such key"] if index == 9 else super().__getitem__(index)


class BadSample(Noisy):
    def build_training_data_loader(self):
        return pytorch.DataLoader(Holed(40), 4, num_workers=self.data["loader_workers"])
