"""Record a small trial folder in today's format: `python tests/formats/record.py`.

Run it once for each new format, and never again for one that is released. Until then, remove the
format's folder and run it again whenever the format changes.
"""

import shutil
from pathlib import Path

import trialog
from trialog_wire.frames import FORMAT

HERE = Path(__file__).parent
# The log records this path, so it must not be in anyone's home folder.
SCRATCH = Path("/tmp/trialog-format")

# Whole numbers are exact on any hardware, and each source of randomness leaves its mark on them.
TRIAL = """\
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
"""
CONFIG = {
    "name": "counting",
    "entrypoint": "counting.py:Counting",
    "hyperparameters": {"lr": 1.0},
    "searcher": {"metric": "weight", "max_length": 16},
    "scheduling_unit": 4,
    "min_validation_period": 4,
    "optimizations": {"aggregation_frequency": 2},
    "resources": {"threads": 1},
}

if __name__ == "__main__":
    SCRATCH.mkdir()
    (SCRATCH / "counting.py").write_text(TRIAL)
    config = trialog.Config.from_dict(CONFIG, SCRATCH)
    parent, child = SCRATCH / "parent", SCRATCH / "child"
    with trialog.sync.open_runtime(["cpu"]) as runtime:
        with runtime.open_trial(parent, config, faults=["kill-worker@batch=6"]) as trial:
            trial.run(8)
        runtime.fork(parent, child, 8, overrides={"hyperparameters.lr": 0.5})
        with runtime.open_trial(child, faults=["preempt@batch=9", "preempt@batch=11"]) as trial:
            trial.run()
            trial.run()
        ignore = shutil.ignore_patterns("scratch", "logs", "trial.lock")
        shutil.copytree(child, HERE / str(FORMAT), ignore=ignore)
        with runtime.open_trial(child) as trial:
            print("It ends with", trial.run(), trial.state.digest)
    shutil.rmtree(SCRATCH)
