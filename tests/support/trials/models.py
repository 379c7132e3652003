"""State as real models have it, and each way to train in half precision."""

import copy

import torch
from torch import nn
from torch.optim import swa_utils

from trialog import pytorch


class Small(pytorch.PyTorchTrial):
    """Learns to repeat a token. A subclass builds another model or optimizer."""

    def __init__(self, context):
        self.context = context
        self.model = context.wrap_model(self.network())
        self.optimizer = context.wrap_optimizer(self.optimizing())

    def network(self):
        return nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 4), nn.Dropout(0.2), nn.Linear(4, 6))

    def optimizing(self):
        return torch.optim.Adam(self.model.parameters(), 0.05)

    def build_training_data_loader(self):
        return pytorch.DataLoader(torch.arange(12) % 6, 3, shuffle=True)

    def build_validation_data_loader(self):
        return pytorch.DataLoader(torch.arange(6), 6)

    def train_batch(self, batch, epoch_idx, batch_idx):
        logits = self.model(batch)
        loss = nn.functional.cross_entropy(logits, batch)
        if batch_idx in self.context.get_data_config().get("overflows", ()):
            loss = loss * 1e6
        return {"loss": loss, "dtype": str(logits.dtype), "stepped": self.update(loss)}

    def update(self, loss):
        self.context.backward(loss)
        return self.context.step_optimizer(self.optimizer)

    def evaluate_batch(self, batch):
        logits = self.model(batch)
        return {"error": nn.functional.cross_entropy(logits, batch), "dtype": str(logits.dtype)}


class Tied(Small):
    def network(self):
        network = super().network()
        network[3].weight = network[0].weight
        return network


class Lazy(Small):
    def network(self):
        layers = nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.Dropout(0.2), nn.LazyLinear(6)
        return nn.Sequential(nn.Embedding(6, 4), *layers)


class Sparse(Small):
    def network(self):
        return nn.Embedding(6, 6, sparse=True)

    def optimizing(self):
        return torch.optim.SparseAdam(self.model.parameters(), 0.05)


class SparseMomentum(Sparse):
    def optimizing(self):
        return torch.optim.SGD(self.model.parameters(), 0.1, momentum=0.9)


class Unfreezing(Small):
    def train_batch(self, batch, epoch_idx, batch_idx):
        if batch_idx in (0, 4):
            self.model[0].requires_grad_(batch_idx == 4)
        return super().train_batch(batch, epoch_idx, batch_idx)


class Carrying(Small):
    """A buffer that `state_dict` leaves out, and that is None at first, feeds the next batch."""

    def network(self):
        network = super().network()
        network.register_buffer("carry", None, persistent=False)
        return network

    def update(self, loss):
        carry, self.model.carry = self.model.carry, loss.detach()
        return super().update(loss if carry is None else loss * carry)


class Averaged(Small):
    def __init__(self, context):
        super().__init__(context)
        ema = swa_utils.AveragedModel(self.model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5))
        self.average = context.wrap_model(ema, "average")

    def update(self, loss):
        if stepped := super().update(loss):
            self.average.update_parameters(self.model)
        return stepped


class History(torch.optim.Optimizer):
    """Its state is nested, holds text, and is in another dtype than its parameters."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": torch.tensor(0.1)})

    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            state = self.state[each]
            state.setdefault("kind", "text")
            state["latest"] = [*state.get("latest", [])[-1:], each.grad.double() / 3]
            each.sub_(self.param_groups[0]["lr"] * sum(state["latest"]))


class Nested(Small):
    def optimizing(self):
        return History(self.model.parameters())


class Adversarial(Small):
    def __init__(self, context):
        super().__init__(context)
        critic = nn.Sequential(nn.utils.spectral_norm(nn.Linear(6, 4)), nn.ReLU(), nn.Linear(4, 1))
        self.critic = context.wrap_model(critic, "critic")
        self.of_critic = context.wrap_optimizer(torch.optim.RMSprop(critic.parameters()))

    def train_batch(self, batch, epoch_idx, batch_idx):
        fake = self.model(torch.randint_like(batch, 6))
        self.critic.requires_grad_(False)
        self.update(-self.critic(fake).mean() / 100)
        self.critic.requires_grad_(True)
        gap = (self.critic(fake.detach()) - self.critic(torch.eye(6)[batch])).mean()
        self.context.backward(gap / 100)
        return {"gap": gap, "stepped": self.context.step_optimizer(self.of_critic)}


class CompiledRoot(Small):
    def network(self):
        return torch.compile(super().network(), backend="eager")


class CompiledChild(Small):
    def network(self):
        network = super().network()
        network[1] = torch.compile(network[1], backend="eager")
        return network


class Amp(Small):
    def __init__(self, context):
        context.experimental.use_amp()
        super().__init__(context)
        self.copy = context.wrap_model(copy.deepcopy(self.model))


class OwnScaler(Small):
    def __init__(self, context):
        scaler = torch.amp.GradScaler("cpu", init_scale=256, growth_interval=3)
        self.scaler = context.wrap_scaler(scaler)
        super().__init__(context)

    def train_batch(self, batch, epoch_idx, batch_idx):
        with torch.autocast("cpu", torch.float16):
            metrics = super().train_batch(batch, epoch_idx, batch_idx)
        return metrics | {"scale": self.scaler.get_scale()}

    def update(self, loss):
        self.context.backward(self.scaler.scale(loss))
        stepped = self.context.step_optimizer(self.optimizer, scaler=self.scaler)
        self.scaler.update()
        return stepped
