import random

import numpy as np
import torch

from trialog import metrics, pytorch


class Counting(pytorch.PyTorchTrial):
    def __init__(self, context):
        self.context = context
        self.model = context.wrap_model(torch.nn.Linear(1, 1, bias=False, dtype=torch.float64))
        torch.nn.init.zeros_(self.model.weight)
        rate = context.get_hparam("lr")
        self.optimizer = context.wrap_optimizer(torch.optim.SGD(self.model.parameters(), rate, 0.5))
        self.marks, self.parts = torch.zeros(1 << 14), []

    def build_training_data_loader(self):
        return pytorch.DataLoader(torch.arange(5.0, dtype=torch.float64)[:, None], shuffle=True)

    def build_validation_data_loader(self):
        return pytorch.DataLoader(torch.ones(1, 1, dtype=torch.float64))

    def train_batch(self, batch, epoch_idx, batch_idx):
        noise = random.randrange(9) + int(np.random.randint(9)) + int(torch.randint(9, ()))
        mark = self.marks[batch_idx:].fill_(batch_idx)[:1]
        self.parts.append(lambda: mark + np.ones(1, np.float32).item())
        assert [part() for part in self.parts] == list(range(1, batch_idx + 2)), "state was lost"
        metrics.log_scalar_sum("noise", noise)
        loss = self.model(batch + noise).sum()
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        return loss

    def evaluate_batch(self, batch):
        return {"weight": self.model(batch).sum()}
