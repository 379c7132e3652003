"""Runs a trial as Ray Tune expects: in iterations, each with a report and a portable checkpoint."""

import contextlib
import math
import shutil
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from attrs import frozen

from trialog._coordinator.portal import Portal
from trialog._coordinator.runtime import Coordinator
from trialog._coordinator.trial.controller import TrialController, Until
from trialog._core.config.amendments import changes
from trialog._core.config.parsing import parse_length, to_plain
from trialog._core.config.settings import Length
from trialog._core.lifecycle import Goal
from trialog._core.schedule import limit_of, resolve
from trialog._errors import ConfigError, InvalidHP, TrialFailed
from trialog._inspect.history import read
from trialog._replay.branches import fork
from trialog._store.branch import BranchOptions
from trialog._store.config import Config, ConfigLike, as_config, unchecked_values
from trialog._store.disk import Disk
from trialog._store.folder import Folder
from trialog._store.output import OutputTail
from trialog._store.views import Outcome
from trialog_wire.values import as_number

Names = str | Iterable[str] | Mapping[str, str] | None

_OWNER = "tune-trial-id"
_RESERVED_METRICS = ("done", "should_checkpoint", "status", "steps_completed", "training_iteration")
_STAND_IN_HPARAMS = {"global_batch_size": 1 << 62}
_KEEP_ONE = {"checkpoint_storage.save_trial_latest": 1, "checkpoint_storage.save_trial_best": 0}


@frozen
class SweepPlan:
    """What all the trials of a sweep share."""

    config: Config
    """The checked config, with a stand-in for its hyperparameters."""
    hyperparameters: Mapping[str, Any]
    """The config's own, unchecked: Tune's parameters may add to them or replace a search space."""
    names: Mapping[str, str] | None
    """The trial's name for each metric to report. None reports them all."""
    every: Length | None
    """The length of an iteration. None means `min_validation_period`."""

    @classmethod
    def of(cls, config: ConfigLike, metrics: Names = None, every: Until = None) -> Self:
        length = None if every is None else parse_length(every, "every")
        names = None if metrics is None else _checked_names(metrics)
        shared = as_config(config, {"hyperparameters": _STAND_IN_HPARAMS})
        given = unchecked_values(config).get("hyperparameters")
        if not isinstance(given, Mapping | None):
            as_config(config)  # This raises, since no parameter can mend a wrong type here.
        hyperparameters = to_plain({"hyperparameters": given or {}})["hyperparameters"]
        return cls(shared, hyperparameters, names, length)


class Iterations:
    """Runs one of Tune's trials, whose id is `owner`, in a folder of its own under `parent`."""

    def __init__(
        self,
        portal: Portal,
        coordinator: Coordinator,
        plan: SweepPlan,
        parameters: Mapping[str, Any],
        parent: Path,
        owner: str,
        cpus: float = 1,
    ) -> None:
        self._portal, self._coordinator, self._plan, self._owner = portal, coordinator, plan, owner
        resources = plan.config.resources
        threads = resources.threads or max(1, int(cpus) // resources.slots_per_trial)
        self._overrides: dict[str, Any] = {"hyperparameters": plan.hyperparameters}
        self._overrides |= _dotted(parameters, "hyperparameters")
        self._overrides |= _KEEP_ONE | {"resources.threads": threads}
        self._home = Path(tempfile.mkdtemp(prefix="trialog-", dir=parent))
        self._folder = Folder(Disk(), self._home / "trial")
        self._opened: TrialController | None = None
        self._closing = contextlib.ExitStack()
        self._failed = False

    def step(self) -> dict[str, Any]:
        """Run one iteration, and return its report."""
        trial, output = self._trial(), OutputTail(self._folder.worker_log)
        try:
            outcome = self._portal.call(trial.run, self._portal.call(_next_stop, trial, self._plan))
            metrics = self._metrics(outcome)
        except TrialFailed as error:
            self._failed = True
            raise TrialFailed(
                f"{error}\nIts folder is {trial.log.folder.path}.", error.failure
            ) from None
        finally:
            output.relay(last=True)
        progress = {"status": outcome.status, "steps_completed": outcome.steps_completed}
        return metrics | progress | {"done": outcome.status != "paused"}

    def save(self, target: Path) -> None:
        """Make `target` a trial folder that needs nothing outside it."""
        kept = [each.path for each in self._trial().state.checkpoints]
        source = self._folder
        target.mkdir(exist_ok=True)
        shutil.copy2(source.log, target)
        for folder in (*kept, source.path / "code", source.worker_log.parent, source.output):
            if source.disk.exists(folder):
                shutil.copytree(folder, target / folder.relative_to(source.path))
        (target / _OWNER).write_text(self._owner)

    def load(self, saved: Path) -> None:
        """Go on from what `save` wrote. If the owner or a hyperparameter differs, fork from it."""
        settings = Folder(Disk(), saved).read_state().settings
        self._close_trial()
        Disk().remove(self._folder.path)
        if not self._plan.config.resources.threads:  # Results may depend on the thread count.
            self._overrides["resources.threads"] = settings.resources.threads
        wanted = as_config(self._plan.config, self._overrides)
        differs = any(key.startswith("hyperparameters") for key in changes(settings, wanted))
        if not differs and self._owns(saved):
            shutil.copytree(saved, self._folder.path)
            return
        parent = self._home / "parent"
        shutil.copytree(saved, parent)
        try:
            options = BranchOptions(overrides={"hyperparameters": wanted.hyperparameters})
            self._portal.call(fork, self._coordinator, parent, self._folder.path, options)
        finally:
            shutil.rmtree(parent)

    def close(self) -> None:
        """Close the trial and remove its folder.

        A failed trial keeps its folder, since none of Tune's checkpoints records the failure.
        """
        self._close_trial()
        if not self._failed:
            shutil.rmtree(self._home, ignore_errors=True)

    def _trial(self) -> TrialController:
        if self._opened is None:
            arguments = self._folder.path, self._plan.config, self._overrides
            block = self._portal.enter(lambda: self._coordinator.open_trial(*arguments))
            self._opened = self._closing.enter_context(block)
        return self._opened

    def _close_trial(self) -> None:
        self._opened = None
        self._closing.close()

    def _owns(self, saved: Path) -> bool:
        return Disk().exists(saved / _OWNER) and (saved / _OWNER).read_text() == self._owner

    def _metrics(self, outcome: Outcome) -> dict[str, Any]:
        """The metrics to report after an iteration, under the names that Tune is to see."""
        found = {
            f"training/{name}": value
            for row in deque(read(self._folder.path).metrics("training"), maxlen=1)
            for name, value in row["metrics"].items()
        } | outcome.validation_metrics
        names = self._plan.names or {name: name for name in found}
        if outcome.status in ("paused", "completed"):
            if unknown := [name for name in names.values() if name not in found]:
                raise ConfigError(
                    f"metrics names {unknown[0]!r}, which the trial does not report. "
                    f"It has: {', '.join(found) or 'none'}."
                )
        elif not self._plan.names and not outcome.validation_metrics:
            # A report that lacks Tune's metric ends the whole sweep. An error ends only the trial.
            if metric := self._plan.config.searcher.metric:
                names = {**names, metric: metric}
            elif failure := self._trial().state.failure:
                raise TrialFailed(f"The trial is {outcome.status}: {failure.message}", failure)
        if outcome.status in ("out_of_memory", "invalid_hp"):
            found = {}  # Report NaN, so that the trial's earlier results cannot win the sweep.
        numbers = {name: as_number(value) for name, value in found.items()}
        found |= {name: number for name, number in numbers.items() if number is not None}
        return {reported: found.get(name, math.nan) for reported, name in names.items()}


async def _next_stop(trial: TrialController, plan: SweepPlan) -> int | None:
    """The batch count at which this iteration ends. None is `max_length`."""
    if trial.log.state.shape is None and not trial.log.state.has_ended:
        with contextlib.suppress(TrialFailed, InvalidHP):  # `run` reports the error afterwards.
            await trial.pursue(Goal.PREPARE)
    state = trial.log.state
    if state.has_ended:
        return None
    done, settings = state.steps_completed, state.settings
    stride = resolve(state, plan.every or settings.min_validation_period, after=done)
    end = limit_of(state)
    return min(done + stride, end) if stride and end else None


def _dotted(values: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """Flatten nested dicts into overrides with dotted keys."""
    for name, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from _dotted(value, f"{prefix}.{name}")
        else:
            yield f"{prefix}.{name}", value


def _checked_names(metrics: Any) -> dict[str, str]:
    listed = [metrics] if isinstance(metrics, str) or not isinstance(metrics, Iterable) else metrics
    pairs = list(listed.items()) if isinstance(listed, Mapping) else [(n, n) for n in listed]
    if not pairs or not all(isinstance(name, str) for pair in pairs for name in pair):
        raise ConfigError(
            f"metrics is {metrics!r:.80}. Give a name, a list of names, or a dict from the name "
            "to report to the trial's name."
        )
    for reported, name in pairs:
        if reported in _RESERVED_METRICS:
            raise ConfigError(
                f"Every report has a {reported!r} of its own. "
                f"Rename the metric, as in metrics={{'my_{reported}': {name!r}}}."
            )
    return dict(pairs)
