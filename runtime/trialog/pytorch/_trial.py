"""The class that a trial's author extends."""

import abc
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from trialog.pytorch._batches import data_length
from trialog.pytorch._callbacks import PyTorchCallback
from trialog.pytorch._context import PyTorchTrialContext
from trialog.pytorch._metrics import Reducer


class PyTorchTrial(abc.ABC):
    """A model, its data and one batch of its training. trialog runs the loop around them."""

    @abc.abstractmethod
    def __init__(self, context: PyTorchTrialContext) -> None:
        """Build the models and optimizers, and pass each through the context's `wrap_` methods."""

    @abc.abstractmethod
    def build_training_data_loader(self) -> DataLoader[Any]: ...

    @abc.abstractmethod
    def train_batch(
        self, batch: Any, epoch_idx: int, batch_idx: int
    ) -> torch.Tensor | Mapping[str, Any]:
        """Do the forward pass, the backward pass and the update. A bare tensor is the loss."""

    def build_validation_data_loader(
        self,
    ) -> DataLoader[Any] | Mapping[str, DataLoader[Any]] | None:
        """Several loaders by name give metrics `name/metric`. With none, nothing is validated."""
        return None

    def evaluate_batch(self, batch: Any) -> Mapping[str, Any]:
        """The metrics of one batch. It is given `batch_idx` too if it has such a parameter."""
        raise NotImplementedError

    def evaluate_full_dataset(self, data_loader: DataLoader[Any]) -> Mapping[str, Any]:
        """Define this in place of `evaluate_batch` to loop over the validation data yourself."""
        raise NotImplementedError

    def evaluation_reducer(self) -> Reducer | Mapping[str, Reducer]:
        """How the results of `evaluate_batch` are combined: one way for all, or one a metric."""
        return Reducer.AVG

    def build_callbacks(self) -> Mapping[str, PyTorchCallback]:
        return {}

    def get_batch_length(self, batch: Any) -> int:
        return data_length(batch)

    def state_dict(self) -> dict[str, Any]:
        """Whatever else changes as the trial runs and has a bearing on its results."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Take back what `state_dict` gave."""


def defines(trial: PyTorchTrial, method: str) -> bool:
    """Whether a trial's class overrides one of the optional methods."""
    return getattr(type(trial), method) is not getattr(PyTorchTrial, method)
