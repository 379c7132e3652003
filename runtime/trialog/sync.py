"""The runtime for plain threads. Each method is the blocking twin of `trialog.open_runtime`'s."""

import contextlib
import functools
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from trialog._coordinator import runtime, trial
from trialog._coordinator.portal import Manager, Portal, Stay
from trialog._core.placement import SlotSpec
from trialog._store.branch import At
from trialog._store.config import ConfigLike, StrPath
from trialog._store.views import Outcome, SavedCheckpoint, StepResult, TrialState, ValidationResult
from trialog_wire.events import Event

__all__ = ["Runtime", "Trial", "open_runtime"]

_T = TypeVar("_T")


def _wait(portal: Portal, work: Callable[..., Awaitable[_T]], *args: Any, **options: Any) -> _T:
    job = portal.start(functools.partial(work, *args, **options))
    try:
        return job.future.result()
    finally:
        if not job.future.done():
            job.cancel()


@contextlib.contextmanager
def _inside(portal: Portal, manager: Callable[[], Manager[_T]]) -> Iterator[_T]:
    stay = Stay(portal, manager)
    try:
        yield stay.entered.result()
    except BaseException as error:
        stay.leave(error).exception()
        raise
    stay.leave(None).result()


class Trial:
    def __init__(self, portal: Portal, inner: trial.Trial) -> None:
        self._portal = portal
        self._inner = inner

    @property
    def path(self) -> Path:
        return self._inner.path

    @property
    def state(self) -> TrialState:
        return self._inner.state

    def run(self, until: trial.Until = None) -> Outcome:
        return _wait(self._portal, self._inner.run, until)

    def train(self, num_batches: int) -> StepResult:
        return _wait(self._portal, self._inner.train, num_batches)

    def validate(self) -> ValidationResult:
        return _wait(self._portal, self._inner.validate)

    def checkpoint(self) -> SavedCheckpoint:
        return _wait(self._portal, self._inner.checkpoint)

    def drive(self, stream: Iterable[object], name: str = "main") -> Any:
        return _wait(self._portal, self._inner.drive, stream, name)

    def pause(self) -> None:
        _wait(self._portal, self._inner.pause)

    def stop(self) -> None:
        _wait(self._portal, self._inner.stop)

    def preempt(self) -> None:
        """Safe from any thread, and from a signal handler."""
        self._portal.soon(self._inner.preempt)

    def events(self, since: int = 0) -> Iterator[Event]:
        while events := _wait(self._portal, self._inner._ledger.next_events, since):
            yield from events
            since = events[-1].seq + 1


class Runtime:
    def __init__(self, portal: Portal, inner: runtime.Runtime) -> None:
        self._portal = portal
        self._inner = inner

    @property
    def records(self) -> Mapping[str, Any]:
        return self._inner.records

    @contextlib.contextmanager
    def open_trial(
        self, path: StrPath, config: ConfigLike | None = None, **options: Any
    ) -> Iterator[Trial]:
        with _inside(
            self._portal, lambda: self._inner.open_trial(path, config, **options)
        ) as inner:
            yield Trial(self._portal, inner)

    def fork(self, source: StrPath, target: StrPath, at: At = None, **options: Any) -> None:
        _wait(self._portal, self._inner.fork, source, target, at, **options)

    def record(self, key: str, value: _T) -> _T:
        return _wait(self._portal, lambda: self._inner.record(key, value))


@contextlib.contextmanager
def open_runtime(slots: SlotSpec = None, **options: Any) -> Iterator[Runtime]:
    """Any thread may use the runtime and its trials."""
    with (
        contextlib.closing(Portal()) as portal,
        _inside(portal, lambda: runtime.open_runtime(slots, **options)) as inner,
    ):
        yield Runtime(portal, inner)
