"""Which hooks run and in what order, and that a callback's state outlives its worker."""

from support import noisy, run
from support.driving import Driver
from support.trials.one_weight import Tally
from trialog import pytorch

VALIDATION = """
    on_validation_start
    on_validation_epoch_start
    on_validation_epoch_end
    on_validation_end
"""
CHECKPOINT = """
    on_checkpoint_save_start
    on_checkpoint_end
    on_checkpoint_write_end state.pt
    on_checkpoint_upload_end
"""
FIRST_WORKER = f"""
    on_trial_startup 0
    on_training_start
    on_training_epoch_start 0
    on_training_epoch_end 0
    on_training_epoch_start 1
    on_training_workload_end
    {VALIDATION}
    {CHECKPOINT}
    on_trial_shutdown
"""
SECOND_WORKER = f"""
    on_trial_startup 3
    on_checkpoint_load_start
    load_state_dict
    on_training_start
    on_training_epoch_end 1
    on_training_workload_end
    {CHECKPOINT}
    on_trial_shutdown
"""


def lines(text):
    return [line.strip() for line in text.splitlines() if line.strip()]


def test_each_hook_runs_once_in_its_place(runtime, tmp_path):
    with runtime.open_trial(tmp_path, noisy({"entrypoint": "one_weight:Witnessed"})) as trial:
        trial.train(3)
        trial.validate()
        trial.pause()
        trial.train(1)
    assert lines((tmp_path / "output/from-0").read_text()) == lines(FIRST_WORKER)
    assert lines((tmp_path / "output/from-3").read_text()) == lines(SECOND_WORKER)


def test_callbacks_run_in_their_order_and_shut_down_in_reverse(tmp_path):
    calls = []

    class Named(pytorch.PyTorchCallback):
        def __init__(self, name):
            self.name = name

        def on_training_epoch_start(self):
            calls.append(self.name)

        def on_training_workload_end(self, avg_metrics, batch_metrics):
            calls.append((avg_metrics["weight"], [row["weight"] for row in batch_metrics]))

        def on_trial_shutdown(self):
            calls.append(self.name.upper())

    class Two(Tally):
        def build_callbacks(self):
            return {name: Named(name) for name in "ba"}

    driver = Driver(Two, tmp_path)
    driver.train(2, restoring=True)
    driver.engine.hooks.run("on_trial_shutdown", 2)
    assert calls == ["b", "a", (2, [1, 3]), (2, [1, 3]), "A", "B"]


def test_what_a_callback_adds_to_a_checkpoint_comes_back_to_it(tmp_path):
    class Adding(pytorch.PyTorchCallback):
        def on_checkpoint_save_start(self, checkpoint):
            checkpoint["mine"] = b"added"

        def on_checkpoint_load_start(self, checkpoint):
            checkpoint["models_state_dict"][0]["weight"] += len(checkpoint["mine"])

    class Edited(Tally):
        def build_callbacks(self):
            return {"adding": Adding()}

    driver = Driver(Edited, tmp_path)
    driver.restore()
    assert driver.trial.weight.item() == 5


def test_patience_runs_out_at_the_same_batch_with_a_kill_after_every_validation(runtime, tmp_path):
    periods = {"min_validation_period": 2, "min_checkpoint_period": 3}
    config = noisy({"entrypoint": "one_weight:Patient"} | periods)
    state = run(runtime, tmp_path, config, faults=[f"kill-worker@batch={n}" for n in (2, 4, 6)])
    assert (state.status, state.steps_completed, state.restarts) == ("stopped", 8, 3)
    assert state.best.steps_completed == 2
    assert state.best.path.is_dir()
