"""A trial whose logged metrics, learning rates and scores can all be worked out by hand."""

import math

import torch

from trialog import metrics, pytorch

WEIGHTS = ("warmed", "cut", "both", "scheduled")


class Hooked(pytorch.PyTorchCallback):
    def on_training_epoch_end(self, epoch_idx):
        epoch = metrics.get_smoothed_values("epoch", all_ranks=True)
        metrics.log_scalar("epoch_mean", epoch["mean"])
        metrics.log_scalar("epoch_double", epoch["double"])
        metrics.reset_meters("epoch")

    def on_training_workload_end(self, avg_metrics, batch_metrics):
        metrics.log_scalar("echo", avg_metrics["samples"])

    def on_validation_start(self):
        metrics.log_scalar("own_double", metrics.get_smoothed_value("epoch", "double"))

    def on_validation_end(self, found):
        metrics.log_scalar("trained", metrics.get_smoothed_value("default", "samples"))


def double(meters):
    return 2 * meters["mean"].avg


class Metered(pytorch.PyTorchTrial):
    """Each weight has a gradient of 1, so it falls by the learning rate at each update."""

    def __init__(self, context):
        self.context = context
        self.data = context.get_data_config()
        exec(self.data.get("built", ""), {"metrics": metrics})
        zeros = {name: torch.zeros((), dtype=torch.float64) for name in WEIGHTS}
        self.weights = context.wrap_model(torch.nn.ParameterDict(zeros))
        rate = context.get_hparams().get("lr", 1.0)
        self.optimizers = {
            name: context.wrap_optimizer(torch.optim.SGD([self.weights[name]], rate))
            for name in WEIGHTS
        }
        halving = torch.optim.lr_scheduler.ExponentialLR(self.optimizers["scheduled"], 0.5)
        context.wrap_lr_scheduler(halving, pytorch.LRScheduler.StepMode.STEP_EVERY_OPTIMIZER_STEP)

    def build_callbacks(self):
        names = vars(pytorch) | self.optimizers | {"torch": torch}
        made = {str(i): eval(each, names) for i, each in enumerate(self.data["callbacks"])}
        return made | {"hooked": Hooked()}

    def build_training_data_loader(self):
        return pytorch.DataLoader(range(6 * self.context.distributed.size), 1)

    def build_validation_data_loader(self):
        return {"a": pytorch.DataLoader([1, 2, 3]), "b": pytorch.DataLoader([10])}

    def train_batch(self, batch, epoch_idx, batch_idx):
        with metrics.aggregate("epoch"):
            self.log(batch)
        with metrics.aggregate(new_root=True):
            metrics.log_scalar("mean", 1000)
        exec(self.data.get("also", ""), {"metrics": metrics, "self": self, "index": batch_idx})
        before = {name: each.item() for name, each in self.weights.items()}
        self.context.backward(sum(self.weights.values()))
        for optimizer in self.optimizers.values():
            self.context.step_optimizer(optimizer)
        return {name: before[name] - each.item() for name, each in self.weights.items()}

    def evaluate_batch(self, batch):
        self.log(batch)
        score = self.data["scores"][self.context.current_train_batch() // 3]
        score = math.nan if score is None else score
        return {"score": score, "gain": -score}

    def log(self, batch):
        metrics.log_start_time("seconds")
        metrics.log_scalar("mean", batch.double() / 10, weight=batch + 1)
        metrics.log_scalar_sum("samples", len(batch))
        metrics.log_scalar("_hidden", 1)
        metrics.log_derived("double", double)
        metrics.log_speed("pace", 1)
        metrics.log_stop_time("seconds")
        metrics.log_derived("ms", lambda meters: 1000 * meters["seconds"].avg)


class Whole(Metered):
    evaluate_batch = pytorch.PyTorchTrial.evaluate_batch

    def build_validation_data_loader(self):
        return pytorch.DataLoader([1, 2, 3])

    def evaluate_full_dataset(self, data_loader):
        for batch in data_loader:
            self.log(batch)
        return {}
