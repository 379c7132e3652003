"""The ready ways to combine a validation's batches."""

import enum


class Reducer(enum.Enum):
    """How the batches of a validation become one number. AVG weights each by its length."""

    AVG = 1
    SUM = 2
    MAX = 3
    MIN = 4
