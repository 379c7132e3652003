"""A trial with no randomness, and the parts from which a test writes the same training by hand."""

import torch
from torch import nn
from torch.optim import lr_scheduler

from trialog import pytorch

Mode = pytorch.LRScheduler.StepMode


def loader(size, **options):
    points = torch.arange(size * 3.0).reshape(size, 3).sin()
    return pytorch.DataLoader(torch.utils.data.TensorDataset(points, points.sum(1)), 4, **options)


def parts():
    body, head = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Tanh()), nn.Linear(5, 1)
    for parameter in (*body.parameters(), *head.parameters()):
        parameter.data.view(-1).copy_(torch.arange(parameter.numel()).cos())
    adam = torch.optim.AdamW(body.parameters(), 0.05)
    sgd = torch.optim.SGD(head.parameters(), 0.1, momentum=0.9)
    by_epoch, by_update = lr_scheduler.StepLR(adam, 1, 0.5), lr_scheduler.ExponentialLR(sgd, 0.9)
    return body, head, adam, sgd, by_epoch, by_update


def errors(body, head, batch):
    return (head(body(batch[0])).flatten() - batch[1]).square()


def clip(parameters):
    nn.utils.clip_grad_norm_(parameters, 0.5)


class Exact(pytorch.PyTorchTrial):
    def __init__(self, context):
        self.context = context
        body, head, adam, sgd, by_epoch, by_update = parts()
        self.models = context.wrap_model(body, "body"), context.wrap_model(head, "head")
        self.adam, self.sgd = context.wrap_optimizer(adam), context.wrap_optimizer(sgd)
        context.wrap_lr_scheduler(by_epoch, Mode.STEP_EVERY_EPOCH)
        context.wrap_lr_scheduler(by_update, Mode.STEP_EVERY_OPTIMIZER_STEP)

    def build_training_data_loader(self):
        return loader(23, num_workers=self.context.get_data_config().get("loader_workers", 0))

    def build_validation_data_loader(self):
        return loader(10)

    def train_batch(self, batch, epoch_idx, batch_idx):
        loss = errors(*self.models, batch).mean()
        self.context.backward(loss)
        self.context.step_optimizer(self.adam, clip_grads=clip)
        self.context.step_optimizer(self.sgd)
        return loss


class ByBatch(Exact):
    def evaluate_batch(self, batch):
        each = errors(*self.models, batch).double()
        return {"error": each.mean(), "worst": each.max(), "count": len(each)}

    def evaluation_reducer(self):
        reducer = pytorch.Reducer
        return {"error": reducer.AVG, "worst": reducer.MAX, "count": reducer.SUM}


class Whole(Exact):
    def evaluate_full_dataset(self, data_loader):
        return evaluate(*self.models, data_loader)


def evaluate(body, head, batches):
    each = torch.cat([errors(body, head, batch) for batch in batches]).double()
    return {"error": each.mean().item(), "worst": each.max().item(), "count": len(each)}
