"""Training from an IterableDataset, with a stock loader or with torchdata's."""

import pytest
import torch

from support import results
from support.driving import Driver, same_under_faults, same_when_restored
from support.trials.one_weight import Tally
from support.trials.streamed import Streamed
from trialog import ConfigError, TrialogError, pytorch
from trialog._failures import DescribedError

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")  # In torchdata.

TWO_PASSES_AND_A_BATCH = [[0, 1], [2, 3], [4, 5], [6], [100, 101], [102, 103], [104, 105], [106]]
TWO_PASSES_AND_A_BATCH += [[200, 201]]


def check_passes(driver):
    samples = [list(map(int, batch)) for batch in driver.column("samples")]
    assert samples == TWO_PASSES_AND_A_BATCH
    assert driver.column("epoch") == [0] * 4 + [1] * 4 + [2]
    assert driver.column("rate") == [0.5**epoch for epoch in driver.column("epoch")]


@pytest.mark.parametrize(
    "data",
    [{"kind": "Counting"}, {"kind": "Sized"}, {"kind": "Counting", "torchdata": True}],
    ids=["no length", "a length", "torchdata with nothing to save"],
)
def test_a_stream_with_no_state_is_read_again_with_a_warning(tmp_path, data):
    with pytest.warns(UserWarning, match=r"\d batches are read again"):
        check_passes(same_when_restored(Streamed, tmp_path, 9, data=data))


def test_a_stream_with_state_reads_nothing_twice(tmp_path):
    data = {"kind": "Resumable", "torchdata": True}
    driver = same_when_restored(Streamed, tmp_path, 9, data=data)
    check_passes(driver)
    driver.train(1, restoring=True)
    assert driver.trial.dataset.read == 2


@pytest.mark.parametrize(
    "data",
    [{"kind": "Sized"}, {"kind": "Resumable", "torchdata": True}],
    ids=["stock", "torchdata"],
)
def test_loader_children_draw_the_same_numbers_under_faults(runtime, tmp_path, data):
    config = {
        "entrypoint": "streamed:Streamed",
        "data": data | {"workers": 2},
        "searcher.max_length": 8,
        "min_checkpoint_period": 2,
        "min_validation_period": 5,
    }
    same_under_faults(runtime, tmp_path, config, kill=(3,), preempt=(7,))
    got = results(tmp_path / "disturbed")
    samples = sorted(int(each) for row in got["batch"] for each in row["metrics"]["samples"])
    assert samples == [*range(7), *range(100, 107)]
    assert got["validation"][0]["metrics"] == got["validation"][1]["metrics"]


def test_with_records_per_epoch_the_passes_run_on_across_epochs(tmp_path):
    config = {"records_per_epoch": 6, "hyperparameters": {"global_batch_size": 2}}
    driver = Driver(Streamed, tmp_path, data={"kind": "Counting"}, **config)
    driver.train(7)
    assert driver.column("epoch") == [0, 0, 0, 1, 1, 1, 2]
    assert [int(batch[0]) for batch in driver.column("samples")] == [0, 2, 4, 6, 100, 102, 104]


def test_torchdata_over_an_indexed_data_set_needs_no_state(tmp_path):
    from torchdata.stateful_dataloader import StatefulDataLoader

    class Indexed(Tally):
        def build_training_data_loader(self):
            return StatefulDataLoader(torch.arange(6.0), 3, shuffle=True)

    samples = same_when_restored(Indexed, tmp_path, 6, curriculum_epochs=1).column("samples")
    assert samples[:2] == [[0, 1, 2], [3, 4, 5]] != samples[2:4] != samples[4:]


def test_a_loader_that_iterates_in_its_own_way_has_its_generators_reseeded(tmp_path):
    class Doubling(pytorch.DataLoader):
        def __iter__(self):
            return (2 * batch for batch in super().__iter__())

    class Own(Tally):
        def build_training_data_loader(self):
            sampler = torch.utils.data.RandomSampler(range(6), generator=torch.Generator())
            return Doubling(torch.arange(6.0), 3, sampler=sampler)

    with pytest.warns(UserWarning, match="read again"):
        samples = same_when_restored(Own, tmp_path, 6).column("samples")
    assert samples[:2] != samples[2:4]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"searcher": {"max_length": {"epochs": 1}}}, "no length.*records_per_epoch"),
        ({"optimizations": {"aggregation_frequency": [1, 2]}}, "no length.*records_per_epoch"),
        ({"curriculum_epochs": 1}, "curriculum_epochs needs a data set with __getitem__"),
    ],
)
def test_what_a_stream_cannot_do_is_refused_before_any_batch(tmp_path, config, message):
    with pytest.raises((ConfigError, TrialogError), match=message):
        Driver(Streamed, tmp_path, data={"kind": "Counting"}, **config)


def test_a_stream_that_can_be_read_only_once_is_named(tmp_path):
    class Once(torch.utils.data.IterableDataset):
        numbers = iter(torch.ones(2))

        def __iter__(self):
            return self.numbers

    class Spent(Tally):
        def build_training_data_loader(self):
            return pytorch.DataLoader(Once())

    with pytest.raises(DescribedError, match=r"no batch in its pass 1.*start afresh"):
        Driver(Spent, tmp_path).train(3)
