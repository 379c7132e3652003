"""Two ways to disturb a trial: an engine in this process that is rebuilt, and real faults."""

import torch
from attrs import evolve

from support import noisy, results, run
from trialog._core.config.parsing import parse
from trialog._engine.setup import EngineSetup
from trialog._engine.state import snapshot
from trialog._engine.trial.driver import TrialDriver
from trialog_wire.codec import batch_rows
from trialog_wire.events import ENGINE_SCHEME
from trialog_wire.workloads import Suspended, Workload

LEAST = {"entrypoint": "in:process", "searcher": {"max_length": 100}}


class Driver:
    """Runs a trial's engine with no worker. `config` has the top-level keys of a config."""

    def __init__(self, trial_class, folder, scheme=ENGINE_SCHEME, **config):
        self.trial_class, self._folder, self._scheme = trial_class, folder, scheme
        self._settings, _ = parse(LEAST | config)
        self._start(0, None)

    def _start(self, batches, checkpoint):
        settings = self._settings
        setup = EngineSetup("id", settings, settings, torch.device("cpu"), self._folder, batches)
        setup = evolve(setup, engine_scheme=self._scheme)
        self.engine = TrialDriver(self.trial_class, setup, False, checkpoint and "uuid")
        self.engine.start(checkpoint)
        self.trial = self.engine._trial

    def restore(self, **changes):
        """Save a checkpoint, and go on with a new trial object that is restored from it.

        `changes` alters the settings, as a fork would.
        """
        self._settings = evolve(self._settings, **changes)
        self.engine.snapshot().write(self._folder / snapshot.file_name(0))
        self.close()
        self._start(self.engine.progress.batches, self._folder)

    def close(self):
        """End the loader's children. If the garbage collector ends them, each takes 5 s."""
        self.engine._training.data._batches = None

    def train(self, batches, restoring=False):
        """Train one step, and set `rows`. If `restoring`, restore before every batch."""
        step = Workload(Workload.Kind.RUN_STEP, 1, batches, self.engine.progress.batches)
        while True:
            if restoring:
                self.restore()
            pause = self.engine.progress.batches + 1 if restoring else None
            result = self.engine.train(step, pause, lambda _: False)
            if not isinstance(result, Suspended):
                self.rows = batch_rows(result.batch_metrics, batches)
                return result

    def column(self, name):
        return [row[name] for row in self.rows]

    def validate(self):
        return self.engine.validate(lambda: None).validation_metrics

    def state(self):
        """Return the engine's state as text, so that dtypes count and NaN equals itself."""
        state = self.engine.snapshot().state
        # Equal objects can have unequal pickles.
        state["found"] = state["data"]["as_opened"] = state["data"]["pass"] = None
        with torch._tensor_str.printoptions(precision=20, threshold=10**6):
            return repr(state)


def same_when_restored(trial_class, folder, batches, **config):
    """Check that a restore before every batch changes nothing, and return the restored driver."""
    calm = Driver(trial_class, folder, **config)
    expected = calm.train(batches)
    restored = Driver(trial_class, folder, **config)
    result = restored.train(batches, restoring=True)
    assert repr(restored.rows) == repr(calm.rows)
    assert repr(result) == repr(expected)
    assert restored.state() == calm.state()
    calm.close()
    return restored


def same_under_faults(runtime, folder, overrides, kill=(13,), preempt=(18,)):
    """Check that kills and preemptions change nothing, and return the disturbed trial's state."""
    config = noisy(overrides)
    calm = run(runtime, folder / "calm", config)
    faults = [f"kill-worker@batch={each}" for each in kill]
    faults += [f"preempt@batch={each}" for each in preempt]
    for _ in preempt:
        assert run(runtime, folder / "disturbed", config, faults=faults).status == "preempted"
    state = run(runtime, folder / "disturbed", config, faults=faults)
    assert (state.status, state.restarts) == (calm.status, len(kill))
    assert repr(results(folder / "disturbed")) == repr(results(folder / "calm"))
    return state
