"""Trials for several ranks."""

import os

import psutil
import torch
from cued import Cued
from noisy import Noisy
from torch import nn
from torch.nn import functional as F
from torch.utils.data import IterableDataset

from trialog import metrics, pytorch
from trialog._engine.ranks import group


def are_alike(context, tensors):
    by_rank = context.distributed.allgather([each.to_dense().tolist() for each in tensors])
    return all(each == by_rank[0] for each in by_rank)


class Total(pytorch.MetricReducer):
    def reset(self):
        self.total = 0

    def per_slot_reduce(self):
        return self.total

    def cross_slot_reduce(self, per_slot_metrics):
        return {"totals": per_slot_metrics}


class Listening(pytorch.PyTorchCallback):
    def on_training_workload_end(self, avg_metrics, batch_metrics):
        metrics.log_scalar_sum("listeners", 1)

    def on_validation_end(self, found):
        metrics.log_scalar_sum("listeners", 1)


class Telling(pytorch.PyTorchTrial):
    """Its samples are their own indices, and it reports what each rank sees."""

    def __init__(self, context):
        self.context, self.ranks = context, context.distributed
        self.model = context.wrap_model(nn.Linear(1, 1, bias=False))
        self.model.weight.data.fill_(self.ranks.rank + 1)
        self.optimizer = context.wrap_optimizer(torch.optim.SGD(self.model.parameters(), 0.0))
        self.seen = context.wrap_reducer(lambda batches: batches, "seen")
        self.total = context.wrap_reducer(Total(), for_training=False)

    def build_training_data_loader(self):
        return pytorch.DataLoader(range(20), 2, shuffle=True)

    def build_validation_data_loader(self):
        sizes = {"few": 3, "more": 7}
        return {name: pytorch.DataLoader(range(size), 2) for name, size in sizes.items()}

    def build_callbacks(self):
        return {} if self.ranks.rank else {"chief": Listening()}

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.seen.update(batch.tolist())
        self.context.backward(self.model.weight.sum() * 3 * self.ranks.rank)
        grads = self.ranks.allgather(self.model.weight.grad.item())
        self.context.step_optimizer(self.optimizer)
        if (self.ranks.rank, batch_idx) == (2, 6):
            self.context.set_stop_requested(True)
        only_last = {"last": 7} if self.ranks.rank == 2 else {}
        weights = self.ranks.allgather(self.model.weight.item())
        return {"rank": self.ranks.rank, "grads": grads, "weights": weights} | only_last

    def evaluate_batch(self, batch):
        self.seen.update(batch.tolist())
        self.total.total += int(batch.sum())
        sockets = psutil.Process().net_connections()
        hosts = sorted({each.laddr.ip for each in sockets if each.status == "LISTEN"})
        network = " ".join([os.environ["GLOO_SOCKET_IFNAME"], *hosts])
        return {"mean": batch.double().mean(), "network": network}


class Awkward(pytorch.PyTorchTrial):
    """Nothing in it is random, and which parameters get a gradient depends on the samples."""

    def __init__(self, context):
        group._UNBUCKETED_BYTES = 36
        self.context = context
        self.maker = nn.ModuleDict(
            {
                "table": nn.Embedding(16, 3, sparse=True),
                "undeclared": nn.Embedding(16, 3),
                "rare": nn.Linear(3, 3),
                "never": nn.Linear(3, 3),
            }
        )
        self.judge, self.expert = nn.Linear(3, 1), nn.Linear(3, 3)
        models = list(map(context.wrap_model, (self.maker, self.judge, self.expert)))
        self.weights = [each for model in models for each in model.parameters()]
        tables = [self.maker.table.weight, self.maker.undeclared.weight]
        dense = [*self.weights[2:6], *self.expert.parameters()]
        self.tables = context.wrap_optimizer(torch.optim.SparseAdam(tables, 0.01))
        self.dense = context.wrap_optimizer(torch.optim.SGD(dense, 0.1, 0.9, weight_decay=0.1))
        self.judging = context.wrap_optimizer(torch.optim.SGD(self.judge.parameters(), 0.1))

    def build_training_data_loader(self):
        return pytorch.DataLoader(range(16), self.context.get_per_slot_batch_size())

    def make(self, sample):
        made = self.maker.table(sample)
        if sample in (2, 4, 7):
            made = made + F.embedding(sample, self.maker.undeclared.weight, sparse=True)
        made = self.maker.rare(made) if sample in (3, 8) else made
        return self.expert(made) if sample in (6, 12) else made

    def train_batch(self, batch, epoch_idx, batch_idx):
        made = torch.stack(list(map(self.make, batch)))
        self.judge.requires_grad_(True)
        fake, real = self.judge(made.detach()), self.judge(batch[:, None].expand(-1, 3) / 9)
        self.differentiate(epoch_idx, F.softplus(fake).mean(), F.softplus(-real).mean())
        nn.utils.clip_grad_norm_(self.judge.parameters(), 0.1)
        self.context.step_optimizer(self.judging)
        self.judge.requires_grad_(False)
        loss = F.softplus(-self.judge(made)).mean()
        (loss.backward if epoch_idx == 1 else lambda: self.context.backward(loss))()
        self.context.step_optimizer(self.tables)
        self.context.step_optimizer(self.dense)
        weights = torch.cat([each.flatten() for each in self.weights])
        return {"loss": loss, "weights": weights, "alike": are_alike(self.context, self.weights)}

    def differentiate(self, way, first, second):
        if way == 0:
            self.context.backward(first + second)
        elif way == 1:
            (first + second).backward()
        else:
            self.context.backward(first)
            second.backward()


class Overflowing(pytorch.PyTorchTrial):
    """Rank 1 overflows in batches 1 and 2, assigns its gradient in 3 and has none in 4."""

    def __init__(self, context):
        self.context = context
        self.scaler = context.wrap_scaler(torch.amp.GradScaler("cpu", 8.0))
        self.weight = context.wrap_model(nn.Linear(1, 1, bias=False)).weight
        self.weight.data.zero_()
        self.optimizer = context.wrap_optimizer(torch.optim.SGD([self.weight], 1.0))

    def build_training_data_loader(self):
        return pytorch.DataLoader(range(16))

    def train_batch(self, batch, epoch_idx, batch_idx):
        odd = self.context.distributed.rank == 1
        factor = torch.inf if odd and batch_idx in (1, 2) else 1.0
        loss = self.scaler.scale(self.weight.sum() * factor)
        if odd and batch_idx == 3:
            self.weight.grad = torch.full((1, 1), 3 * self.scaler.get_scale())
        elif not (odd and batch_idx == 4):
            loss.backward() if batch_idx == 2 else self.context.backward(loss)
        if batch_idx < 3:
            self.scaler.unscale_(self.optimizer)
        self.context.step_optimizer(self.optimizer, scaler=self.scaler)
        self.scaler.update()
        state = self.context.distributed.allgather([self.weight.item(), self.scaler.get_scale()])
        return {"state": state}


class Wide(Noisy):
    """Several buckets, a lazy layer that rank 0 never makes, and state that differs by rank."""

    def __init__(self, context):
        group._BUCKET_BYTES, group._UNBUCKETED_BYTES = 512, 1024
        super().__init__(context)
        layers = nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 16), nn.Tanh(), nn.LazyLinear(1)
        self.side, self.late = context.wrap_model(nn.Sequential(*layers)), nn.LazyLinear(1)
        parameters = [*self.side.parameters(), *context.wrap_model(self.late).parameters()]
        self.second = context.wrap_optimizer(torch.optim.SGD(parameters, 0.05, 0.9, 0, 0.1))
        self.level = 0.0

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.level = 0.5 * self.level + batch[1].mean().item()
        guess = self.model(batch[0]) + self.side(batch[0]) + self.level
        if self.context.distributed.rank and batch_idx > 1:
            guess = guess + self.late(batch[0])
        self.context.backward(loss := F.mse_loss(guess, batch[1]))
        self.context.step_optimizer(self.optimizer)
        if not self.context.step_optimizer(self.second):
            return {"loss": loss}
        momenta = [each["momentum_buffer"] for each in self.second.state.values()]
        alike = are_alike(self.context, [*self.model.parameters(), *self.side.parameters()])
        sums = self.context.distributed.allgather(sorted(each.sum().item() for each in momenta))
        return {"loss": loss, "alike": alike and sums.count(sums[0]) == len(sums)}

    def state_dict(self):
        return {"level": self.level}

    def load_state_dict(self, state):
        self.level = state["level"]


class Counting(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


class Uneven(Telling):
    """Shards its own data: rank 0 has three samples, and rank 1 has two."""

    def build_training_data_loader(self):
        samples = range(self.ranks.rank, 5, 2)
        if self.context.get_data_config()["stream"]:
            return pytorch.DataLoader(Counting(samples))
        self.context.experimental.disable_dataset_reproducibility_checks()
        return pytorch.DataLoader(samples)

    def build_validation_data_loader(self):
        return None

    def train_batch(self, batch, epoch_idx, batch_idx):
        return {"samples": self.ranks.allgather(batch.item()), "epoch": epoch_idx}


class Gathering(pytorch.PyTorchCallback):
    def __init__(self, ranks):
        self.ranks = ranks

    def on_validation_end(self, found):
        metrics.log_scalar_sum("gathered", len(self.ranks.allgather(1)))


class Answering(Gathering):
    pass


class Saving(pytorch.PyTorchCallback):
    def __init__(self, ranks):
        self.ranks = ranks

    def on_checkpoint_save_start(self, checkpoint):
        self.ranks.gather(1)


class Unlike(pytorch.PyTorchTrial):
    """Each rank builds what its entry of `data.built` names. Validation never improves."""

    def __init__(self, context):
        self.context, ranks = context, context.distributed
        self.model = context.wrap_model(nn.Linear(1, 1))
        self.optimizer = context.wrap_optimizer(torch.optim.SGD(self.model.parameters(), 0.1))
        self.built = context.get_data_config()["built"][ranks.rank]
        self.callbacks = {
            "stop": pytorch.EarlyStopping(2, metric="error"),
            "other stop": pytorch.EarlyStopping(9, metric="other"),
            "cut": pytorch.ReduceLROnPlateau(0.5, 1, metric="error"),
            "deeper cut": pytorch.ReduceLROnPlateau(0.1, 1, metric="error"),
            "other cut": pytorch.ReduceLROnPlateau(0.5, 1, metric="other"),
            "warm": pytorch.LearningRateWarmup(updates=4),
            "gather": Gathering(ranks),
            "answer": Answering(ranks),
            "save": Saving(ranks),
        }
        for name in self.built:
            if name.startswith("sum"):
                context.wrap_reducer(sum, name, for_training=name != "sum of validation")

    def build_callbacks(self):
        if "measure" in self.built:
            assert self.context.get_total_updates() == 4
        return {name: self.callbacks[name] for name in self.built if name in self.callbacks}

    def build_training_data_loader(self):
        return pytorch.DataLoader(torch.ones(8, 1))

    build_validation_data_loader = build_training_data_loader

    def train_batch(self, batch, epoch_idx, batch_idx):
        if "late sum" in self.built and batch_idx == 1:
            self.context.wrap_reducer(sum, "late sum")
        self.context.backward(self.model(batch).sum())
        self.context.step_optimizer(self.optimizer)
        return {"rates": self.context.distributed.allgather(self.optimizer.param_groups[0]["lr"])}

    def evaluate_batch(self, batch):
        return {"error": 1.0, "other": 2.0}


class SecondCued(Cued):
    """Only rank 1 obeys the cues."""

    def obey_cues(self, point):
        if self.context.distributed.rank == 1:
            super().obey_cues(point)
