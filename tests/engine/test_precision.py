"""Half precision, the scaler's state, and updates that it skips."""

import pytest
import torch

from support import results
from support.driving import same_under_faults, same_when_restored
from support.trials import models
from support.trials.one_weight import Tally
from trialog.pytorch import LRScheduler

# torch gives this warning when a scaler skips the very first update.
pytestmark = pytest.mark.filterwarnings(r"ignore:Detected call of `lr_scheduler")


def precision(name, frequency=1):
    return {"optimizations": {"precision": name, "aggregation_frequency": frequency}}


def scale(driver):
    return driver.engine.snapshot().state["scaler_state_dict"]["scale"]


def test_bf16_casts_training_and_validation_and_keeps_the_weights_wide(tmp_path):
    driver = same_when_restored(models.Small, tmp_path, 3, **precision("bf16"))
    assert {*driver.column("dtype"), driver.validate()["dtype"]} == {"torch.bfloat16"}
    assert {each.dtype for each in driver.trial.model.parameters()} == {torch.float32}
    assert "skipped_updates" not in driver.train(1).avg_metrics


def test_fp16_skips_an_update_that_overflows_and_halves_its_scale(tmp_path):
    """The output's gradient equals the scale, and the largest fp16 value is just below 65,536."""

    class Ones(Tally):
        size = 1

        def after_wrapping(self):
            mode = LRScheduler.StepMode.STEP_EVERY_OPTIMIZER_STEP
            counter = torch.optim.lr_scheduler.ConstantLR(self.optimizer, 1.0)
            self.scheduler = self.context.wrap_lr_scheduler(counter, mode)

    driver = same_when_restored(Ones, tmp_path, 6, **precision("fp16", 2))
    assert driver.column("stepped") == [False, False, False, True, False, True]
    assert driver.column("weight") == [0, 0, 0, 1, 1, 2]
    assert (scale(driver), driver.trial.scheduler.last_epoch) == (32768, 3)


def test_gradients_are_unscaled_before_they_are_clipped(tmp_path):
    class Watching(Tally):
        def train_batch(self, batch, epoch_idx, batch_idx):
            seen = []
            # The batch that ends the update has no backward pass, so it does not use the scaler.
            if batch_idx == 0:
                self.context.backward(self.loss(batch).float() / 4)
            self.context.step_optimizer(self.optimizer, lambda ps: seen.append(ps[0].grad.item()))
            return {"seen": seen}

    driver = same_when_restored(Watching, tmp_path, 2, **precision("fp16", 2))
    assert driver.column("seen") == [[], [-1 / 8]]


def test_use_amp_casts_only_inside_the_models(tmp_path):
    driver = same_when_restored(models.Amp, tmp_path, 4, data={"overflows": [1]})
    assert driver.column("stepped") == [True, False, True, True]
    assert (set(driver.column("dtype")), scale(driver)) == ({"torch.float32"}, 32768)
    for model in (driver.trial.model, driver.trial.copy):
        inside = []
        model[1].register_forward_hook(lambda _, __, output, to=inside: to.append(output.dtype))
        with pytest.raises(IndexError):
            model(torch.tensor([99]))
        model(torch.tensor([0]))
        assert (inside, torch.is_autocast_enabled("cpu")) == ([torch.float16], False)


def test_a_scaler_of_the_trials_own_is_saved_with_its_progress(tmp_path):
    driver = same_when_restored(models.OwnScaler, tmp_path, 6, data={"overflows": [1]})
    assert driver.column("scale") == [256, 128, 128, 128, 256, 256]
    assert driver.column("stepped") == [True, False, True, True, True, True]


def test_skipped_updates_are_counted_once_whatever_is_repeated(runtime, tmp_path):
    config = {"entrypoint": "models:Small", "data.overflows": [1, 9, 16, 19]} | precision("fp16")
    state = same_under_faults(runtime, tmp_path, config | {"searcher.max_length": 20}, (11,))
    steps = results(tmp_path / "disturbed")["training"]
    assert [row["metrics"]["skipped_updates"] for row in steps] == [1, 0, 1, 0, 2]
    assert state.skipped_updates == 4
