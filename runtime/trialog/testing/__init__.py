"""Tools to test whether a trial, or a scheduler, survives faults."""

from trialog._core.faults import FaultPlan
from trialog._errors import CoordinatorKilled
from trialog.testing._chaos import assert_resumable
from trialog.testing._simulation import Simulation, simulate
from trialog.testing._streams import TrainAndValidate

__all__ = [
    "CoordinatorKilled",
    "FaultPlan",
    "Simulation",
    "TrainAndValidate",
    "assert_resumable",
    "simulate",
]
