"""The nets that the benchmarks train, each with its data."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

_VOCABULARY = 8192


class NoisyDigits(Dataset):
    def __init__(self, path):
        with np.load(path) as saved:
            self.images = torch.from_numpy(saved["images"])
            self.labels = torch.from_numpy(saved["labels"])

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.images[index] + 0.05 * torch.randn(64), self.labels[index]


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        outputs = 4 * width
        self.body = nn.Sequential(
            _convolution(inputs, width, 1),
            nn.ReLU(),
            _convolution(width, width, 3, stride),
            nn.ReLU(),
            _convolution(width, outputs, 1),
        )
        self.skip = nn.Identity() if inputs == outputs else _convolution(inputs, outputs, 1, stride)

    def forward(self, features):
        return (self.body(features) + self.skip(features)).relu()


class ResNet(nn.Module):
    def __init__(self, width, depths):
        super().__init__()
        layers, inputs = [_convolution(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], width
        for stage, depth in enumerate(depths):
            for block in range(depth):
                layers.append(Bottleneck(inputs, width << stage, 2 if stage and not block else 1))
                inputs = 4 * (width << stage)
        self.body, self.head = nn.Sequential(*layers), nn.Linear(inputs, 1000)

    def forward(self, images):
        return self.head(self.body(images).mean((2, 3)))


class Transformer(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        layer = nn.TransformerEncoderLayer(width, width // 64, 4 * width, batch_first=True)
        self.embedding = nn.Embedding(_VOCABULARY, width)
        self.body = nn.TransformerEncoder(layer, depth, enable_nested_tensor=False)
        self.head = nn.Linear(width, _VOCABULARY)

    def forward(self, tokens):
        return self.head(self.body(self.embedding(tokens)))


def build_model(job):
    model = {
        "trivial": lambda: nn.Linear(8, 2),
        "mlp": lambda: _mlp(256, 128),
        "wide": lambda: _mlp(1280, 1280),
        "resnet": lambda: ResNet(4, (1, 1)) if job.shrunk else ResNet(64, (3, 4, 6, 3)),
        "transformer": lambda: Transformer(64, 1) if job.shrunk else Transformer(768, 12),
    }[job.net]()
    for number in range(job.ballast_megabytes // 4):
        model.register_buffer(f"ballast_{number}", torch.full((1_000_000,), float(number)))
    return model


def build_optimizer(job, model):
    if job.net == "trivial":
        return torch.optim.SGD(model.parameters(), 0.01)
    return torch.optim.AdamW(model.parameters())


def build_loader(job):
    if job.net == "trivial":
        return DataLoader(TensorDataset(torch.randn(4096, 8), torch.randint(2, (4096,))))
    if job.net == "resnet":
        size, side = (2, 16) if job.shrunk else (64, 224)
        data = TensorDataset(torch.randn(8 * size, 3, side, side), torch.randint(1000, (8 * size,)))
    elif job.net == "transformer":
        size, length = (2, 8) if job.shrunk else (32, 512)
        data = TensorDataset(*torch.randint(_VOCABULARY, (2, 64 * size, length)))
    else:
        size, data = 32, NoisyDigits(job.digits)
    return DataLoader(data, batch_size=size, shuffle=True, drop_last=True)


def loss_of(model, batch):
    return nn.functional.cross_entropy(model(batch[0]).flatten(0, -2), batch[1].flatten())


def _mlp(first, second):
    def layer(inputs, outputs):
        return nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ReLU(), nn.Dropout(0.2)

    return nn.Sequential(*layer(64, first), *layer(first, second), nn.Linear(second, 10))


def _convolution(inputs, outputs, size, stride=1):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))
