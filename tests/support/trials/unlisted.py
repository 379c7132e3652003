"""Trials whose authors list none of their state."""

import collections
import concurrent.futures
import dataclasses
import logging
import os
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils import data

from trialog import pytorch

STEPS_SEEN = 0
RECENT = []


def waves(count=24, shift=0.0):
    x = torch.linspace(-2, 2, 3 * count).view(count, 3).cos() + shift
    return data.TensorDataset(x, x.prod(1, keepdim=True), torch.arange(count))


class Hooked(pytorch.PyTorchCallback):
    """Passes three hooks on to the trial, if it has them."""

    def __init__(self, trial):
        for hook in ("on_training_start", "on_training_epoch_start", "on_validation_end"):
            if hasattr(trial, hook):
                setattr(self, hook, getattr(trial, hook))


class Small(pytorch.PyTorchTrial):
    """Six batches an epoch. Subclasses fill in `build` and `factor`, which scales the loss."""

    def __init__(self, context):
        self.context = context
        self.net = context.wrap_model(self.network())
        self.optimizer = context.wrap_optimizer(self.optimize())
        self.build()

    def network(self):
        return nn.Sequential(nn.Linear(3, 5), nn.Dropout(0.2), nn.Linear(5, 5), nn.Linear(5, 1))

    def optimize(self):
        return torch.optim.Adam(self.net.parameters(), 0.02)

    def build(self):
        pass

    def factor(self, batch, batch_idx):
        return 1.0

    def build_callbacks(self):
        return {"hooks": Hooked(self)}

    def build_training_data_loader(self):
        return data.DataLoader(waves(), 4, shuffle=True)

    def build_validation_data_loader(self):
        return data.DataLoader(waves(8), 4)

    def error(self, batch):
        return (self.net(batch[0]).mean(1, keepdim=True) - batch[1]).square().mean()

    def train_batch(self, batch, epoch_idx, batch_idx):
        factor = self.factor(batch, batch_idx)
        loss = self.error(batch) * factor
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        return {"loss": loss, "factor": factor, "epoch": epoch_idx, "samples": batch[2].tolist()}

    def evaluate_batch(self, batch):
        return {"error": self.error(batch)}


def counter():
    count = 0

    def next_count():
        nonlocal count
        count += 1
        return count

    return next_count


def remember(value, kept=[]):  # noqa: B006
    kept.append(value)
    return len(kept)


class Global(Small):
    """Keeps its state in the module, its class, a closure, a default, a late import and torch."""

    calls = 0
    count = staticmethod(counter())

    def factor(self, batch, batch_idx):
        global STEPS_SEEN
        import tally

        if not RECENT:
            nn.modules.module.register_module_forward_hook(lambda module, inputs, out: out * 0.9)
            torch.set_autocast_enabled("cpu", True)
            torch.set_autocast_cache_enabled(False)
        STEPS_SEEN += 1
        Global.calls += 2
        RECENT.append(batch_idx)
        counts = STEPS_SEEN, self.calls, len(RECENT), self.count(), remember(0), tally.add()
        return 1 + 1 / sum(counts)


class Equipped(Small):
    """Holds handles on the outside world, and a helper that opens a file on first use."""

    class Diary:
        def __init__(self, path):
            self.path, self.is_open = path, False

        def write(self, line):
            if not self.is_open:
                self.file, self.is_open = self.path.open("a", buffering=1), True
            print(line, file=self.file)

    def build(self):
        import tokenizers
        import tqdm
        from torch.utils.tensorboard import SummaryWriter

        folder = self.context.get_output_dir()
        np.save(folder / "table.npy", np.arange(100.0))
        self.table = np.load(folder / "table.npy", mmap_mode="r")
        self.bar = tqdm.tqdm(total=100)
        self.logger = logging.getLogger("equipped")
        self.writer = SummaryWriter(folder / "board")
        self.tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 3}, "a"))
        self.pool = concurrent.futures.ThreadPoolExecutor(1)
        self.diary = self.Diary(folder / "diary")
        self.total = 0.0

    def factor(self, batch, batch_idx):
        self.bar.update()
        self.logger.info("batch %d", batch_idx)
        self.writer.add_scalar("total", self.total, batch_idx)
        self.diary.write(f"{batch_idx} {self.bar.n}")
        row = self.pool.submit(self.table.__getitem__, batch_idx).result()
        self.total += float(row) + self.tokenizer.encode("a").ids[0]
        return 1 + 1 / self.total


class Summing(Small):
    """Adds up three losses before one backward pass."""

    def build(self):
        self.pending = 0

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.last = self.error(batch)
        self.pending = self.pending + self.last
        if batch_idx % 3 == 2:
            self.context.backward(self.pending)
            self.context.step_optimizer(self.optimizer)
            self.pending = 0
        return {"loss": self.last}


class FromFile(Small):
    """Its samples are shifted by the number in a file."""

    def build_training_data_loader(self):
        shift = float(Path(self.context.get_data_config()["file"]).read_text())
        return data.DataLoader(waves(shift=shift), 4, shuffle=True)


class SeedsItself(Small):
    """Its collator makes a generator in each process that it runs in, and counts its calls."""

    class Collator:
        pid = None

        def __call__(self, samples):
            if self.pid != os.getpid():
                self.pid, self.rng, self.calls = os.getpid(), np.random.default_rng(0), 0
            self.calls += 1
            x, *rest = data.default_collate(samples)
            return x + self.rng.random() / self.calls, *rest

    def build_training_data_loader(self):
        return data.DataLoader(
            waves(), 4, collate_fn=self.Collator(), **self.context.get_data_config()
        )


class Adapted(Small):
    """A large frozen layer and many small ones, a constant table, and an average of the rest."""

    def network(self):
        frozen = [nn.Linear(3, 600), nn.Linear(600, 600), nn.Linear(600, 64)]
        frozen += [nn.Linear(64, 64) for _ in range(12)]
        return nn.Sequential(nn.Sequential(*frozen).requires_grad_(False), nn.Linear(64, 1))

    def optimize(self):
        return torch.optim.Adam(self.net[1].parameters(), 0.02)

    def build(self):
        self.table = torch.ones(1 << 20)

    def on_training_epoch_start(self, epoch_idx):
        if epoch_idx == 1:
            self.teacher = nn.Linear(700, 700)


class ByRank(Small):
    """Each rank counts its own samples, and all keep the same large average and gain a head."""

    def build(self):
        self.seen, self.average = 0, torch.zeros(1 << 19)

    def optimize(self):
        return torch.optim.Adam(list(set(self.net.parameters())), 0.02)

    def factor(self, batch, batch_idx):
        if batch_idx == 16:
            self.net.append(head := nn.Linear(1, 1))
            self.optimizer.add_param_group({"params": head.parameters()})
        self.seen += int(batch[2].sum())
        self.average.lerp_(self.net[0].bias[0].detach(), 0.5)
        return 1 + 1 / (1 + self.seen) + float(self.average[0])


class Tuned(Small):
    """Builds values from a hyperparameter, and changes some of them."""

    def build(self):
        scale = self.context.get_hparams().get("scale", 1.0)
        self.scale, self.table = scale, torch.full([2], scale)
        self.pair, self.named = [scale, scale], {"fixed": scale, "moving": scale}
        self.moving = torch.full([2], scale)

    def on_training_start(self):
        self.started = torch.full([2], self.scale)

    def factor(self, batch, batch_idx):
        self.pair[1] += 1
        self.named["moving"] += 1
        self.moving += 1
        return 1.0

    def evaluate_batch(self, batch):
        fixed = self.scale, self.table[0], self.pair[0], self.named["fixed"], self.started[0]
        moving = self.pair[1], self.named["moving"], self.moving[0]
        values = {f"fixed {i}": it for i, it in enumerate(fixed)}
        return values | {f"moving {i}": it for i, it in enumerate(moving)} | {"error": 0.0}


class Marker:
    """Leaves a file behind wherever it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


class Marked(Small):
    def factor(self, batch, batch_idx):
        self.marker = Marker(Path(self.context.get_data_config()["file"]))
        return 1.0

    def state_dict(self):
        return {"marker": self.marker}

    def load_state_dict(self, state):
        pass


class Counts(Small):
    def build(self):
        self.count, self.window = 0, collections.deque(maxlen=3)
        self.seen, self.by_sample = set(), collections.defaultdict(int)

    def factor(self, batch, batch_idx):
        self.count += 1
        self.window.append(batch_idx)
        self.seen.add(int(batch[2][0]))
        self.by_sample[int(batch[2][1])] += 1
        return 1 + 1 / (self.count + sum(self.window) + len(self.seen) + max(self.by_sample))


@dataclasses.dataclass
class Tally:
    total: float = 0.0
