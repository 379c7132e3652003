"""What a worker calls to run a `PyTorchTrial`."""

import inspect
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from trialog._engine.autotuning import Autotuning
from trialog._engine.seeding import Seeds
from trialog._engine.setup import EngineSetup
from trialog._engine.state import snapshot
from trialog._engine.state.models import ModelState, own_part, read_state
from trialog._engine.trial.evaluation import Evaluation
from trialog._engine.trial.hooks import Hooks
from trialog._engine.trial.parts import TrialParts
from trialog._engine.trial.training import Training, training_data
from trialog._errors import ConfigError, InvalidTrial
from trialog._meters.registry import REGISTRY
from trialog.pytorch._context import PyTorchTrialContext
from trialog.pytorch._trial import PyTorchTrial, defines
from trialog_wire.workloads import Shape, Suspended, Trained, Validated, Workload

_BY_RANK = ("training_modes", "callbacks", "trial", "reducers", "meters", "data", "stopped_trial")


class TrialDriver:
    """Builds a `PyTorchTrial`, and runs its steps, validations, snapshots and hooks."""

    def __init__(
        self, trial_class: Any, setup: EngineSetup, replaying: bool, uuid: str | None
    ) -> None:
        self._setup = setup
        self._autotuning = Autotuning(setup)
        self._autotuning.guard_benchmark()
        self._parts = TrialParts.of(setup, replaying)
        REGISTRY.allgather = self._parts.collectives.allgather
        self._seeds = Seeds(setup.settings.reproducibility.experiment_seed, setup.device)
        self._trial = self._build(trial_class)
        self.progress = self._parts.progress
        callbacks = self._trial.build_callbacks()
        self._join_measuring()
        self.hooks = Hooks(callbacks, self._seeds, self._parts)
        self._state = ModelState(self._parts.optimization, setup.settings)
        self.hooks.run("on_trial_startup", 0, setup.initial_batch, uuid)
        self._join_measuring()
        self._seeds.stream("build training data")(0)
        self._training = Training(self._trial, self._parts, self.hooks, self._seeds)
        self._seeds.stream("build validation data")(0)
        self._evaluation = Evaluation.of(self._trial, self._parts, self.hooks)
        self.hooks.attach(self._evaluation.prefixes if self._evaluation else ())
        self._snapshots = snapshot.Snapshotter()
        self.shape = Shape(self._training.data.length, self._evaluation is not None)

    def start(self, checkpoint: Path | None) -> None:
        """Restore a checkpoint, or start afresh if there is none, and run `on_training_start`."""
        optimization = self._parts.optimization
        self._parts.modes.start()
        if checkpoint is not None:
            self._restore(read_state(checkpoint, self._setup))
        optimization.follow(self._training.updates)
        optimization.replicas.rescan()
        if checkpoint is None:
            optimization.replicas.sync_from_rank_0()
        self.hooks.run("on_training_start", 0)
        self._parts.reducers.check(training=True)
        if all(self._setup.ranks.allgather(self._evaluation is not None)):
            self._parts.reducers.check(training=False)

    def train(
        self, workload: Workload, suspend_at: int | None, should_suspend: Callable[[int], bool]
    ) -> Trained | Suspended:
        """Run a step, or the rest of a suspended one."""
        result = self._training.run(workload, suspend_at, should_suspend)
        self._autotuning.check_compiler()
        self._parts.flush()
        return result

    def validate(self, tick: Callable[[], object]) -> Validated:
        """Run a validation, and call `tick` after each `evaluate_batch`."""
        assert self._evaluation, "the coordinator knows that this trial has no validation"
        result = self._evaluation.run(tick)
        self._parts.optimization.replicas.share_materialized()
        self._autotuning.check_compiler()
        self._parts.flush()
        return result

    def preallocate_snapshot(self) -> bool:
        """Start to map memory for the first snapshot.

        Returns False, and does nothing, before the first update, since optimizers have no state
        yet.
        """
        optimization = self._parts.optimization
        if optimization.window.updates == 0:
            return False
        weights = {t for each in optimization.models for t in (*each.parameters(), *each.buffers())}
        optimizers = optimization.optimizers
        states = [state for each in optimizers for state in getattr(each, "state", {}).values()]
        moments = [each for state in states for each in tree_leaves(state) if torch.is_tensor(each)]
        self._snapshots.preallocate([*weights, *moments])
        return True

    def snapshot(self) -> snapshot.Snapshot:
        """Copy this rank's state. The copy is valid until the next call."""
        training = self._training
        state = self._state.gather() | {
            "callbacks": {name: each.state_dict() for name, each in self.hooks.callbacks.items()},
            "trial": self._trial.state_dict(),
            "ranks": self._setup.ranks.size,
            "training_modes": self._parts.modes.state_dict(),
            "step": training.step.state_dict(),
            "reducers": self._parts.reducers.state_dict() if training.step.rows else {},
            "meters": training.logged.state_dict(),
            "data": training.data.state_dict(),
            "stopped_trial": self._setup.trial_id if self.progress.stop_requested else None,
        }
        if self._setup.ranks.rank:
            return self._snapshots.take(own_part(state, self._parts.optimization.models, _BY_RANK))
        self.hooks.run("on_checkpoint_save_start", self.progress.batches, state)
        return self._snapshots.take(state)

    def run_commit_hooks(self, uuid: str, path: str) -> None:
        """Run the hooks that follow the commit of a checkpoint."""
        if self._setup.ranks.rank == 0:
            self.hooks.run("on_checkpoint_end", self.progress.batches, path)
            self.hooks.run("on_checkpoint_write_end", self.progress.batches, path)
        self.hooks.run("on_checkpoint_upload_end", self.progress.batches, uuid)

    def _build(self, trial_class: Any) -> PyTorchTrial:
        _require_trial_class(trial_class, self._setup.settings.entrypoint)
        # The object exists before `__init__` runs, so that `__init__` can ask for a length that
        # needs the trial's own loader.
        trial: PyTorchTrial = trial_class.__new__(trial_class)
        context = PyTorchTrialContext(self._parts, lambda: self._measure_loader(trial))
        self._seeds.stream("build")(0)
        trial_class.__init__(trial, context)
        self._parts.optimization.require_complete()
        if defines(trial, "state_dict") != defines(trial, "load_state_dict"):
            raise InvalidTrial(
                "Define both state_dict and load_state_dict in the trial, or neither."
            )
        return trial

    def _measure_loader(self, trial: PyTorchTrial) -> int:
        """The length of the training data, which may be asked for before that data is built."""
        # Building another loader would draw random numbers, and wait for all ranks.
        if hasattr(self, "_training"):
            return self._training.data.length
        self._setup.ranks.allgather(True)  # The other ranks receive this in `_join_measuring`.
        return training_data(trial, self._parts, self._seeds).length

    def _join_measuring(self) -> None:
        """Join each measurement of the loader that another rank has started.

        Measuring needs all ranks, but a callback that only some of them build may ask for it.
        """
        while any(self._setup.ranks.allgather(False)):
            training_data(self._trial, self._parts, self._seeds)

    def _restore(self, saved: dict[str, Any]) -> None:
        progress = self.progress
        progress.batch_idx = progress.batches - 1 if progress.batches else None
        self.hooks.run("on_checkpoint_load_start", progress.batches, saved)
        if saved["data"]:
            self._training.data.load_state_dict(saved["data"])
        self._parts.modes.restore(saved)
        self._state.restore(saved, self._setup.device)
        for name, callback in self.hooks.callbacks.items():
            if name in saved["callbacks"]:
                callback.load_state_dict(saved["callbacks"][name])
            else:
                warnings.warn(f"The checkpoint has no state for the callback {name}.", stacklevel=1)
        if saved["trial"] != {}:
            self._trial.load_state_dict(saved["trial"])
        self._training.step.load_state_dict(saved["step"])
        self._parts.reducers.load_state_dict(saved["reducers"])
        ranks = self._setup.ranks
        # After a change in the number of ranks all have rank 0's meters, which must count once.
        if ranks.rank == 0 or ranks.size == saved["ranks"]:
            self._training.logged.load_state_dict(saved["meters"])
        # A fork has another id, so it does not inherit a request to stop.
        progress.stop_requested = saved["stopped_trial"] == self._setup.trial_id


def _require_trial_class(found: Any, entrypoint: str) -> None:
    if not (isinstance(found, type) and issubclass(found, PyTorchTrial)):
        raise ConfigError(
            f"The entrypoint {entrypoint} is not a subclass of trialog.pytorch.PyTorchTrial. "
            "Derive it from that, or name another class."
        )
    if inspect.isabstract(found):
        missing = ", ".join(sorted(found.__abstractmethods__))
        raise ConfigError(f"The entrypoint {entrypoint} lacks {missing}. Define that in the class.")
    calls: dict[str, tuple[int, list[str]]] = {
        "__init__(self, context)": (2, []),
        "train_batch(self, batch, epoch_idx, batch_idx)": (1, ["batch", "epoch_idx", "batch_idx"]),
    }
    for form, (positional, keywords) in calls.items():
        method = getattr(found, form.partition("(")[0])
        try:
            inspect.signature(method).bind(*[None] * positional, **dict.fromkeys(keywords))
        except TypeError as error:
            raise ConfigError(f"The entrypoint {entrypoint} must define {form}: {error}.") from None
