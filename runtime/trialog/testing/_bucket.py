"""An object store in memory, whose requests may be refused, lose their answer, or arrive late."""

import random
from collections.abc import Callable, Sequence
from typing import TypeVar

from attrs import Factory, define

from trialog._store.bucket.client import Refused, Unavailable
from trialog._store.bucket.requests import Cloud
from trialog._store.urls import Url

T = TypeVar("T")

CACHE = "/simulated/cache"

_LATE_SHARE = 0.15
"""The chance, at each request, that one of the delayed requests arrives."""


@define(eq=False)
class MemoryStore:
    """All the buckets of a simulation. They outlast its machine."""

    rng: random.Random
    objects: dict[str, bytes] = Factory(dict)
    fault_rate: float = 0.0
    refusals: int = 0
    """The store is down for this many more requests."""
    _delayed: list[Callable[[], object]] = Factory(list)

    def cloud(self, now: Callable[[], float], before_request: Callable[[], bool]) -> Cloud:
        """The store as one process sees it. `before_request` says whether that is still alive."""

        def connect(url: Url) -> _Client:
            return _Client(self, f"{url.scheme}/{url.bucket}/", before_request)

        return Cloud(connect, now, lambda _: None, self.rng, {"TRIALOG_CACHE": CACHE}, at_once=1)

    def serve(self, request: Callable[[], T]) -> T:
        rng = self.rng
        if self._delayed and rng.random() < _LATE_SHARE:
            self._delayed.pop(rng.randrange(len(self._delayed)))()
        if self.refusals:
            self.refusals -= 1
            raise Unavailable("it answers 503")
        if not self.fault_rate or rng.random() >= self.fault_rate:
            return request()
        match rng.choice(("refused", "answer lost", "delayed")):
            case "answer lost":
                request()
            case "delayed":
                self._delayed.append(request)
        raise Unavailable("it does not answer")


@define
class _Client:
    _store: MemoryStore
    _bucket: str
    _before_request: Callable[[], bool]

    def get(self, key: str) -> bytes | None:
        return self._ask(lambda: self._store.objects.get(self._bucket + key))

    def put(self, key: str, data: bytes) -> None:
        self._ask(lambda: self._store.objects.update({self._bucket + key: data}))

    def create(self, key: str, data: bytes) -> bool:
        def create() -> bool:
            is_absent = self._bucket + key not in self._store.objects
            self._store.objects.setdefault(self._bucket + key, data)
            return is_absent

        return self._ask(create)

    def keys(self, prefix: str, after: str | None) -> list[str]:
        def keys() -> list[str]:
            found = (it for it in self._store.objects if it.startswith(self._bucket + prefix))
            return [key for it in found if (key := it.removeprefix(self._bucket)) > (after or "")]

        return self._ask(keys)

    def children(self, prefix: str) -> list[str]:
        return [prefix + key[len(prefix) :].partition("/")[0] for key in self.keys(prefix, None)]

    def delete(self, keys: Sequence[str]) -> None:
        self._ask(lambda: [self._store.objects.pop(self._bucket + key, None) for key in keys])

    def _ask(self, request: Callable[[], T]) -> T:
        if not self._before_request():
            raise Refused("this process has died")
        return self._store.serve(request)
