"""Checks what a workload stream yields, formats its responses, and finds its events in a log."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from trialog._errors import ConfigError, StreamDiverged
from trialog_wire.codec import batch_rows
from trialog_wire.events import Event, WorkloadCompleted, WorkloadFailed
from trialog_wire.workloads import (
    CALL,
    RUNTIME,
    SCHEDULE,
    Ended,
    Response,
    Saved,
    Trained,
    Workload,
)

_NOT_STREAMS = (CALL, RUNTIME, SCHEDULE)
_WIDEST_GAP = 256


class StreamIndex:
    """The ranges of a log that hold each stream's events, so that a resume reads little else."""

    def __init__(self) -> None:
        self.count = 0
        """How many of the log's events are indexed."""
        self._ranges: dict[str, list[tuple[int, int]]] = {}
        self._refusal: int | None = None

    def extend(self, events: Iterable[Event]) -> None:
        for event in events:
            if isinstance(event, WorkloadCompleted | WorkloadFailed):
                if event.workload and event.workload.origin not in _NOT_STREAMS:
                    self._add(self._ranges.setdefault(event.workload.origin, []), event.seq)
                elif isinstance(event, WorkloadFailed) and event.failure.kind == "invalid_hp":
                    self._refusal = event.seq
            self.count = event.seq + 1

    def ranges(self, name: str) -> list[tuple[int, int]]:
        """The first and last `seq` of each range that holds events of the stream `name`.

        The ranges also cover a later failure in which the trial refused its hyperparameters.
        """
        found = list(self._ranges.get(name, ()))
        if self._refusal is not None and not (found and found[-1][1] > self._refusal):
            self._add(found, self._refusal)
        return found

    @staticmethod
    def _add(ranges: list[tuple[int, int]], seq: int) -> None:
        is_near = ranges and seq - ranges[-1][1] <= _WIDEST_GAP
        ranges.append((ranges.pop()[0] if is_near else seq, seq))


def check_name(name: object) -> None:
    if not isinstance(name, str) or name in ("", *_NOT_STREAMS):
        raise ConfigError(
            f"A stream cannot be named {name!r:.60}. "
            f"Use any text but {CALL}, {RUNTIME} or {SCHEDULE}."
        )


def require_fresh(stream: object) -> None:
    """Raise `ConfigError` for a generator that has already started.

    A stream is first given the logged responses, which fit only if it starts from the beginning.
    """
    if inspect.isgenerator(stream) and inspect.getgeneratorstate(stream) != inspect.GEN_CREATED:
        raise ConfigError(
            "This stream has already begun. Give drive a new generator: it goes on where the "
            "log ends."
        )


def checked_item(item: object) -> tuple[Workload, Callable[[Any], object]]:
    """Return the workload and the callback that a stream yielded, or raise `ConfigError`."""
    match item:
        case (Workload(kind, _, count) as workload, respond) if callable(respond):
            if kind is not Workload.Kind.RUN_STEP:
                return Workload(kind), respond
            if type(count) is not int or not 0 < count < 2**63:
                raise ConfigError(f"num_batches is {count!r}. Give a whole number of at least 1.")
            return workload, respond
    raise ConfigError(
        f"The stream yielded {item!r:.100}. Yield a workload and a function for its response, "
        "or use `yield from interceptor.send(workload)`."
    )


def require_same(name: str, logged: Workload, asked: Workload | None) -> None:
    """Raise `StreamDiverged` unless a stream asks for what the log says that it asked for before.

    `asked` is None if the stream has ended.
    """
    if asked is None or (asked.kind, asked.num_batches) != (logged.kind, logged.num_batches):
        now = "ends" if asked is None else f"asks for {_describe(asked)}"
        raise StreamDiverged(
            f"After {logged.total_batches_processed} batches the stream {name!r} asked for "
            f"{_describe(logged)}, and now it {now}. A stream may depend only on its responses. "
            "Put it back as it was, or drive the new one under another name."
        )


def as_dict(workload: Workload, response: Response) -> dict[str, Any]:
    """A response in the form that a stream receives."""
    if isinstance(response, Saved):
        return {"uuid": response.uuid, "stop_requested": response.stop_requested}
    if isinstance(response, Ended):
        return {"stop_requested": True}
    if isinstance(response, Trained):
        rows = batch_rows(response.batch_metrics, workload.num_batches)
        metrics: dict[str, Any] = {"batch_metrics": rows, "avg_metrics": response.avg_metrics}
    else:
        metrics = {"validation_metrics": response.validation_metrics}
    metrics["num_inputs"] = response.num_inputs
    return {"metrics": metrics, "stop_requested": response.stop_requested}


def _describe(workload: Workload) -> str:
    return f"{workload.kind}({workload.num_batches})" if workload.num_batches else workload.kind
