"""Trials with one weight, whose every number can be worked out by hand."""

import random
from pathlib import Path

import torch

from trialog import pytorch


class Tally(pytorch.PyTorchTrial):
    """Sample i is i + 1, and a batch's gradient is minus its sum: the weight adds them up."""

    size, batch_size, shuffle = 5, 1, False

    def __init__(self, context):
        self.context = context
        self.before_wrapping()
        self.model = context.wrap_model(torch.nn.Linear(1, 1, bias=False))
        self.weight = torch.nn.init.zeros_(self.model.weight)
        self.optimizer = context.wrap_optimizer(torch.optim.SGD(self.model.parameters(), 1.0))
        self.after_wrapping()

    def before_wrapping(self):
        pass

    def after_wrapping(self):
        pass

    def build_training_data_loader(self):
        return pytorch.DataLoader(torch.arange(1.0, self.size + 1), self.batch_size, self.shuffle)

    def loss(self, batch):
        return -self.model(batch.view(-1, 1)).sum()

    def train_batch(self, batch, epoch_idx, batch_idx):
        loss = self.loss(batch)
        self.context.backward(loss)
        stepped = self.context.step_optimizer(self.optimizer)
        where = {"samples": batch, "epoch": epoch_idx, "stepped": stepped}
        return where | {"loss": loss, "weight": self.weight.item()}


class Validated(Tally):
    """It validates on 0 to 9, in batches of 4, 4 and 2."""

    def build_validation_data_loader(self):
        return pytorch.DataLoader(torch.arange(10.0), 4)

    def evaluate_batch(self, batch):
        return {"error": batch.mean()}


class Count(pytorch.MetricReducer):
    def reset(self):
        self.count = 0

    def per_slot_reduce(self):
        return self.count

    def cross_slot_reduce(self, per_slot_metrics):
        return {"count": sum(per_slot_metrics)}


class Reduced(Validated):
    """Its first reducer can be saved. With `data.unsavable` it has a second, which cannot."""

    def after_wrapping(self):
        self.seen = self.context.wrap_reducer(lambda values: sorted(map(int, values)), "seen")
        self.count = Count()
        self.count.reset()
        if self.context.get_data_config().get("unsavable"):
            self.context.wrap_reducer(self.count, for_validation=False)

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.seen.update(batch.sum())
        self.count.count += 1
        return super().train_batch(batch, epoch_idx, batch_idx)

    def evaluate_batch(self, batch):
        self.seen.update(len(batch))
        return super().evaluate_batch(batch)


class Uneven(torch.utils.data.Sampler):
    """Ten samples in batches of 1, 2, 3 and 4, which come in a random order."""

    def __len__(self):
        return 4

    def __iter__(self):
        return iter(random.sample([[0], [1, 2], [3, 4, 5], [6, 7, 8, 9]], 4))


class Controlled(Validated):
    """Its error rises on the first validation set, and falls on the second."""

    def build_training_data_loader(self):
        return pytorch.DataLoader(torch.arange(1.0, 11), batch_sampler=Uneven())

    def build_validation_data_loader(self):
        sets = {"rising": torch.ones(3), "falling": -torch.ones(2)}
        return {name: pytorch.DataLoader(each, 2) for name, each in sets.items()}

    def evaluate_batch(self, batch):
        return {"error": self.weight.item() * batch.mean(), "draw": torch.rand(())}


class Patience(pytorch.PyTorchCallback):
    def __init__(self, context):
        self.context, self.errors = context, []

    def on_validation_end(self, metrics):
        self.errors.append(metrics["error"])
        self.context.set_stop_requested(len(self.errors) - self.errors.index(min(self.errors)) > 3)

    def state_dict(self):
        return {"errors": self.errors}

    def load_state_dict(self, state_dict):
        self.errors = state_dict["errors"]


class Patient(Validated):
    def build_callbacks(self):
        return {"patience": Patience(self.context)}


class Witness(pytorch.PyTorchCallback):
    """Writes each hook's name, and the numbers among its arguments, to a file for each worker."""

    def __init__(self, context):
        self.file = context.get_output_dir() / f"from-{context.get_initial_batch()}"

    def __getattribute__(self, name):
        if not name.startswith("on_") and name != "load_state_dict":
            return super().__getattribute__(name)

        def hook(*arguments):
            words = [name, *(str(each) for each in arguments if type(each) is int)]
            if name == "on_checkpoint_write_end":
                words += [each.name for each in Path(*arguments).iterdir()]
            with self.file.open("a") as file:
                print(*words, file=file)

        return hook


class Witnessed(Validated):
    size = 2

    def build_callbacks(self):
        return {"witness": Witness(self.context)}
