"""The API for writing a trial: `PyTorchTrial`, its context, callbacks and reducers."""

from torch.utils.data import DataLoader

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
    "to_device",
]
