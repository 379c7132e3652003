"""How another process learns who runs a trial, and asks that coordinator for something.

A request is a file in the trial's folder. So it works from any machine, and only for those who may
write there.
"""

import contextlib
import json
import os
import re
import secrets
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, get_args

from attrs import Factory, asdict, field, frozen

from trialog._core.progress import Phase, Progress
from trialog._store.disk import Disk

Verb = Literal["pause", "stop", "checkpoint"]

PRESENCE = "live.json"

_NOTE = re.compile(rf"(request|answer)-({'|'.join(get_args(Verb))})-(\w+)-(\w+)(\.new)?", re.ASCII)


class Notes(Protocol):
    """Small files at the top of a trial's folder. They need not be durable."""

    def names(self) -> list[str]: ...
    def get(self, name: str) -> bytes | None: ...
    def put(self, name: str, data: bytes) -> None: ...
    def remove(self, name: str) -> None: ...


@frozen
class FolderNotes:
    """The `Notes` of a local folder."""

    _disk: Disk
    _folder: Path

    def names(self) -> list[str]:
        return self._disk.names(self._folder)

    def get(self, name: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return self._disk.read(self._folder / name)
        return None

    def put(self, name: str, data: bytes) -> None:
        self._disk.remove(draft := self._folder / f"{name}.new")
        with contextlib.closing(self._disk.open(draft, write=True)) as file:
            file.append(data)
        self._disk.rename(draft, self._folder / name)

    def remove(self, name: str) -> None:
        self._disk.remove(self._folder / name)


@frozen
class Presence:
    """The coordinator that has a trial open."""

    pid: int = Factory(os.getpid)
    host: str = Factory(socket.gethostname)
    token: str = Factory(lambda: secrets.token_hex(8))
    """Names this opening of the trial, so that no later one takes a request that was for it."""
    progress: Progress | None = None
    time: float = field(default=0.0, eq=False)
    """When it was announced."""


class Request(NamedTuple):
    """A request for the coordinator whose token is `to`."""

    verb: str
    to: str
    number: str

    def name(self, kind: str = "request") -> str:
        return f"{kind}-{self.verb}-{self.to}-{self.number}"


class Mailbox:
    """Both sides of the exchange, over one trial's notes. Every call blocks."""

    def __init__(self, notes: Notes) -> None:
        self._notes = notes

    def announce(self, presence: Presence) -> None:
        self._notes.put(PRESENCE, json.dumps(asdict(presence) | {"time": time.time()}).encode())

    def withdraw(self, presence: Presence) -> None:
        if (current := self.presence()) and current.token == presence.token:
            self._notes.remove(PRESENCE)

    def presence(self) -> Presence | None:
        """The latest announcement. It is left behind by a coordinator that is killed."""
        with contextlib.suppress(ValueError, KeyError, TypeError):
            it = json.loads(self._notes.get(PRESENCE) or b"")
            progress = it["progress"] and _progress(it["progress"])
            if re.fullmatch(r"[0-9a-f]+", it["token"]):
                return Presence(
                    int(it["pid"]), str(it["host"]), it["token"], progress, float(it["time"])
                )
        return None

    def sweep(self) -> None:
        """Remove what was left for earlier coordinators."""
        for name in filter(_NOTE.fullmatch, self._notes.names()):
            self._notes.remove(name)

    def requests(self, token: str) -> Iterator[Request]:
        for found in filter(None, map(_NOTE.fullmatch, self._notes.names())):
            if (found[1], found[3], found[5]) == ("request", token, None):
                yield Request(found[2], token, found[4])

    def answer(self, request: Request, answer: dict[str, Any]) -> None:
        self._notes.put(request.name("answer"), json.dumps(answer).encode())
        self._notes.remove(request.name())

    @contextlib.contextmanager
    def asking(self, verb: Verb, presence: Presence) -> Iterator[Request]:
        """Post a request. Leaving the block takes it back, if it is not yet under way."""
        request = Request(verb, presence.token, secrets.token_hex(8))
        self._notes.put(request.name(), b"")
        try:
            yield request
        finally:
            with contextlib.suppress(OSError):
                for kind in ("request", "answer"):
                    self._notes.remove(request.name(kind))

    def answer_to(self, request: Request) -> dict[str, Any] | None:
        answer: dict[str, Any] | None = json.loads(
            self._notes.get(request.name("answer")) or "null"
        )
        return answer


def is_note(name: str) -> bool:
    return name.startswith(PRESENCE) or bool(_NOTE.fullmatch(name))


def _progress(fields: dict[str, Any]) -> Progress:
    def number(name: str, kind: type) -> Any:
        return None if fields[name] is None else kind(fields[name])

    if fields["phase"] not in get_args(Phase):
        raise ValueError
    rest = number("total", int), number("rate", float), number("seconds_left", float)
    return Progress(fields["phase"], int(fields["batches"]), *rest)
