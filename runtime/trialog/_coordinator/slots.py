"""Shares the devices among trials, by priority and then in order of arrival."""

import bisect
import contextlib
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from attrs import Factory, define, frozen

from trialog._coordinator.notifier import Notifier
from trialog._coordinator.platform import Launcher
from trialog._core.config.settings import Settings
from trialog._core.slots import SingleTrialSlots, SlotSpec
from trialog._errors import ConfigError


@frozen
class SlotUse:
    """One trial that holds slots or waits for them."""

    path: Path
    priority: int
    count: int
    """How many slots: one for each rank."""


@frozen
class SlotsState:
    """A runtime's slots at one moment, as `Runtime.slots` gives them."""

    total: int | None
    """How many there are. If that depends on the machine, it is None until a trial needs one."""
    holding: tuple[SlotUse, ...]
    waiting: tuple[SlotUse, ...]
    """In the order in which they will be served."""


@define(eq=False)
class Claim:
    """One trial's request for slots. It holds them once `indices` is filled."""

    notifier: Notifier
    """Notified when the slots are granted, and when another trial begins to wait."""
    use: SlotUse
    ticket: int
    """Its place among those of its priority. A call that has to wait again keeps its place."""
    take_back: Callable[[], None]
    """Has the trial give up these slots at its next batch boundary."""
    indices: list[int] = Factory(list)
    is_leaving: bool = False
    is_idle: bool = False
    """The trial has had no call for a while, so it leaves by itself if anyone waits."""

    @property
    def count(self) -> int:
        return self.use.count


class Slots:
    """A runtime's slots: who holds them, who waits, and which device each one stands for."""

    def __init__(self, spec: SlotSpec, launcher: Launcher) -> None:
        self._single = spec if isinstance(spec, SingleTrialSlots) else None
        self._devices = None if self._single else _checked_devices(spec)
        self._count = len(self._devices) if self._devices else spec if type(spec) is int else None
        self._launcher = launcher
        self._holders: list[Claim] = []
        self._waiting: list[Claim] = []
        self._lacking = 0
        self.tickets = itertools.count(1)

    @property
    def state(self) -> SlotsState:
        """Any thread may ask."""
        holding, waiting = list(self._holders), list(self._waiting)
        uses = (tuple(claim.use for claim in each) for each in (holding, waiting))
        return SlotsState(self._count, *uses)

    def check_fits(self, settings: Settings) -> None:
        """Raise `ConfigError` for a trial that needs more slots than there are."""
        if not self._single:
            wanted = settings.resources.slots_per_trial
            self._require_room(wanted, self._count or self._launcher.cores)

    async def acquire(self, claim: Claim) -> Claim:
        """Wait for all of a trial's slots at once, so that two trials never each hold half."""
        count, notifier = claim.count, claim.notifier
        bisect.insort(self._waiting, claim, key=lambda each: (-each.use.priority, each.ticket))
        try:
            if self._single:
                self._count = count
            elif self._count is None:
                self._count = await self._launcher.count_gpus() or self._launcher.cores
            self._require_room(count, self._count)
            self._grant()
            if not claim.indices:
                for holder in self._holders:
                    holder.notifier.notify()
            while not claim.indices:
                await notifier.wait()
        except BaseException:
            self.release(claim)
            raise
        return claim

    def release(self, claim: Claim) -> None:
        (self._holders if claim.indices else self._waiting).remove(claim)
        self._grant()

    @contextlib.contextmanager
    def cluster_is_full(self, count: int) -> Iterator[None]:
        """Have idle trials give way, while a cluster has no room for `count` granted slots."""
        self._lacking += count
        for holder in self._holders:
            holder.notifier.notify()
        try:
            yield
        finally:
            self._lacking -= count

    def set_idle(self, claim: Claim, is_idle: bool) -> None:
        if is_idle != claim.is_idle:
            claim.is_idle = is_idle
            self._make_room()

    def expect_release(self, claim: Claim) -> None:
        """Count on these slots being freed soon, so that no other trial is evicted for them."""
        claim.is_leaving = True

    def is_wanted(self) -> bool:
        """Whether the waiting trials need more slots than are free or about to be."""
        kept = sum(claim.count for claim in self._holders if not claim.is_leaving)
        wanted = sum(claim.count for claim in itertools.islice(self._waiting, self._count))
        leaving = sum(claim.count for claim in self._holders if claim.is_leaving)
        return wanted > (self._count or 0) - kept or self._lacking > leaving

    async def devices(self, claim: Claim, *, began_on_cpu: bool) -> list[str]:
        """The device of each claimed slot.

        Unless devices were named, a trial that began on the CPU stays there, to keep its bits.
        """
        gpus = await self._launcher.count_gpus()
        kind = self._single.device if self._single else "auto"
        if self._devices:
            devices = [self._devices[index] for index in claim.indices]
        elif kind == "cpu" or (kind == "auto" and (began_on_cpu or not gpus)):
            devices = ["cpu"] * claim.count
        else:
            devices = [f"cuda:{i if self._single else i % gpus}" for i in claim.indices]
        for device in devices:
            if device != "cpu" and int(device.partition(":")[2]) >= gpus:
                raise ConfigError(
                    f"There is no {device}: torch sees {gpus} CUDA devices here. "
                    "Use the CPU, or check the driver and that torch is a CUDA build."
                )
        return devices

    def threads_per_slot(self) -> int:
        return self._launcher.threads_for(self._count or 1)

    def _require_room(self, wanted: int, count: int) -> None:
        if wanted > count:
            raise ConfigError(
                f"resources.slots_per_trial is {wanted}, but this runtime has only {count}. "
                "Lower it, or open the runtime with more slots."
            )

    def _grant(self) -> None:
        held = {index for claim in self._holders for index in claim.indices}
        while self._waiting and len(held) + self._waiting[0].count <= (self._count or 0):
            claim = self._waiting.pop(0)
            free = (index for index in itertools.count() if index not in held)
            claim.indices = list(itertools.islice(free, claim.count))
            held.update(claim.indices)
            self._holders.append(claim)
            claim.notifier.notify()
        self._make_room()

    def _make_room(self) -> None:
        """Take slots from lower priorities: but spare the highest and oldest that can stay."""
        staying = [each for each in self._holders if not (each.is_leaving or each.is_idle)]
        room = (self._count or 0) - sum(each.count for each in staying)
        staying.sort(key=lambda each: (each.use.priority, -each.ticket))
        for claim in self._waiting:
            lower = [each for each in staying if each.use.priority < claim.use.priority]
            if room + sum(each.count for each in lower) < claim.count:
                return
            room += sum(each.count for each in lower) - claim.count
            for each in reversed(lower):
                if each.count <= room:
                    room -= each.count
                else:
                    staying.remove(each)
                    each.is_leaving = True
                    each.take_back()


def _checked_devices(spec: SlotSpec) -> list[str] | None:
    if spec is None or (type(spec) is int and spec > 0):
        return None
    if isinstance(spec, Sequence) and not isinstance(spec, str) and spec:
        devices = ["cuda:0" if str(each) == "cuda" else str(each) for each in spec]
        if all(re.fullmatch(r"cpu|cuda:\d+", device) for device in devices):
            return devices
    raise ConfigError(
        f"slots is {spec!r:.80}. Give a count from 1, or a list such as ['cuda:0', 'cuda:1']."
    )
