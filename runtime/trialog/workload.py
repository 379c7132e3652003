"""Workload streams: schedules written as generators, which `trial.drive` makes durable."""

from collections.abc import Callable, Generator
from typing import Any

from trialog._errors import InvalidHP, TrialogError
from trialog_wire.workloads import Workload

__all__ = [
    "InvalidHP",
    "Response",
    "Stream",
    "Workload",
    "WorkloadResponseInterceptor",
    "checkpoint_workload",
    "ignore_workload_response",
    "terminate_workload",
    "train_workload",
    "validation_workload",
]

Response = dict[str, Any] | InvalidHP
"""A workload's results, or the `InvalidHP` that the trial raised in it."""
Stream = Generator[tuple[Workload, Callable[[Response], object]], None, Any]
"""A generator that yields each workload with a function, which is called with the response."""


def train_workload(
    step_id: int = 0, num_batches: int = 1, *, total_batches_processed: int = 0
) -> Workload:
    """A step that trains `num_batches` batches.

    Its response has `metrics` (`avg_metrics`, `batch_metrics` and `num_inputs`) and
    `stop_requested`. The runtime counts steps and batches itself, so here and in the other
    workloads it ignores `step_id` and `total_batches_processed`.
    """
    return Workload(Workload.Kind.RUN_STEP, step_id, num_batches)


def validation_workload(step_id: int = 0, *, total_batches_processed: int = 0) -> Workload:
    """A validation.

    Its response has `metrics` (`validation_metrics` and `num_inputs`) and `stop_requested`.
    """
    return Workload(Workload.Kind.COMPUTE_VALIDATION_METRICS)


def checkpoint_workload(step_id: int = 0, *, total_batches_processed: int = 0) -> Workload:
    """A checkpoint. Its response has `uuid` and `stop_requested`."""
    return Workload(Workload.Kind.CHECKPOINT_MODEL)


def terminate_workload() -> Workload:
    """Saves the trial and shuts its worker down, as `trial.pause` does. Its response is `{}`."""
    return Workload(Workload.Kind.TERMINATE)


def ignore_workload_response(response: Response) -> None:
    """Do nothing. Yield this with a workload whose response the stream does not need."""


class WorkloadResponseInterceptor:
    """Lets a stream read a response: `yield from send(workload)`, then ask for the result."""

    def __init__(self) -> None:
        self._response: Response | None = None

    def send(self, workload: Workload) -> Stream:
        """Yield a workload and keep its response. Write `yield from interceptor.send(...)`."""
        self._response = None
        yield workload, self._receive

    def result(self) -> Response:
        """The response to the workload last sent. Raises `TrialogError` if there is none yet."""
        if self._response is None:
            raise TrialogError(
                "There is no response yet. Write `yield from interceptor.send(...)`."
            )
        return self._response

    def metrics_result(self) -> dict[str, Any]:
        """As `result`, but it raises `InvalidHP` where that is the response."""
        response = self.result()
        if isinstance(response, InvalidHP):
            raise response
        return response

    def _receive(self, response: Response) -> None:
        self._response = response
