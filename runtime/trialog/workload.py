"""Schedules written as generators, which `trial.drive` makes durable."""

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
Stream = Generator[tuple[Workload, Callable[[Response], object]], None, Any]
"""Yields each workload with a function that is given its response."""


def train_workload(step_id: int = 0, num_batches: int = 1) -> Workload:
    """The runtime numbers the steps, so `step_id` is only for the stream's own reading."""
    return Workload(Workload.Kind.RUN_STEP, step_id, num_batches)


def validation_workload() -> Workload:
    return Workload(Workload.Kind.COMPUTE_VALIDATION_METRICS)


def checkpoint_workload() -> Workload:
    return Workload(Workload.Kind.CHECKPOINT_MODEL)


def terminate_workload() -> Workload:
    """Save the trial and shut its worker down, as `trial.pause` does."""
    return Workload(Workload.Kind.TERMINATE)


def ignore_workload_response(response: Response) -> None:
    pass


class WorkloadResponseInterceptor:
    """Lets a stream read a response: `yield from send(workload)`, then ask for the result."""

    def __init__(self) -> None:
        self._response: Response | None = None

    def send(self, workload: Workload) -> Stream:
        self._response = None
        yield workload, self._receive

    def result(self) -> Response:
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
