"""Publishes each open trial's progress for other processes, and carries out their requests."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import trio
from attrs import Factory, define, evolve

from trialog._coordinator.notifier import Notifier
from trialog._coordinator.platform import Platform
from trialog._coordinator.trial.controller import TrialController
from trialog._errors import TrialogError
from trialog._store.mailbox import Mailbox, Presence, Request

_SECONDS = 0.25
_SECONDS_A_TRIAL = 0.001
"""With very many trials, rounds come more rarely, so that they take the same share of the time."""
_LAGS_A_ROUND = 5


@define(eq=False)
class _Served:
    trial: TrialController
    mailbox: Mailbox
    presence: Presence
    under_way: set[Request] = Factory(set)
    taken: set[Request] = Factory(set)
    is_polled: bool = False


class Desk:
    """One task polls all the trials in folders, and another those in buckets, which may be slow."""

    def __init__(self, platform: Platform) -> None:
        self._platform = platform
        self._by_lag: dict[float, dict[TrialController, _Served]] = {}
        self._changed = Notifier()

    def announce(self, mailbox: Mailbox) -> Presence:
        """Say who has just opened a trial. This blocks."""
        presence = Presence()
        with _whatever_the_storage():
            mailbox.sweep()
            mailbox.announce(presence)
        return presence

    def add(self, trial: TrialController, presence: Presence) -> None:
        folder = trial.log.folder
        if folder.lag not in self._by_lag:
            self._by_lag[folder.lag] = {}
            self._platform.nursery.start_soon(self._poll, folder.lag)
        self._by_lag[folder.lag][trial] = _Served(trial, folder.mailbox(), presence)

    async def remove(self, trial: TrialController) -> None:
        """Finish the answers of a trial whose last call has ended, before its lock goes."""
        if served := self._by_lag.get(trial.log.folder.lag, {}).pop(trial, None):
            while served.under_way or served.is_polled:
                await self._changed.wait()
            await self._on_storage(functools.partial(served.mailbox.withdraw, served.presence))

    @trio.lowlevel.enable_ki_protection
    async def _poll(self, lag: float) -> None:
        group = self._by_lag[lag]
        while group:
            await trio.sleep(max(_SECONDS, _SECONDS_A_TRIAL * len(group), _LAGS_A_ROUND * lag))
            news = {
                each: evolve(each.presence, progress=each.trial.progress)
                for each in group.values()
                if each.trial.log.is_writable
            }
            for served in news:
                served.is_polled = True
            for served, request in await self._platform.in_thread(functools.partial(_round, news)):
                if request not in served.taken and served.trial in group:
                    served.taken.add(request)
                    served.under_way.add(request)
                    self._platform.nursery.start_soon(self._carry_out, served, request)
            for served in news:
                served.is_polled = False
            self._changed.notify()
        del self._by_lag[lag]

    @trio.lowlevel.enable_ki_protection
    async def _carry_out(self, served: _Served, request: Request) -> None:
        trial, answer = served.trial, dict[str, Any]()
        try:
            if request.verb == "checkpoint":
                saved = await trial.checkpoint(now=True)
                answer = {"uuid": saved.uuid, "batches": saved.steps_completed}
            else:
                await (trial.stop(now=True) if request.verb == "stop" else trial.pause_now())
                answer = {"status": trial.state.status, "batches": trial.state.steps_completed}
        except TrialogError as error:
            answer = {"error": str(error)}
        await self._on_storage(functools.partial(served.mailbox.answer, request, answer))
        served.under_way.remove(request)
        self._changed.notify()

    async def _on_storage(self, work: Callable[[], None]) -> None:
        with _whatever_the_storage():
            await self._platform.in_thread(work)


def _round(news: dict[_Served, Presence]) -> list[tuple[_Served, Request]]:
    requests = []
    for served, presence in news.items():
        with _whatever_the_storage():
            requests += [(served, each) for each in served.mailbox.requests(presence.token)]
            if presence != served.presence or served.trial.log.folder.lag:
                served.mailbox.announce(presence)
                served.presence = presence
    return requests


def _whatever_the_storage() -> contextlib.AbstractContextManager[None]:
    """No trial fails for want of these files. Its log meets the same storage, and reports it."""
    return contextlib.suppress(OSError, TrialogError)
