"""A scheduler for the simulator, which checks that faults change no result and lose no answer.

`bench/soak.py` runs the same check on many more seeds.
"""

import random

import trio

import trialog
from trialog import testing
from trialog_wire.workloads import RUNTIME, Saved

COUNTERS = ("step_id", "steps_completed", "last_ckpt", "last_val")


def draw_config(chance, batch_seconds):
    return {
        "entrypoint": "any:Trial",
        "hyperparameters": {"lr": chance.random()},
        "searcher": {"metric": "error", "max_length": chance.randint(8, 24)},
        "scheduling_unit": chance.choice([1, 2, 3, 5, 100]),
        "min_validation_period": chance.choice([0, 4, 7]),
        "min_checkpoint_period": chance.choice([0, 5, 9]),
        "checkpoint_policy": chance.choice(["best", "all", "none"]),
        "perform_initial_validation": chance.random() < 0.2,
        "checkpoint_storage": {"save_trial_latest": 1, "save_trial_best": chance.randint(0, 1)},
        "recovery": {
            "checkpoint_interval": chance.choice([0, 6.5 * batch_seconds, "auto", "auto"]),
            "hang_timeout": 20,
        },
        "max_restarts": 10,
    }


def pace_of(seed):
    """Return a seed's seconds a batch. Quick steps run in bursts, ahead of the log."""
    return 0.01 if seed % 2 else 1.0


def curve(hparams, steps_completed):
    return abs(steps_completed * 0.37 % 1 - hparams["lr"])


class LosesAll(random.Random):
    """A generator under which a simulated power loss discards everything that was not synced."""

    def choice(self, options):
        return options[0]


class Oracle:
    """Drives one trial and a fork of it, and remembers across crashes which answers it received."""

    def __init__(self, config, stream_steps=0, pause=False, fork_at=None, home=""):
        self.config, self.stream_steps = config, stream_steps
        self.pause, self.fork_at = pause, fork_at
        self.a, self.b = f"{home}a", f"{home}b"
        self.told = {}

    @classmethod
    def drawn(cls, seed, home=""):
        chance = random.Random(seed)
        config = draw_config(chance, pace_of(seed))
        fork_at = chance.choice([None, None, chance.randint(0, 8)])
        return cls(config, chance.choice([0, 0, 2]), chance.random() < 0.5, fork_at, home)

    async def __call__(self, runtime):
        self.machine = runtime._coordinator._machine
        for name in self.told:
            self.check_survivor(self.machine.folder(runtime._coordinator.folder(name).path), name)
        async with runtime.open_trial(self.a, self.config) as trial:
            outcomes = []
            if self.stream_steps:
                outcomes.append(await trial.drive(testing.TrainAndValidate(self.stream_steps)))
                self.note(trial, self.a)
            outcomes.append(await self.run(trial, self.a, 6))
            if self.pause:
                await trial.pause()
                self.note(trial, self.a)
            outcomes.append(await self.run(trial, self.a, None))
        if self.fork_at is not None:
            await runtime.fork(self.a, self.b, self.fork_at, overrides={"hyperparameters.lr": 0.5})
            async with runtime.open_trial(self.b) as trial:
                outcomes.append(await self.run(trial, self.b, None))
        return outcomes

    async def run(self, trial, name, until):
        while (outcome := await trial.run(until)).status == "preempted":
            self.note(trial, name)
        self.note(trial, name)
        return outcome

    def note(self, trial, name):
        """Remember the answers so far, and check that they would survive a power loss.

        Every answer that the caller may have seen must outlast any later crash.
        """
        # The deadline is -inf once a simulated crash has cancelled this scheduler.
        if trio.current_effective_deadline() > -float("inf"):
            self.told[name] = asked_for(trial._trial.log.read())
            survivor = self.machine.folder(trial.path)
            survivor.disk = trial._trial.log.folder.disk.after_crash(power_loss=LosesAll())
            self.check_survivor(survivor, name)

    def check_survivor(self, folder, name):
        told = self.told[name]
        assert asked_for(folder.events())[: len(told)] == told, "an acknowledged result was lost"

    def check(self, calm, shaken):
        assert shaken.result == calm.result
        assert shaken.trials.keys() == calm.trials.keys()
        for name, history in shaken.trials.items():
            expected = calm.trials[name]
            assert asked_for(history.events()) == asked_for(expected.events())
            assert history.state.digest == expected.state.digest
            assert history.state.status == "completed"
            check_each_event(history)
            if "://" in name:
                check_stored(history)


def asked_for(events):
    """Return the schedule's and the caller's workloads, with their responses.

    A checkpoint's response is left out, since its uuid is random.
    """
    return [
        (event.workload, None if isinstance(event.response, Saved) else event.response)
        for event in events
        if event.type == "WorkloadCompleted" and event.workload.origin != RUNTIME
    ]


def check_each_event(history):
    state, corrupted = None, False
    for event in history.events():
        before, state = state, history._folder.fold(state, event)
        if before and event.type != "TrialForked":
            assert all(getattr(state, key) >= getattr(before, key) for key in COUNTERS), event
        assert event.type != "Diverged", event
        corrupted |= event.type == "FaultInjected" and event.fault.startswith("corrupt")
        if event.type == "CheckpointDropped" and event.damage:
            assert corrupted and "hash" in event.damage, f"a checkpoint was lost: {event}"


def check_stored(history):
    """Check that the bucket has each checkpoint that the log keeps."""
    folder = history._folder
    was_corrupted = any(name.startswith("corrupt") for name in folder.read_state().faults)
    for checkpoint in folder.read_state().checkpoints:
        assert not folder.lack(checkpoint)
        assert was_corrupted or not folder.damage(checkpoint)


def check_seed(seed, home=""):
    """Simulate a seed with and without faults, compare the runs, and return the one with faults.

    `home` is put before the trials' names, and may be a bucket's URL.
    """
    calm = testing.simulate(Oracle.drawn(seed, home), seed, curve=curve)
    oracle = Oracle.drawn(seed, home)
    shaken = testing.simulate(
        oracle, seed, curve=curve, faults="random", batch_seconds=pace_of(seed)
    )
    try:
        oracle.check(calm, shaken)
    except (AssertionError, trialog.TrialogError) as error:
        error.add_note(f"seed {seed}")
        raise
    return shaken
