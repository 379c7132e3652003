"""The built-in ways to combine the metrics of a validation's batches."""

import enum


class Reducer(enum.Enum):
    """How a metric's values over a validation's batches are combined into one.

    `AVG` weights each batch by its length. Return these from `PyTorchTrial.evaluation_reducer`.
    """

    AVG = 1
    SUM = 2
    MAX = 3
    MIN = 4
