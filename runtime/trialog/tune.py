"""Lets Ray Tune schedule trialog trials. It needs the extra `ray`."""

import contextlib
from pathlib import Path
from typing import Any, ClassVar

try:
    from ray import tune
    from ray.tune.result import SHOULD_CHECKPOINT
except ImportError as error:
    raise ImportError(
        f"trialog.tune needs Ray Tune ({error}). Install it with: pip install 'trialog[ray]'"
    ) from error

from trialog._coordinator.portal import Portal
from trialog._coordinator.runtime import open_coordinator
from trialog._coordinator.trial.controller import Until
from trialog._core.slots import SingleTrialSlots
from trialog._store.config import ConfigLike
from trialog._tune_iterations import Iterations, Names, SweepPlan

__all__ = ["trainable"]


def trainable(
    config: ConfigLike, *, metrics: Names = None, every: Until = None
) -> type[tune.Trainable]:
    """A `Trainable` that runs `config`, with Tune's parameters as hyperparameters.

    The hyperparameters are checked in each trial, once Tune's parameters are among them. The rest
    of the config is checked here.

    An iteration runs to the next validation, or for the length `every`, and ends with a report
    and a checkpoint. `metrics` chooses what is reported: a name, a list of names, or a dict from
    the name to report to the trial's name. By default it is all of them.
    """

    class Trialog(_Trainable):
        _plan = SweepPlan.of(config, metrics, every)

    return Trialog


class _Trainable(tune.Trainable):
    """Adapts `Iterations` to Tune's interface. `trainable` makes a subclass that has a plan."""

    _plan: ClassVar[SweepPlan]

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        resources = cls._plan.config.resources
        cpus = resources.slots_per_trial * (resources.threads or 1)
        return tune.PlacementGroupFactory([{"CPU": cpus}])

    def setup(self, config: dict[str, Any]) -> None:
        # Ray leaves every GPU visible to an actor that has asked for none.
        device = "cuda" if self._granted("GPU") else "cpu"
        self._closing = contextlib.ExitStack()
        self._portal = self._closing.enter_context(contextlib.closing(Portal()))
        block = self._portal.enter(lambda: open_coordinator(SingleTrialSlots(device)))
        self._coordinator = self._closing.enter_context(block)
        self._begin(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._iterations.close()
        self._begin(new_config)
        return True

    def step(self) -> dict[str, Any]:
        return self._iterations.step() | {SHOULD_CHECKPOINT: True}

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        self._iterations.save(Path(checkpoint_dir))

    def load_checkpoint(self, checkpoint: Any) -> None:
        self._iterations.load(Path(checkpoint))

    def cleanup(self) -> None:
        with self._closing:
            self._iterations.close()

    def _begin(self, parameters: dict[str, Any]) -> None:
        folder, cpus = Path(self.logdir), self._granted("CPU")
        self._iterations = Iterations(
            self._portal, self._coordinator, self._plan, parameters, folder, self.trial_id, cpus
        )

    def _granted(self, resource: str) -> float:
        granted = self.trial_resources
        return granted.required_resources.get(resource, 0) if granted else 0
