"""Sharing the devices among trials, first come first served."""

import os
import re
from collections import deque
from collections.abc import Sequence

from attrs import define

from trialog._coordinator.bell import Bell
from trialog._coordinator.world import Launcher
from trialog._core.settings import Settings
from trialog._errors import ConfigError

SlotSpec = int | Sequence[str] | None


@define(eq=False)
class Claim:
    bell: Bell
    """Rung when the slot is granted, and when another trial begins to wait."""
    index: int | None = None
    giving_way: bool = False


class Slots:
    def __init__(self, spec: SlotSpec, launcher: Launcher) -> None:
        self._devices = _checked_devices(spec)
        self._count = spec if spec is None or isinstance(spec, int) else len(spec)
        self._launcher = launcher
        self._held: dict[int, Claim] = {}
        self._waiting: deque[Claim] = deque()

    def check_fits(self, settings: Settings) -> None:
        if (wanted := settings.resources.slots_per_trial) > 1:
            raise ConfigError(
                f"resources.slots_per_trial is {wanted}, but a trial runs on one slot: trialog "
                "has no data-parallel training. Set it to 1."
            )

    async def acquire(self, bell: Bell) -> Claim:
        claim = Claim(bell)
        self._waiting.append(claim)
        try:
            if self._count is None:
                self._count = await self._launcher.count_gpus() or _cores()
            self._grant()
            for holder in self._held.values():
                holder.bell.ring()
            while claim.index is None:
                await bell.wait()
        except BaseException:
            self.release(claim)
            raise
        return claim

    def release(self, claim: Claim) -> None:
        if claim.index is None:
            self._waiting.remove(claim)
        else:
            del self._held[claim.index]
        self._grant()

    def is_wanted(self) -> bool:
        """Whether more trials wait than are already giving way."""
        return len(self._waiting) > sum(claim.giving_way for claim in self._held.values())

    async def device(self, claim: Claim, *, began_on_cpu: bool) -> str:
        """Unless devices were named, a trial that began on the CPU stays there, with its bits."""
        assert claim.index is not None, "the claim was granted"
        gpus = await self._launcher.count_gpus()
        if self._devices is None:
            return f"cuda:{claim.index % gpus}" if gpus and not began_on_cpu else "cpu"
        device = self._devices[claim.index]
        if device != "cpu" and int(device.partition(":")[2]) >= gpus:
            raise ConfigError(
                f"There is no {device}: torch sees {gpus} CUDA devices here. "
                "Use the CPU, or check the driver and that torch is a CUDA build."
            )
        return device

    def share_of_cores(self) -> int:
        return max(1, _cores() // (self._count or 1))

    def _grant(self) -> None:
        while self._waiting and len(self._held) < (self._count or 0):
            claim = self._waiting.popleft()
            claim.index = next(i for i in range(len(self._held) + 1) if i not in self._held)
            self._held[claim.index] = claim
            claim.bell.ring()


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


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
