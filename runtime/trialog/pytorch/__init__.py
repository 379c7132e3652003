"""The API for writing a trial: `PyTorchTrial`, its context, callbacks and reducers."""

from typing import TYPE_CHECKING

from torch.utils.data import DataLoader

from trialog import _left_out
from trialog.pytorch import samplers
from trialog.pytorch._batches import TorchData, data_length, to_device
from trialog.pytorch._callbacks import PyTorchCallback
from trialog.pytorch._context import PyTorchTrialContext
from trialog.pytorch._metrics import Reducer
from trialog.pytorch._plateaus import EarlyStopping, ReduceLROnPlateau
from trialog.pytorch._reducers import MetricReducer
from trialog.pytorch._schedulers import LRScheduler
from trialog.pytorch._trial import PyTorchTrial
from trialog.pytorch._warmup import LearningRateWarmup

__all__ = [
    "DataLoader",
    "EarlyStopping",
    "LRScheduler",
    "LearningRateWarmup",
    "MetricReducer",
    "PyTorchCallback",
    "PyTorchTrial",
    "PyTorchTrialContext",
    "ReduceLROnPlateau",
    "Reducer",
    "TorchData",
    "data_length",
    "samplers",
    "to_device",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        raise _left_out.not_in_module(__name__, name)
