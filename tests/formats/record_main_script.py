"""Record a trial whose class is pickled from this script, with the trialog that runs it.

`1-main-script` was made with the first release on the path. The class uses each kind of name that
such a pickle takes from trialog's private modules.
"""

import shutil
from pathlib import Path

import torch

import trialog
from trialog import metrics, pytorch
from trialog_wire.frames import FORMAT

# The log records this path, so it must not be in anyone's home folder.
SCRATCH = Path("/tmp/trialog-format")
VALUES = {
    "entrypoint": "main:Counting",
    "searcher": {"metric": "weight", "max_length": 12},
    "scheduling_unit": 4,
    "min_validation_period": 4,
    "resources": {"threads": 1},
}
SETTINGS = trialog.Config.from_dict(VALUES, SCRATCH)


class Epochs(pytorch.PyTorchCallback):
    begun = 0

    def on_training_epoch_start(self, epoch_idx):
        self.begun += 1

    def state_dict(self):
        return {"begun": self.begun}

    def load_state_dict(self, state_dict):
        self.begun = state_dict["begun"]


class Rows(pytorch.MetricReducer):
    def reset(self):
        self.count = 0

    def per_slot_reduce(self):
        return self.count

    def cross_slot_reduce(self, per_slot_metrics):
        return sum(per_slot_metrics)


class Counting(pytorch.PyTorchTrial):
    reducer = pytorch.Reducer.SUM
    step_mode = pytorch.LRScheduler.StepMode.STEP_EVERY_EPOCH
    stopper = pytorch.EarlyStopping(patience=5)
    length = staticmethod(pytorch.data_length)

    def __init__(self, context: pytorch.PyTorchTrialContext):
        self.context, self.epochs = context, Epochs()
        self.model = context.wrap_model(torch.nn.Linear(1, 1, bias=False, dtype=torch.float64))
        torch.nn.init.zeros_(self.model.weight)
        self.optimizer = context.wrap_optimizer(torch.optim.SGD(self.model.parameters(), 1.0))
        halving = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.5)
        context.wrap_lr_scheduler(halving, self.step_mode)
        self.rows = context.wrap_reducer(Rows(), "rows", for_training=False)
        self._data = torch.arange(float(SETTINGS.scheduling_unit + 1), dtype=torch.float64)[:, None]

    def build_training_data_loader(self):
        return pytorch.DataLoader(self._data, shuffle=True)

    def build_validation_data_loader(self):
        return pytorch.DataLoader(self._data)

    def build_callbacks(self):
        return {"epochs": self.epochs, "stopper": self.stopper}

    def train_batch(self, batch, epoch_idx, batch_idx):
        metrics.log_scalar_sum("begun", self.epochs.begun)
        loss = self.model(batch + self.epochs.begun + torch.randint(9, ())).sum()
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        return loss

    def evaluate_batch(self, batch):
        self.rows.count += self.length(batch)
        return {"weight": self.model(batch).sum()}

    def evaluation_reducer(self):
        return self.reducer


if __name__ == "__main__":
    SCRATCH.mkdir()
    config = trialog.Config.from_dict(VALUES | {"entrypoint": Counting}, SCRATCH)
    folder, kept = SCRATCH / "trial", Path(__file__).with_name(f"{FORMAT}-main-script")
    trialog.run(config, folder, faults=["preempt@batch=6"])
    shutil.copytree(folder, kept, ignore=shutil.ignore_patterns("scratch", "logs", "trial.lock"))
    print("It ends with", trialog.run(config, folder), trialog.read(folder).state.digest)
    shutil.rmtree(SCRATCH)
