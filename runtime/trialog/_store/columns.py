"""Decodes and checks the per-batch metrics of a logged step."""

from pathlib import Path
from typing import Any

from trialog._core.restore import first_row, position_after
from trialog._errors import LogCorrupted
from trialog_wire.codec import unpack
from trialog_wire.events import Answer
from trialog_wire.schema import WireError
from trialog_wire.workloads import Suspended, Trained

Columns = dict[str, list[Any]]


def first_batch(answer: Answer) -> int:
    """The `batch_idx` with which an answer's columns begin."""
    return answer.workload.total_batches_processed + first_row(answer.response)


def batch_columns(answer: Answer, log: Path) -> Columns:
    """Return each metric's values from `first_batch` on, or nothing if the answer is not a step's.

    Raises `LogCorrupted` unless each metric has one value for each batch.
    """
    if not isinstance(answer.response, Trained | Suspended):
        return {}
    count = position_after(answer).batches - first_batch(answer)
    try:
        columns = unpack(answer.response.batch_metrics)
    except WireError:
        columns = None
    if type(columns) is not dict or not all(
        type(name) in (str, int) and type(column) is list and len(column) == count
        for name, column in columns.items()
    ):
        raise LogCorrupted(
            f"{log} is damaged in event {answer.seq}: its metrics are not one value for each "
            "batch. Put back a copy from a backup, or go back to the events before it with "
            "`trialog verify --repair`."
        )
    return columns
