"""A trial whose reducer gives a tensor."""

import torch
from unlisted import Small

from trialog import pytorch


class OneElement(Small):
    """Reports `best` from a reducer, as a tensor of one element that is smallest at batch 12."""

    def build(self):
        self.context.wrap_reducer(self.distance, name="best")

    def distance(self, _):
        return torch.tensor([[abs(self.context.current_train_batch() - 11.0)]])

    def build_callbacks(self):
        return {"stop": pytorch.EarlyStopping(2)}
