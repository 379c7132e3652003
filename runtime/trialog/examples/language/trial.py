"""A recurrent model of the characters in Python's own help text, line by line.

Lines differ in length, so its loss is weighted by tokens, and perplexity is derived from that.
It is validated on prose and on code, and a probe asks whether its features tell the two apart.
"""

import math
from collections.abc import Mapping
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from trialog import ConfigError, metrics, pytorch

try:
    from sklearn.linear_model import LogisticRegression
except ModuleNotFoundError:
    raise ConfigError("This example needs scikit-learn. Run: pip install scikit-learn") from None

ALPHABET = 128  # ASCII
PADDING, LINE_END = 0, ord("\n")
LONGEST = 64


def load_lines() -> tuple[list[str], dict[str, list[str]]]:
    """The training lines, and the held-out lines by kind. No line is in both."""
    stripped = (line.strip() for topic in topics.values() for line in topic.splitlines())
    lines = sorted({line[:LONGEST] for line in stripped if line.isascii() and len(line) > 10})
    code = [line for line in lines if line.startswith((">>> ", "def ")) or " = " in line][::3]
    prose = [line for line in lines if line.replace(" ", "").strip(".,").isalpha()][::10]
    held_out = {*code, *prose}
    return [line for line in lines if line not in held_out], {"prose": prose, "code": code}


def encode(lines: list[str]) -> Tensor:
    """Collate lines into a padded tensor of character codes."""
    rows = [torch.tensor([LINE_END, *line.encode(), LINE_END]) for line in lines]
    return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PADDING)


def perplexity(meters: Mapping[str, Any]) -> float:
    return math.exp(min(meters["token_loss"].avg, 100))


class LanguageModel(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.characters = nn.Embedding(ALPHABET, width)
        self.recurrent = nn.GRU(width, width, batch_first=True)
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(width, ALPHABET))

    def features(self, text: Tensor) -> Tensor:
        hidden: Tensor = self.recurrent(self.characters(text))[0]
        return hidden

    def forward(self, text: Tensor) -> Tensor:
        logits: Tensor = self.head(self.features(text))
        return logits


class Probe(pytorch.PyTorchCallback):
    """Fits a classifier of prose and code on half of the held-out lines, and scores the rest."""

    def __init__(self, model: LanguageModel, sets: dict[str, list[str]]) -> None:
        self.model = model
        self.text = encode([line for lines in sets.values() for line in lines])
        self.kinds = [kind for kind, lines in sets.items() for _ in lines]

    def on_validation_start(self) -> None:
        text = self.text.to(self.model.characters.weight.device)
        real = (text != PADDING).unsqueeze(-1)
        features = ((self.model.features(text) * real).sum(1) / real.sum(1)).cpu().numpy()
        classifier = LogisticRegression(C=10, max_iter=1000).fit(features[::2], self.kinds[::2])
        metrics.log_scalar("probe_accuracy", classifier.score(features[1::2], self.kinds[1::2]))


class EpochSummary(pytorch.PyTorchCallback):
    """Logs the perplexity of each epoch, over all ranks."""

    def on_training_epoch_end(self, epoch_idx: int) -> None:
        epoch = metrics.get_smoothed_values("epoch", all_ranks=True)
        metrics.log_scalar("epoch_perplexity", epoch["perplexity"])
        metrics.reset_meters("epoch")


class Language(pytorch.PyTorchTrial):
    def __init__(self, context: pytorch.PyTorchTrialContext) -> None:
        self.context = context
        lines, self.held_out = load_lines()
        self.lines = lines[:: context.get_data_config().get("stride", 1)]
        self.model = context.wrap_model(LanguageModel(context.get_hparam("width")))
        adam = torch.optim.AdamW(self.model.parameters(), context.get_hparam("lr"))
        self.optimizer = context.wrap_optimizer(adam)

    def build_callbacks(self) -> dict[str, pytorch.PyTorchCallback]:
        return {
            "warm-up": pytorch.LearningRateWarmup(updates=20, start=0),
            "plateau": pytorch.ReduceLROnPlateau(factor=0.5, patience=1, min_delta=0.05),
            "stop": pytorch.EarlyStopping(patience=3),
            "probe": Probe(self.model, self.held_out),
            "epochs": EpochSummary(),
        }

    def build_training_data_loader(self) -> DataLoader[Any]:
        return self.loader(self.lines, shuffle=True)

    def build_validation_data_loader(self) -> dict[str, DataLoader[Any]]:
        return {name: self.loader(lines, shuffle=False) for name, lines in self.held_out.items()}

    def loader(self, lines: Any, shuffle: bool) -> DataLoader[Any]:
        return DataLoader(lines, self.context.get_per_slot_batch_size(), shuffle, collate_fn=encode)

    def train_batch(self, batch: Tensor, epoch_idx: int, batch_idx: int) -> dict[str, Tensor]:
        with metrics.aggregate("epoch"):
            loss = self.loss(batch)
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        return {"loss": loss}

    def evaluate_batch(self, batch: Tensor) -> dict[str, Tensor]:
        self.loss(batch)
        return {}

    def loss(self, text: Tensor) -> Tensor:
        following = text[:, 1:].flatten()
        logits = self.model(text[:, :-1]).flatten(0, 1)
        loss = F.cross_entropy(logits, following, ignore_index=PADDING)
        tokens = (following != PADDING).sum()
        metrics.log_scalar("token_loss", loss, weight=tokens)
        metrics.log_derived("perplexity", perplexity)
        metrics.log_scalar_sum("tokens", tokens)
        metrics.log_speed("tokens_per_second", tokens, round=0)
        return loss
