"""The cued trial, with other state, data and metrics."""

import collections
import copy
import math
import random

import numpy as np
import torch
from cued import Cued
from noisy import Augmented
from torch.optim import lr_scheduler
from torch.utils import data

from trialog import pytorch

Mode = pytorch.LRScheduler.StepMode


def evaluate(expression, **names):
    modules = {"collections": collections, "math": math, "np": np, "random": random}
    return eval(expression, globals() | modules | names)


class TellsThreads(Cued):
    def __init__(self, context):
        super().__init__(context)
        print(torch.get_num_threads())


class Forgetful(Cued):
    """Its loss depends on a counter that is in no `state_dict`."""

    seen = 0

    def loss(self, batch):
        self.seen += self.model.training
        return super().loss(batch) * (1 + 1 / (1 + self.seen))


class Mindful(Forgetful):
    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


class Scheduled(Cued):
    """Three schedulers of one optimizer: by epoch, by update and by validation."""

    def __init__(self, context):
        super().__init__(context)
        by_epoch = lr_scheduler.StepLR(self.optimizer, 1, 0.5)
        by_update = lr_scheduler.ExponentialLR(self.optimizer, 0.99)
        plateau = lr_scheduler.ReduceLROnPlateau(self.optimizer, patience=0, threshold=0.9)
        context.wrap_lr_scheduler(by_epoch, Mode.STEP_EVERY_EPOCH)
        context.wrap_lr_scheduler(by_update, Mode.STEP_EVERY_OPTIMIZER_STEP)
        self.plateau = context.wrap_lr_scheduler(plateau, Mode.MANUAL_STEP)

    def build_callbacks(self):
        class Plateau(pytorch.PyTorchCallback):
            def on_validation_end(_, metrics):
                self.plateau.step(metrics["error"])

        return {"plateau": Plateau()} | super().build_callbacks()

    def train_batch(self, batch, epoch_idx, batch_idx):
        rate = self.optimizer.param_groups[0]["lr"]
        return super().train_batch(batch, epoch_idx, batch_idx) | {"lr": rate}


class OneCycle(Cued):
    def __init__(self, context):
        super().__init__(context)
        cycle = lr_scheduler.OneCycleLR(self.optimizer, 0.1, context.get_total_updates())
        context.wrap_lr_scheduler(cycle, Mode.STEP_EVERY_OPTIMIZER_STEP)


class Momentum(torch.optim.Optimizer):
    def __init__(self, parameters, dtype):
        super().__init__(parameters, {"lr": 0.01})
        self.dtype = dtype

    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            moment = self.state[each].setdefault("moment", torch.zeros_like(each, dtype=self.dtype))
            moment.mul_(0.9).add_(each.grad)
            each.sub_(0.01 * moment)


class MixedDtypes(Cued):
    def __init__(self, context):
        self.context, self.data = context, context.get_data_config()
        self.dtype, moments = (getattr(torch, name) for name in self.data["dtypes"])
        self.model = context.wrap_model(torch.nn.Linear(4, 1, dtype=self.dtype))
        self.optimizer = context.wrap_optimizer(Momentum(self.model.parameters(), moments))

    def loss(self, batch):
        return super().loss([each.to(self.dtype) for each in batch])


class Averaged(Cued):
    """It validates with the moving average swapped into the model."""

    def __init__(self, context):
        super().__init__(context)
        self.average = context.wrap_model(copy.deepcopy(self.model).requires_grad_(False), "ema")

    def train_batch(self, batch, epoch_idx, batch_idx):
        metrics = super().train_batch(batch, epoch_idx, batch_idx)
        for mean, new in zip(self.average.parameters(), self.model.parameters(), strict=True):
            mean.lerp_(new.detach(), max(0.1, 1 / (1 + batch_idx)))
        return metrics

    def swap(self):
        for mean, raw in zip(self.average.parameters(), self.model.parameters(), strict=True):
            mean.data, raw.data = raw.data, mean.data

    def build_callbacks(self):
        class Swap(pytorch.PyTorchCallback):
            def on_validation_start(_):
                self.swap()

            def on_validation_end(_, metrics):
                self.swap()

        return super().build_callbacks() | {"swap": Swap()}


class Lazy(data.Sampler):
    """A sampler that draws each index on demand, and counts its passes."""

    passes = 0

    def __len__(self):
        return 28

    def __iter__(self):
        self.passes += 1
        return (random.randrange(10) + self.passes for _ in range(28))


class Sampled(Cued):
    """`data.loader` holds the loader's arguments."""

    def build_training_data_loader(self):
        points = Augmented(40)
        return data.DataLoader(points, **evaluate(self.data["loader"], points=points))

    def train_batch(self, batch, epoch_idx, batch_idx):
        return super().train_batch(batch, epoch_idx, batch_idx) | {"targets": batch[1].flatten()}


class Reports(Cued):
    """Both its training and its validation report the expression `data.metrics`."""

    def train_batch(self, batch, epoch_idx, batch_idx):
        return evaluate(self.data["metrics"], batch_idx=batch_idx)

    def evaluate_batch(self, batch):
        return {"error": 0.0} | evaluate(self.data["metrics"], batch_idx=0)


class Keeps(Cued):
    """Its state is the expression `data.state`. It reports what a checkpoint gave back."""

    restored = None

    def state_dict(self):
        return {"kept": evaluate(self.data["state"])}

    def load_state_dict(self, state):
        self.restored = state["kept"]

    def train_batch(self, batch, epoch_idx, batch_idx):
        return {"restored": repr(self.restored), "made": repr(evaluate(self.data["state"]))}
