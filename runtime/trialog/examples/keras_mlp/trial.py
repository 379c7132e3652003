"""A Keras 3 model that tells two spirals apart, trained by torch's optimizer or by Keras's."""

import os
import random
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader

from trialog import ConfigError, pytorch
from trialog.examples.sweeps.trial import spirals

os.environ["KERAS_BACKEND"] = "torch"  # Keras reads this as it is imported.
try:
    import keras
except ModuleNotFoundError as error:
    raise ConfigError(f"This example needs Keras ({error}). Run: pip install keras") from None


def build_model() -> Any:
    # Keras numbers layers and seed generators across the process, and the keys of `state_dict`
    # hold those numbers. This starts them anew, so that every build has the same keys.
    keras.backend.clear_session(free_memory=False)
    # Initial weights come from Python's `random`, which trialog has seeded.
    return keras.Sequential(
        [
            keras.Input((2,)),  # This builds the model. Until then it has no parameters.
            keras.layers.GaussianNoise(0.02),  # Its generator is in the model's `state_dict`.
            keras.layers.Dense(64, activation="relu"),
            keras.layers.BatchNormalization(momentum=0.9),
            keras.layers.Dropout(0.05),  # It draws from torch, which trialog seeds for each batch.
            keras.layers.Dense(64, activation="relu"),
            keras.layers.Dense(2),
        ]
    )


class KerasOptimizer(torch.optim.Optimizer):
    """Wraps a Keras optimizer as a torch one, so that trialog saves it and schedulers work."""

    def __init__(self, optimizer: Any, variables: list[Any]) -> None:
        optimizer.build(variables)  # Until it is built, it has no moments to restore.
        self.optimizer, self.variables = optimizer, variables
        rate = optimizer.get_config()["learning_rate"]
        options = {"lr": rate} if isinstance(rate, float) else {}  # A Keras schedule sets its own.
        super().__init__([each.value for each in variables], options)

    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        if "lr" in group:
            self.optimizer.learning_rate = group["lr"]
        with torch.no_grad():
            self.optimizer.apply([each.grad for each in group["params"]], self.variables)

    def state_dict(self) -> dict[str, Any]:
        # The variables, which include the step count, are saved by position: their names vary.
        return super().state_dict() | {"keras": [each.value for each in self.optimizer.variables]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for variable, value in zip(self.optimizer.variables, state_dict["keras"], strict=True):
            variable.assign(value)


def build_optimizer(kind: str, model: Any, rate: float) -> torch.optim.Optimizer:
    # `model.parameters()` would not do: it is sorted by name, and holds statistics and seeds too.
    variables = model.trainable_weights
    if kind == "keras":
        return KerasOptimizer(keras.optimizers.Adam(rate), variables)
    if kind == "torch":
        return torch.optim.Adam([each.value for each in variables], rate)
    raise ConfigError(f"hyperparameters.optimizer is {kind!r}. Use keras or torch.")


class KerasSpirals(pytorch.PyTorchTrial):
    def __init__(self, context: pytorch.PyTorchTrialContext) -> None:
        self.context = context
        kind, rate = context.get_hparam("optimizer"), context.get_hparam("lr")
        with self.on_device():
            self.model = context.wrap_model(build_model())
            self.optimizer = context.wrap_optimizer(build_optimizer(kind, self.model, rate))

    def on_device(self) -> Any:
        """A context that keeps Keras on the trial's device, since by default it takes any GPU."""
        return keras.device(str(self.context.device))

    def build_training_data_loader(self) -> DataLoader[Any]:
        size = self.context.get_per_slot_batch_size()
        return DataLoader(spirals(2048, seed=0), size, shuffle=True)

    def build_validation_data_loader(self) -> DataLoader[Any]:
        return DataLoader(spirals(256, seed=1), 256)

    def train_batch(self, batch: list[Tensor], epoch_idx: int, batch_idx: int) -> dict[str, Tensor]:
        # `keras.random` with no seed draws from a generator outside the model, which no checkpoint
        # holds. This ties it to the seed of the batch.
        keras.utils.set_random_seed(random.getrandbits(32))
        points, labels = batch
        with self.on_device():
            points = points * keras.random.uniform((len(points), 1), 0.98, 1.02)
            # Keras ignores `train()` and `eval()`, so each call must say which it is.
            loss = F.cross_entropy(self.model(points, training=True), labels)
            self.context.backward(loss + sum(self.model.losses))
            self.context.step_optimizer(self.optimizer)
        return {"loss": loss}

    def evaluate_batch(self, batch: list[Tensor]) -> dict[str, Tensor]:
        points, labels = batch
        with self.on_device():
            logits = self.model(points, training=False)
        accuracy = (logits.argmax(dim=1) == labels).float().mean()
        return {"val_loss": F.cross_entropy(logits, labels), "val_accuracy": accuracy}
