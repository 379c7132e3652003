"""A job as a trial."""

from types import SimpleNamespace

import nets
import work

from trialog import pytorch


class Trial(pytorch.PyTorchTrial):
    def __init__(self, context):
        self.context = context
        self.job = SimpleNamespace(**context.get_data_config())
        self.model = context.wrap_model(nets.build_model(self.job))
        self.optimizer = context.wrap_optimizer(nets.build_optimizer(self.job, self.model))
        self.stamp = work.stamper(self.job)

    def build_training_data_loader(self):
        return nets.build_loader(self.job)

    def train_batch(self, batch, epoch_idx, batch_idx):
        loss = nets.loss_of(self.model, batch)
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        self.stamp(batch_idx + 1)
        return {"loss": loss}
