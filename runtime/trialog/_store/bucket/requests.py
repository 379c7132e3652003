"""The objects under one URL, with requests that are tried again and can run side by side."""

import copy
import logging
import math
import os
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Self, TypeVar

from attrs import Factory, frozen

from trialog._errors import ConfigError, StorageError
from trialog._store.bucket.client import Client, Refused, Unavailable, connect
from trialog._store.urls import Url

T = TypeVar("T")
U = TypeVar("U")

PROBE = "probe"

_PATIENCE = 300.0
_PATIENCE_AT_FIRST = 5.0
"""An endpoint that has never answered is more often mistyped than down."""
_WARN_AFTER = 5.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
_LONGEST_TRY = 60.0
"""A try that took longer did so because the process was stopped, which is no outage."""

_log = logging.getLogger("trialog")


class Outage(StorageError):
    """A bucket has been unavailable for too long. `cause` says how, in a few words."""

    cause = ""


@frozen
class Cloud:
    """All that the code for buckets uses of the world, besides the disk."""

    connect: Callable[[Url], Client] = connect
    now: Callable[[], float] = time.time
    sleep: Callable[[float], None] = time.sleep
    rng: random.Random = Factory(random.SystemRandom)
    variables: Mapping[str, str] = os.environ
    at_once: int = 8
    """How many requests of one transfer are under way at a time."""

    def number(self, name: str, default: float, unit: str) -> float:
        """The value of an environment variable that holds a number."""
        try:
            if 0 <= (value := float(self.variables.get(name) or default)) < math.inf:
                return value
        except ValueError:
            pass
        raise ConfigError(f"{name} is {self.variables[name]!r:.40}. Give a number of {unit}.")


class Bucket:
    """Takes names that are relative to `url`. Every call blocks, and is safe in any thread.

    A request that fails is tried again for `patience` seconds, and then raises `StorageError`.
    """

    def __init__(self, cloud: Cloud, url: Url) -> None:
        self.cloud, self.url = cloud, url
        self.patience = cloud.number("TRIALOG_BUCKET_PATIENCE", _PATIENCE, "seconds")
        self.before_try: Callable[[], None] = lambda: None
        self.is_known = False
        """Whether the bucket has ever answered, so that its name and credentials are right."""
        self._client = cloud.connect(url)
        self._prefix = url.prefix
        self._is_down = threading.Event()  # Its hurried twins share this, so one outage warns once.

    def hurried(self, patience: float) -> Self:
        """The same bucket, for work that had better fail than wait."""
        twin = copy.copy(self)
        twin.patience = min(patience, self.patience)
        return twin

    def get(self, name: str) -> bytes | None:
        return self._ask(lambda: self._client.get(self._prefix + name))

    def put(self, name: str, data: bytes) -> None:
        self._ask(lambda: self._client.put(self._prefix + name, data))

    def create(self, name: str, data: bytes) -> bool:
        """Put an object if it is absent. False means that it exists, perhaps from a lost try."""
        return self._ask(lambda: self._client.create(self._prefix + name, data))

    def win(self, name: str, data: bytes) -> bool:
        """As `create`, but False only if the object is another's. `data` must be unique."""
        return self.create(name, data) or self.get(name) == data

    def names(self, folder: str, after: str | None = None) -> list[str]:
        """The sorted names at any depth under `folder`, relative to it, that follow `after`."""
        prefix = f"{self._prefix}{folder}/"
        keys = self._ask(lambda: self._client.keys(prefix, after and prefix + after))
        return sorted(key.removeprefix(prefix) for key in keys if key.startswith(prefix))

    def children(self) -> list[str]:
        """The sorted names directly under the URL."""
        keys = self._ask(lambda: self._client.children(self._prefix))
        return sorted({key.rpartition("/")[2] for key in keys if f"{key}/" != self._prefix})

    def delete(self, names: Sequence[str]) -> None:
        if names:
            self._ask(lambda: self._client.delete([self._prefix + each for each in names]))

    def require_put_if_absent(self) -> None:
        """Raise `ConfigError` if the store lets an object be created twice."""
        if self.create(PROBE, b"1") and self.create(PROBE, b"2"):
            self.delete([PROBE])
            raise ConfigError(
                f"The store of {self.url} ignores put-if-absent, so nothing would keep out a "
                "second writer. Use a store that honours it, or a newer version of this one."
            )

    def each(self, work: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
        """As `map`, with a few items worked on ahead, so that memory stays bounded."""
        if self.cloud.at_once == 1:
            yield from map(work, items)
            return
        running: deque[Future[U]] = deque()
        for item in items:
            running.append(_in_thread(work, item))
            if len(running) >= self.cloud.at_once:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()

    def _ask(self, request: Callable[[], T]) -> T:
        cloud, spent, pause = self.cloud, 0.0, _FIRST_PAUSE
        while True:
            self.before_try()
            began = cloud.now()
            try:
                result = request()
            except Refused as refusal:
                kind = StorageError if self.is_known else ConfigError
                raise kind(f"Cannot use {self.url}: {refusal}.") from None
            except Unavailable as failure:
                spent += min(max(cloud.now() - began, 0), _LONGEST_TRY)
                self._give_up_if_due(failure, spent)
                if _WARN_AFTER <= spent < self.patience / 2 and not self._is_down.is_set():
                    self._is_down.set()
                    text = "%s is unavailable: %s. Trying again for up to %g s."
                    _log.warning(text, self.url, failure, self.patience)
            else:
                self.is_known = True
                if self._is_down.is_set():
                    self._is_down.clear()
                    _log.warning("%s answers again.", self.url)
                return result
            cloud.sleep(pause * cloud.rng.uniform(0.5, 1.5))
            spent, pause = spent + pause, min(2 * pause, _LONGEST_PAUSE)

    def _give_up_if_due(self, failure: Unavailable, spent: float) -> None:
        self.is_known |= failure.was_reached
        if not self.is_known and spent >= min(_PATIENCE_AT_FIRST, self.patience):
            raise StorageError(
                f"Cannot reach {self.url}: {failure}. Check the endpoint, the credentials and the "
                "network."
            ) from None
        if spent >= self.patience:
            outage = Outage(
                f"{self.url} has been unavailable for over {self.patience:g} s: {failure}. What it "
                "accepted before is safe. Run the same command again once it is back."
            )
            outage.cause = str(failure)
            raise outage from None


def _in_thread(work: Callable[[T], U], item: T) -> Future[U]:
    """Work in a daemon thread. An executor's threads would hold up an exit during an outage."""
    future: Future[U] = Future()

    def run() -> None:
        try:
            future.set_result(work(item))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
