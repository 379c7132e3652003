"""What samplers, data sets and collators see: threads, seeds and indices."""

import itertools
import random

import numpy as np
import pytest
import torch
from attrs import evolve
from torch.utils import data

from support.driving import Driver, same_when_restored
from support.trials.models import Small
from trialog._engine.data import order
from trialog._engine.seeding import Seeds
from trialog.pytorch import PyTorchTrial

pytestmark = pytest.mark.filterwarnings("ignore:.*(read again|fork|worker processes in total)")


def loading(make_loader, whole=False):
    """A trial that reports each batch as it is."""

    class Loading(Small):
        def build_training_data_loader(self):
            return make_loader()

        build_validation_data_loader = build_training_data_loader

        def train_batch(self, batch, epoch_idx, batch_idx):
            return {"batch": batch, "threads": torch.get_num_threads()}

        def evaluate_batch(self, batch):
            return {"batch": batch}

    class Whole(Loading):
        evaluate_batch = PyTorchTrial.evaluate_batch

        def evaluate_full_dataset(self, data_loader):
            batches = [each.float().mean() for each in data_loader]
            assert isinstance(data_loader, data.DataLoader) and torch.get_num_threads() == 2
            return {"batch": sum(batches) / len(batches)}

    return Whole if whole else Loading


@pytest.fixture
def two_threads():
    usual = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(usual)


class Threads(data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return torch.get_num_threads()


class StreamOfThreads(data.IterableDataset):
    def __iter__(self):
        at_first = torch.get_num_threads()
        return (max(at_first, torch.get_num_threads()) for _ in range(2))


def collate_threads(samples):
    return torch.tensor([*samples, torch.get_num_threads()])


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize(("scheme", "threads"), [(1, 2), (2, 1)])
@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("kind", [Threads, StreamOfThreads])
def test_the_worker_loads_with_one_thread_from_scheme_2(tmp_path, kind, whole, scheme, threads):
    trial = loading(lambda: data.DataLoader(kind(), collate_fn=collate_threads), whole)
    driver = Driver(trial, tmp_path, scheme)
    driver.train(3, restoring=True)
    assert driver.rows == [{"batch": [threads] * 2, "threads": 2}] * 3
    assert driver.validate() == {"batch": threads}


@pytest.mark.usefixtures("two_threads")
def test_the_switch_leaves_the_bits_of_training_alone(tmp_path):
    class Summing(Small):
        def train_batch(self, batch, epoch_idx, batch_idx):
            wide = torch.rand(8, 50_000)
            convolved = torch.conv1d(wide.view(8, 100, 500), wide[:4, :300].view(4, 100, 3))
            return {"sums": [wide.sum(), (wide @ wide.T)[0], wide[0] @ wide[1], convolved.sum()]}

    results = [Driver(Summing, tmp_path, scheme).train(3) for scheme in (1, 2)]
    assert results[0] == results[1]


class ChildSeeds(data.Dataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return data.get_worker_info().seed


def test_children_have_new_seeds_in_each_epoch_and_the_same_after_a_restore(tmp_path):
    trial = loading(lambda: data.DataLoader(ChildSeeds(), num_workers=2))
    old = Driver(trial, tmp_path, scheme=1)
    old.train(6)
    old.close()
    first = old.column("batch")[:3]
    assert old.column("batch")[3:] == first
    new = same_when_restored(trial, tmp_path, 5)
    new.close()
    seeds = new.column("batch")
    assert seeds[:3] == first
    assert not any(each in first for each in seeds[3:])


class Reusing:
    """A batch sampler that refills one container."""

    def __init__(self, container):
        self.container = container

    def __len__(self):
        return 3

    def __iter__(self):
        for first in (0, 2, 4):
            self.container[0], self.container[1] = first, first + 1
            yield self.container
        if isinstance(self.container, Emptied):
            self.container.clear()


class Emptied(list):
    pass


@pytest.mark.parametrize(
    ("make", "curriculum"), [(list, 0), (list, 1), (Emptied, 0), (np.array, 0), (torch.tensor, 0)]
)
def test_a_batch_sampler_may_reuse_what_it_yields(tmp_path, make, curriculum):
    trial = loading(lambda: data.DataLoader(torch.arange(6), batch_sampler=Reusing(make([0, 0]))))
    driver = same_when_restored(trial, tmp_path, 3, curriculum_epochs=curriculum)
    assert driver.column("batch") == [[0, 1], [2, 3], [4, 5]]
    assert driver.validate() == {"batch": 2.5}


def test_in_scheme_1_a_reused_list_gives_its_last_contents(tmp_path):
    trial = loading(lambda: data.DataLoader(torch.arange(6), batch_sampler=Reusing([0, 0])))
    driver = Driver(trial, tmp_path, scheme=1)
    driver.train(3)
    assert driver.column("batch") == [[4, 5]] * 3


class Lazy:
    def __init__(self, length):
        self.length, self.generator = length, torch.Generator().manual_seed(7)

    def __iter__(self):
        for _ in range(self.length):
            yield random.random(), torch.randint(1 << 60, (), generator=self.generator).item()


@pytest.fixture
def draws(tmp_path, monkeypatch):
    """A function that returns what a lazy sampler draws in one pass, with one batch per chunk."""
    monkeypatch.setattr(order, "_CHUNK", 1)
    setup = Driver(Small, tmp_path).engine._setup

    def draw(scheme, number, length):
        loader = data.DataLoader((), None, sampler=Lazy(length))
        seed = Seeds(0, setup.device).stream("order")
        drawn = order.BatchOrder(loader, seed, evolve(setup, engine_scheme=scheme), True, length)
        return list(drawn.one_pass(number))

    return draw


def test_the_seeds_of_a_long_pass_do_not_wrap(draws):
    old, new = draws(1, 3, 4100), draws(2, 3, 4100)
    assert old[4096:] == old[:4]
    assert new[:4096] == old[:4096]
    assert len({*itertools.chain(*new)}) == 2 * 4100


def test_a_late_pass_does_not_take_the_seeds_of_an_early_one(draws):
    late = 3 + (1 << 20)
    assert draws(1, late, 3)[:2] == draws(1, 3, 3)[1:]
    assert len({*draws(2, 3, 3), *draws(2, late, 3), *draws(2, late + (1 << 20), 3)}) == 9
    assert draws(2, late, 3)[2] == draws(1, late, 3)[2]
    assert draws(2, late, 1) == draws(1, late, 1)


@pytest.mark.parametrize(("scheme", "seeded"), [(1, False), (2, True)])
def test_loading_in_the_worker_seeds_the_devices_generator(tmp_path, monkeypatch, scheme, seeded):
    stand_in = torch.Generator().manual_seed(1)
    monkeypatch.setattr(torch.cuda, "default_generators", (stand_in,))
    monkeypatch.setattr(
        "trialog._engine.trial.driver.Seeds", lambda seed, _: Seeds(seed, torch.device("cuda:0"))
    )

    def is_seeded(_):
        return torch.tensor(
            [torch.cuda.default_generators[0].initial_seed() == torch.initial_seed()]
        )

    for dataset, workers in ((range(2), 0), (StreamOfThreads(), 0), (range(2), 1)):
        loader = data.DataLoader(dataset, collate_fn=is_seeded, num_workers=workers)
        driver = Driver(loading(lambda: loader), tmp_path, scheme)  # noqa: B023
        driver.train(2)
        driver.close()
        assert driver.column("batch") == [[seeded and not workers]] * 2
