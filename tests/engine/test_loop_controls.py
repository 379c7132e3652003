"""Accumulation by epoch, lengths in updates, a curriculum and several validation sets."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, RandomSampler

from support import noisy, results
from support.driving import Driver, same_under_faults, same_when_restored
from support.trials.one_weight import Controlled, Tally, Validated
from trialog import ConfigError
from trialog._core.config.lengths import FixedEpochs
from trialog._core.config.updates import UpdatePlan

sizes = st.integers(1, 6)
frequencies = sizes | st.lists(sizes, min_size=1, max_size=4).map(tuple)


def last_batches(frequency, records, batch_size):
    """Return the index of the last batch of each update, found by plain counting."""
    if isinstance(frequency, int):
        return list(range(frequency - 1, 200, frequency))
    ends, epoch = [], 0
    while len(ends) < 50:
        size = frequency[min(epoch, len(frequency) - 1)]
        batches = range(epoch * records // batch_size, (epoch + 1) * records // batch_size)
        ends += [batches[start : start + size][-1] for start in range(0, len(batches), size)]
        epoch += 1
    return ends


@given(frequencies, st.integers(1, 30), sizes)
def test_the_arithmetic_of_updates_agrees_with_counting(frequency, records, batch_size):
    plan = UpdatePlan(frequency, FixedEpochs(records, batch_size))
    ends = last_batches(frequency, records, batch_size)
    for batch_idx in range(40):
        assert plan.within(batch_idx) == sum(end < batch_idx for end in ends)
        assert plan.next_from(batch_idx) == min(end for end in ends if end >= batch_idx)
    assert [plan.batches_for(n) for n in range(20)] == [0] + [end + 1 for end in ends[:19]]


@pytest.mark.parametrize("frequency", [[2, 0], [], 0, [1.5], [[1]], [True], "2"], ids=repr)
def test_a_frequency_that_is_not_a_count_is_refused_by_name(frequency):
    with pytest.raises(ConfigError, match=r"optimizations\.aggregation_frequency must be"):
        noisy({"optimizations.aggregation_frequency": frequency})


@pytest.mark.parametrize(
    ("length", "frequency", "updates"),
    [(11, 2, 5), ({"epochs": 3}, 2, 7), ({"epochs": 3}, [1, 2], 11), ({"updates": 4}, [3], 4)],
)
def test_a_schedule_can_ask_for_the_total_of_updates(tmp_path, length, frequency, updates):
    class Asking(Tally):
        def after_wrapping(self):
            self.total = self.context.get_total_updates()

    config = {
        "searcher": {"max_length": length},
        "optimizations": {"aggregation_frequency": frequency},
    }
    assert Driver(Asking, tmp_path, **config).trial.total == updates


def test_asking_for_the_total_in_training_builds_no_further_loader(tmp_path):
    class Asking(Tally):
        loaders = 0

        def build_training_data_loader(self):
            self.loaders += 1
            return super().build_training_data_loader()

        def train_batch(self, batch, epoch_idx, batch_idx):
            return {"total": self.context.get_total_updates()}

    driver = Driver(Asking, tmp_path, searcher={"max_length": {"epochs": 2}})
    driver.train(2)
    assert (driver.column("total"), driver.trial.loaders) == ([10, 10], 1)


def test_a_validation_that_shares_a_samplers_generator_leaves_its_order_alone(tmp_path):
    class Sharing(Validated):
        def after_wrapping(self):
            self.generator = torch.Generator()

        def build_training_data_loader(self):
            # This sampler draws lazily.
            sampler = RandomSampler(range(99), True, 400, self.generator)
            return DataLoader(range(99), sampler=sampler)

        def build_validation_data_loader(self):
            return DataLoader(torch.ones(1), generator=self.generator)

        def train_batch(self, batch, epoch_idx, batch_idx):
            return {"samples": batch}

    def later_samples(validates):
        driver = Driver(Sharing, tmp_path)
        driver.train(1)
        if validates:
            driver.validate()
        driver.train(260)
        return driver.column("samples")

    assert later_samples(True) == later_samples(False)


def test_the_first_epochs_of_a_curriculum_are_in_order(tmp_path):
    class Shuffled(Tally):
        size, batch_size, shuffle = 8, 4, True

    driver = same_when_restored(Shuffled, tmp_path, 6, curriculum_epochs=2)
    plain = Driver(Shuffled, tmp_path)
    plain.train(6)
    in_order = [[1, 2, 3, 4], [5, 6, 7, 8]]
    assert driver.column("samples") == in_order * 2 + plain.column("samples")[4:]
    assert plain.column("samples")[4:] != in_order


def test_the_validation_seed_alone_decides_what_a_validation_draws(tmp_path):
    def draws(**seeds):
        driver = Driver(Controlled, tmp_path, reproducibility=seeds)
        first = driver.validate()["rising/draw"]
        driver.train(1)
        assert driver.validate()["rising/draw"] == first
        return first

    fixed = draws(experiment_seed=1, validation_seed=5)
    assert fixed == draws(experiment_seed=2, validation_seed=5)
    assert len({fixed, draws(experiment_seed=1), draws(experiment_seed=2)}) == 3


def test_the_controls_work_together_and_under_faults(runtime, tmp_path):
    """Epochs are 4 batches, so updates end after 1, 2, 3, 4, 7, 8, 11, 12 and 15 batches."""
    config = {
        "entrypoint": "one_weight:Controlled",
        "searcher": {"metric": "falling/error", "max_length": {"updates": 9}},
        "optimizations": {"aggregation_frequency": [1, 3], "average_aggregated_gradients": False},
        "min_validation_period": {"updates": 3},
        "min_checkpoint_period": 5,
        "curriculum_epochs": 1,
    }
    state = same_under_faults(runtime, tmp_path, config, kill=(6, 10), preempt=(13,))
    got = results(tmp_path / "disturbed")
    rows = [row["metrics"] for row in got["batch"]]
    assert [n for n, row in enumerate(rows, 1) if row["stepped"]] == [1, 2, 3, 4, 7, 8, 11, 12, 15]
    assert [len(row["samples"]) for row in rows[:4]] == [1, 2, 3, 4]
    assert [rows[n]["weight"] for n in (3, 7, 11)] == [55, 110, 165]
    assert [row["steps_completed"] for row in got["validation"]] == [3, 8, 15]
    first = got["validation"][0]["metrics"]
    assert (first["rising/error"], first["falling/error"]) == (21, -21)
    assert (state.status, state.best.steps_completed) == ("completed", 15)


def test_an_optimizer_with_its_own_way_to_zero_gradients_keeps_it(tmp_path):
    driver = Driver(Tally, tmp_path)
    (optimizer,) = driver.engine._parts.optimization.optimizers
    (weight,) = optimizer.param_groups[0]["params"]
    driver.train(1)
    assert weight.grad is None
    optimizer.zero_grad = lambda: weight.grad.fill_(7)
    driver.train(1)
    assert weight.grad.item() == 7
