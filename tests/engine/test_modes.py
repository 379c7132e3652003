"""Which parts of a model are in train mode, batch by batch."""

import pytest
from torch import nn

from support.driving import Driver
from support.trials.models import Small
from trialog import pytorch


def acting(hook, act, network=None):
    """A trial of four batches an epoch that calls `act(trial)` in a hook, or in batch 2."""

    class Acting(Small):
        def __init__(self, context):
            super().__init__(context)
            self.other = context.wrap_model(nn.Sequential(nn.Dropout()))
            if hook == "__init__":
                act(self)

        def network(self):
            return network(self.context, *super().network()) if network else super().network()

        def build_callbacks(self):
            callback = type("Callback", (pytorch.PyTorchCallback,), {hook: lambda *_: act(self)})
            return {"acts": callback()}

        def train_batch(self, batch, epoch_idx, batch_idx):
            if (hook, batch_idx) == ("train_batch", 2):
                act(self)
            mode = "T" if self.model[2].training else "e"
            metrics = super().train_batch(batch, epoch_idx, batch_idx)
            return metrics | {"mode": mode, "other": self.other[0].training}

    return Acting


def freeze(trial):
    trial.model[2].eval()


def modes(driver, steps, validating=False, restoring=False):
    seen = ""
    for batches in steps:
        driver.train(batches, restoring)
        seen += "".join(driver.column("mode"))
        if validating:
            driver.validate()
    return seen


@pytest.mark.parametrize(
    ("hook", "act", "expected"),
    [
        ("train_batch", freeze, "TTeeee"),
        ("on_training_epoch_start", freeze, "eeeeee"),
        ("on_training_epoch_end", freeze, "TTTTee"),
        ("train_batch", lambda trial: trial.model.eval(), "TTeTTT"),
        ("on_training_epoch_start", lambda trial: trial.model.eval(), "TTTTTT"),
        ("on_training_epoch_end", lambda trial: trial.model.eval(), "TTTTTT"),
        ("__init__", freeze, "TTTTTT"),
        ("on_training_start", freeze, "TTTTTT"),
        ("on_training_workload_end", freeze, "TTTTTT"),
        ("on_validation_end", lambda trial: trial.model.train()[2].eval(), "TTTTTT"),
        ("on_checkpoint_save_start", freeze, "TTTTTT"),
    ],
)
def test_modes_do_not_depend_on_steps_validations_or_restores(tmp_path, hook, act, expected):
    trial = acting(hook, act)
    assert modes(Driver(trial, tmp_path), [6]) == expected
    assert modes(Driver(trial, tmp_path), [1] * 6, validating=True) == expected
    assert modes(Driver(trial, tmp_path), [3, 3], validating=True, restoring=True) == expected


def test_one_model_in_eval_mode_leaves_the_parts_of_another_alone(tmp_path):
    driver = Driver(acting("train_batch", lambda t: (freeze(t), t.other.eval())), tmp_path)
    assert modes(driver, [5]) == "TTeee"
    assert driver.column("other") == [True, True, False, True, True]


def test_a_parts_own_train_method_hears_of_the_mode_that_is_put_back(tmp_path):
    class Switching(nn.Dropout):
        def train(self, mode=True):
            self.p = 0.2 if mode else 0.0
            return super().train(mode)

    def network(_, first, second, __, last):
        return nn.Sequential(first, second, Switching(), last)

    driver = Driver(acting("train_batch", freeze, network), tmp_path)
    for restoring in (False, True):
        modes(driver, [3], validating=True)
        driver.train(1, restoring)
        assert driver.trial.model[2].p == 0


def test_a_fork_takes_the_modes_that_its_own_train_method_sets_differently(tmp_path):
    class Freezing(nn.Sequential):
        def __init__(self, context, *layers):
            super().__init__(*layers)
            self.frozen = context.get_hparam("frozen")

        def train(self, mode=True):
            super().train(mode)[2].train(mode and not self.frozen)
            return self

    driver = Driver(acting("none", None, Freezing), tmp_path, hyperparameters={"frozen": False})
    seen = modes(driver, [2], validating=True)
    for frozen in (True, False):
        driver.restore(hyperparameters={"frozen": frozen})
        seen += modes(driver, [2])
    assert seen == "TTeeTT"


@pytest.mark.parametrize(
    ("hook", "act", "notices"),
    [
        ("on_training_epoch_end", lambda t: t.model[2].train(not t.model[2].training), 1),
        ("on_training_epoch_end", lambda trial: trial.model.eval(), 0),
        ("on_training_epoch_end", lambda trial: trial.model.eval().train(), 0),
        ("on_training_epoch_start", freeze, 0),
    ],
)
def test_a_mode_that_lasts_from_the_epoch_end_gets_one_notice(tmp_path, caplog, hook, act, notices):
    Driver(acting(hook, act), tmp_path).train(9, restoring=True)
    given = [each for each in caplog.messages if "on_training_epoch_end" in each]
    assert len(given) == notices
    assert all("part '2' of Sequential in eval mode" in each for each in given)


@pytest.mark.parametrize("restoring", [False, True])
def test_in_scheme_1_a_mode_lasts_to_the_end_of_its_step(tmp_path, restoring):
    driver = Driver(acting("train_batch", freeze), tmp_path, scheme=1)
    assert modes(driver, [4, 2], restoring=restoring) == "TTeeTT"
