"""A transformer with ten modules a block. `data` adds adapters, a long list or a constant table."""

import functools

import torch
from torch import nn
from torch.nn.utils import parametrize

from trialog import pytorch


class Sample:
    __slots__ = ("number",)

    def __init__(self, number):
        self.number = number


@functools.cache
def samples(count):
    return [Sample(number) for number in range(count)]


class Adapter(nn.Module):
    def __init__(self, rows, columns, rank):
        super().__init__()
        self.down = nn.Parameter(torch.randn(rank, columns) / columns)
        self.up = nn.Parameter(torch.zeros(rows, rank))

    def forward(self, weight):
        return weight + self.up @ self.down


class Holder(pytorch.PyTorchTrial):
    def __init__(self, context):
        self.context, self.data = context, context.get_data_config()
        self.width = width = self.data.get("width", 16)
        blocks = range(self.data.get("blocks", 1))
        model = nn.Sequential(*(nn.TransformerEncoderLayer(width, 2, 4 * width) for _ in blocks))
        if rank := self.data.get("rank"):
            for block in model.requires_grad_(False):
                adapter = Adapter(3 * width, width, rank)
                parametrize.register_parametrization(block.self_attn, "in_proj_weight", adapter)
        self.model = context.wrap_model(model)
        self.trained = [each for each in model.parameters() if each.requires_grad]
        self.optimizer = context.wrap_optimizer(torch.optim.AdamW(self.trained))
        self.table = torch.ones(self.data.get("table_megabytes", 0) << 18)
        self.losses = []

    def build_training_data_loader(self):
        self.samples = samples(self.data.get("objects", 64))
        return pytorch.DataLoader(self.samples, 4, collate_fn=self.collate)

    def collate(self, samples):
        return torch.randn(8, len(samples), self.width)

    def train_batch(self, batch, epoch_idx, batch_idx):
        loss = self.model(batch).pow(3).mean()
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        self.losses.append(loss.item())
        # AdamW keeps two moments for each weight.
        return {"loss": loss, "trained bytes": 3 * sum(each.nbytes for each in self.trained)}
