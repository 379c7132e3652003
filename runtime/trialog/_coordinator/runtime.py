"""The runtime: slots and a launcher, shared by the trials that are open."""

import contextlib
import functools
import importlib.util
import resource
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import trio

from trialog._coordinator.calls import Calls
from trialog._coordinator.incarnation import Manner
from trialog._coordinator.injection import Injector
from trialog._coordinator.journal import Journal
from trialog._coordinator.ledger import Ledger
from trialog._coordinator.local import LocalLauncher
from trialog._coordinator.slots import Slots
from trialog._coordinator.spawning import Spawned
from trialog._coordinator.supervisor import Supervisor
from trialog._coordinator.trial import Trial
from trialog._coordinator.world import World
from trialog._core.faults import Faults, as_plan
from trialog._core.placement import SlotSpec
from trialog._core.state import State
from trialog._errors import ConfigError, TrialLocked, TrialogError
from trialog._store.branch import At, Branching, is_forked, write_branch
from trialog._store.config import ConfigLike, StrPath, as_config
from trialog._store.disk import writing
from trialog._store.folder import Folder
from trialog._store.log import LogWriter
from trialog._store.opening import Opener, Opening
from trialog._store.output import fill_closed_descriptors

if TYPE_CHECKING:
    from trialog._coordinator.ray.launcher import RayLauncher

T = TypeVar("T")

_OPENED_AT_ONCE = 4


class Runtime:
    """Get one from `open_runtime`."""

    def __init__(self, world: World, slots: SlotSpec) -> None:
        self._world = world
        self._slots = Slots(slots, world.launcher)
        self._opener = Opener(world.scanner, world.now, world.new_id, self._slots.check_fits)
        self._opening = trio.Semaphore(_OPENED_AT_ONCE)
        self._trials: dict[Trial, None] = {}
        self._journal: Journal | None = None
        self._closed = False

    @property
    def records(self) -> Mapping[str, Any]:
        """What `record` has kept, in the order in which it was first recorded."""
        return self._journal.durable() if self._journal else {}

    def open_trial(
        self,
        path: StrPath,
        config: ConfigLike | None = None,
        *,
        overrides: Mapping[str, Any] | None = None,
        retry: bool = False,
        current_code: bool = False,
        faults: Faults = None,
    ) -> contextlib.AbstractAsyncContextManager[Trial]:
        """Create the trial in `path`, or resume it. Leaving the block pauses it.

        To resume, `config` is optional. `overrides` changes dotted keys of it, or of the recorded
        one. `retry` lets a failed trial run again. `current_code` records the code anew.
        `faults` is a `testing.FaultPlan`.
        """
        if config is None:
            opening = Opening(None, overrides or {}, retry, current_code)
        else:
            opening = Opening(as_config(config, overrides), {}, retry, current_code)
        return self._open(path, opening, Manner(faults=as_plan(faults)))

    async def fork(
        self,
        source: StrPath,
        target: StrPath,
        at: At = None,
        *,
        overrides: Mapping[str, Any] | None = None,
        current_code: bool = False,
    ) -> None:
        """Make a trial in `target` from the state of `source` after `at` batches.

        If `target` is already that fork, nothing happens. `source` may be running.
        """
        self._require_open()
        parent, child = self._folder(source), self._folder(target)
        how = Branching(at, overrides or {}, current_code)
        if await self._world.offload(lambda: is_forked(parent, child, how)):
            return
        draft = self._folder(child.path.with_name(f".{child.path.name}.fork"))
        try:
            async with self._branch(parent, draft, how) as trial:
                await trial.pause()
            with trio.CancelScope(shield=True):
                await self._world.offload(lambda: child.disk.publish(draft.path, child.path))
        except BaseException as error:
            if not isinstance(error, TrialLocked):  # Or else the draft is somebody else's.
                await self._remove(draft.path)
            raise

    async def record(self, key: str, value: T) -> T:
        """Keep a decision in the journal. The first value for a key wins, and is returned."""
        await trio.lowlevel.checkpoint_if_cancelled()
        self._require_open()
        if self._journal is None:
            raise ConfigError("This runtime has no journal. Give open_runtime a journal=PATH.")
        kept: T = await self._journal.record(key, value)
        return kept

    def _open(
        self, path: StrPath, opening: Opening, manner: Manner
    ) -> contextlib.AbstractAsyncContextManager[Trial]:
        folder = self._folder(path)
        return self._hold(folder, functools.partial(self._opener.open, folder, opening), manner)

    @contextlib.asynccontextmanager
    async def _rebuild(self, path: StrPath, at: At) -> AsyncIterator[Path]:
        """Yield a checkpoint of a trial after `at` batches, leaving its folder as it is."""
        async with self._scratch("trialog-") as scratch:
            folder, how = self._folder(scratch), Branching(at, temporary=True)
            async with self._branch(self._folder(path), folder, how) as trial:
                saved = await trial._calls.call(trial._supervisor.save)
            yield folder.checkpoint(saved.uuid)

    @contextlib.asynccontextmanager
    async def _scratch(self, prefix: str) -> AsyncIterator[Path]:
        """A temporary folder. It may hold checkpoints, so it is removed off the event loop."""
        with writing("the temporary folder"):
            path = Path(tempfile.mkdtemp(prefix=prefix))
        try:
            yield path
        finally:
            await self._remove(path)

    async def _remove(self, path: Path) -> None:
        with trio.CancelScope(shield=True), contextlib.suppress(TrialogError):
            await self._world.offload(lambda: self._world.disk.remove(path))

    def _branch(
        self, source: Folder, target: Folder, how: Branching
    ) -> contextlib.AbstractAsyncContextManager[Trial]:
        write = functools.partial(write_branch, self._opener, source, target, how)
        return self._made_by(write, target, Manner(rehearsal=True, refuse_divergence=True))

    def _made_by(
        self, write: Callable[[], None], target: Folder, manner: Manner
    ) -> contextlib.AbstractAsyncContextManager[Trial]:
        def write_log() -> bool:
            write()
            return True

        create = functools.partial(self._opener.create, target, write_log, Opening())
        return self._hold(target, create, manner)

    @contextlib.asynccontextmanager
    async def _hold(
        self, folder: Folder, open_log: Callable[[], tuple[LogWriter, State]], manner: Manner
    ) -> AsyncIterator[Trial]:
        async with self._opening:
            self._require_open()
            with trio.CancelScope(shield=True):
                writer, state = await self._world.offload(open_log)
            writer.rest(keep_lock=self._may_keep_lock())
            trial = self._assemble(folder, writer, state, manner)
            self._trials[trial] = None
            self._world.nursery.start_soon(trial._calls.serve)
        try:
            yield trial
        except BaseException as error:
            if not isinstance(error, Exception):  # Cancelled or interrupted: do not linger.
                trial.preempt()
            with contextlib.suppress(TrialogError):
                await self._close_trial(trial)
            raise
        await self._close_trial(trial)

    def _assemble(self, folder: Folder, writer: LogWriter, state: State, manner: Manner) -> Trial:
        def trial_on(world: World, ledger: Ledger) -> Trial:
            supervisor = Supervisor(world, self._slots, ledger, manner)
            calls = Calls(supervisor, ledger, self._slots, self._may_keep_lock)
            return Trial(self._world, ledger, supervisor, calls)

        if not manner.faults:
            return trial_on(self._world, Ledger(self._world, folder, writer, state))
        injector = Injector(self._world, folder, writer, state, manner.faults)
        trial = trial_on(injector.world, injector)
        injector.preempt = trial.preempt
        return trial

    async def _close_trial(self, trial: Trial) -> None:
        with trio.CancelScope(shield=True):
            try:
                await trial._calls.close()
            finally:
                self._trials.pop(trial, None)

    async def _close(self) -> None:
        self._closed = True
        if self._opening.value < _OPENED_AT_ONCE:  # Wait for those that are being opened.
            for _ in range(_OPENED_AT_ONCE):
                await self._opening.acquire()
            for _ in range(_OPENED_AT_ONCE):
                self._opening.release()
        for trial in list(self._trials):
            trial.preempt()
        for trial in list(self._trials):
            with contextlib.suppress(TrialogError):
                await self._close_trial(trial)
        if self._journal:
            await self._journal.close()

    @contextlib.asynccontextmanager
    async def _serve(self, journal: StrPath | None) -> AsyncIterator["Runtime"]:
        try:
            if journal is not None:
                path = Path(journal).resolve()
                self._journal = await self._world.offload(lambda: Journal(self._world, path))
            yield self
        finally:
            with trio.CancelScope(shield=True):
                await self._close()

    def _require_open(self) -> None:
        if self._closed:
            raise TrialogError("This runtime is closed. Use it inside its open_runtime block.")

    def _folder(self, path: StrPath) -> Folder:
        try:
            return Folder(self._world.disk, Path(path).resolve())
        except (TypeError, ValueError):
            raise ConfigError(f"{path!r:.80} is not a path. Name a trial's folder.") from None

    def _may_keep_lock(self) -> bool:
        """Each lock takes a descriptor, so in a crowd, trials that wait do without."""
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return limit == resource.RLIM_INFINITY or len(self._trials) < limit // 2


@contextlib.asynccontextmanager
async def services() -> AsyncIterator[trio.Nursery]:
    """A nursery that the host's cancellation does not reach, and that wraps none of its errors."""
    stop, error = trio.CancelScope(shield=True), None

    async def hold(task_status: trio.TaskStatus[trio.Nursery]) -> None:
        with stop:
            async with trio.open_nursery() as inner:
                task_status.started(inner)
                await trio.sleep_forever()

    async with trio.open_nursery() as outer:
        try:
            with trio.CancelScope(shield=True):
                inner = await outer.start(hold)
            yield inner
        except BaseException as caught:
            error = caught
        finally:
            stop.cancel()
    if error:
        raise error


def open_runtime(
    slots: SlotSpec = None,
    *,
    journal: StrPath | None = None,
    launcher: Literal["local", "ray"] = "local",
) -> contextlib.AbstractAsyncContextManager[Runtime]:
    """Run trials under trio.

    `slots` is how many workers run at once: a count, or devices such as `["cuda:0", "cuda:1"]`.
    By default there is one for every GPU, or else one for every core. `journal` is a file in
    which `record` keeps a scheduler's decisions. With `launcher="ray"` the slots are a cluster's.
    """
    return real_runtime(slots, journal, launcher)


@contextlib.asynccontextmanager
async def real_runtime(
    slots: SlotSpec,
    journal: StrPath | None = None,
    launcher: str = "local",
    *,
    inherited: Sequence[int] = (),
    early: Spawned | None = None,
    **seams: Any,
) -> AsyncIterator[Runtime]:
    """`inherited` and `early` are for the local launcher. `seams` replace parts of the `World`."""
    if launcher not in ("local", "ray"):
        raise ConfigError(f"launcher is {launcher!r:.60}. Use local or ray.")
    fill_closed_descriptors()
    with contextlib.ExitStack() as afterwards:
        async with services() as nursery, contextlib.AsyncExitStack() as stack:
            chosen = (
                await stack.enter_async_context(_on_ray(nursery))
                if launcher == "ray"
                else LocalLauncher(nursery, inherited, early)
            )
            afterwards.callback(chosen.close)
            runtime = Runtime(World(chosen, nursery, **seams), slots)
            if not isinstance(chosen, LocalLauncher):
                chosen.lacking = runtime._slots.lacking
            async with runtime._serve(journal):
                yield runtime


def _on_ray(nursery: trio.Nursery) -> contextlib.AbstractAsyncContextManager["RayLauncher"]:
    if importlib.util.find_spec("ray") is None:
        raise ConfigError("The Ray launcher needs Ray. Install it: pip install 'trialog[ray]'.")
    from trialog._coordinator.ray.launcher import open_launcher

    return open_launcher(nursery)
