"""A trial with a large tensor that never changes."""

import torch
from noisy import Noisy


class Frozen(Noisy):
    def __init__(self, context):
        super().__init__(context)
        self.table = context.wrap_model(torch.nn.Embedding(5 << 10, 1 << 10).requires_grad_(False))
