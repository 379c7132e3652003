"""A small transformer that learns to predict the next character of Python's own help text."""

import math
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from trialog import pytorch

ALPHABET = 128  # ASCII


def load_data(window: int) -> tuple[TensorDataset, TensorDataset]:
    """Windows of text, each paired with itself shifted by one. Every 50th is held out."""
    text = "\n".join(topics.values()).encode("ascii", errors="ignore")
    rows = torch.tensor(list(text)).unfold(0, window + 1, window + 1)
    held_out = torch.arange(len(rows)) % 50 == 0
    return (
        TensorDataset(rows[~held_out, :-1], rows[~held_out, 1:]),
        TensorDataset(rows[held_out, :-1], rows[held_out, 1:]),
    )


class LanguageModel(nn.Module):
    def __init__(self, window: int, width: int, heads: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.characters = nn.Embedding(ALPHABET, width)
        self.positions = nn.Embedding(window, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, heads, 2 * width, dropout, batch_first=True, norm_first=True
            )
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, ALPHABET))

    def forward(self, text: Tensor) -> Tensor:
        length = text.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length, text.device)
        hidden = self.characters(text) + self.positions.weight[:length]
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        logits: Tensor = self.head(hidden)
        return logits


def warmup_then_cosine(progress: float) -> float:
    """The factor on the learning rate, given the fraction of all updates that is done."""
    return min(progress / 0.05, 0.55 + 0.45 * math.cos(math.pi * min(progress, 1.0)))


class CharTransformer(pytorch.PyTorchTrial):
    def __init__(self, context: pytorch.PyTorchTrialContext) -> None:
        self.context = context
        hparam = context.get_hparam
        self.training_set, self.validation_set = load_data(hparam("window"))

        # Whatever goes through a wrap_ method is saved in checkpoints, and restored after a kill.
        model = LanguageModel(
            hparam("window"), hparam("width"), hparam("heads"), hparam("layers"), hparam("dropout")
        )
        self.model = context.wrap_model(model)
        self.optimizer = context.wrap_optimizer(torch.optim.AdamW(model.parameters(), hparam("lr")))
        updates = context.get_total_updates()
        schedule = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda done: warmup_then_cosine((done + 1) / updates)
        )
        context.wrap_lr_scheduler(schedule, pytorch.LRScheduler.StepMode.STEP_EVERY_OPTIMIZER_STEP)

    def build_training_data_loader(self) -> DataLoader[Any]:
        return DataLoader(self.training_set, self.context.get_per_slot_batch_size(), shuffle=True)

    def build_validation_data_loader(self) -> DataLoader[Any]:
        return DataLoader(self.validation_set, self.context.get_per_slot_batch_size())

    def train_batch(self, batch: list[Tensor], epoch_idx: int, batch_idx: int) -> dict[str, Tensor]:
        loss = self.loss(batch)
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer, clip_grads=self.clip)
        return {"loss": loss}

    def evaluate_batch(self, batch: list[Tensor]) -> dict[str, Tensor]:
        return {"validation_loss": self.loss(batch)}

    def loss(self, batch: list[Tensor]) -> Tensor:
        text, following = batch
        return F.cross_entropy(self.model(text).flatten(0, 1), following.flatten())

    def clip(self, parameters: list[Tensor]) -> None:
        nn.utils.clip_grad_norm_(parameters, self.context.get_hparam("max_grad_norm"))
