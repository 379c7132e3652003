"""Measuring and moving batches of every shape."""

import collections
import dataclasses
import types

import numpy as np
import pytest
import torch

from support.driving import Driver
from support.trials.one_weight import Tally
from trialog.pytorch import DataLoader, data_length, to_device

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Record:
    x: object
    label: str = "kept"


@pytest.mark.parametrize(
    ("batch", "length"),
    [
        (torch.zeros(3, 2), 3),
        (np.zeros(4), 4),
        ({"x": torch.zeros(3), "y": torch.zeros(9)}, 3),
        (collections.UserDict(x=[1, 2]), 2),
        (Pair(np.zeros(3), None), 3),
        (Record(torch.zeros(6)), 6),
        ([{"x": 0, "y": 0}], 2),
        (["hello"], 5),
        ([torch.zeros(7, 2), torch.zeros(1)], 7),
    ],
)
def test_the_length_of_a_batch_is_that_of_its_first_member(batch, length):
    assert data_length(batch) == length


@pytest.mark.parametrize(
    "batch", [{}, [], (), torch.tensor(1), [torch.tensor(1)], np.array(1), "text", 3, [3], None]
)
def test_a_batch_with_no_length_asks_for_get_batch_length(batch):
    is_empty = isinstance(batch, dict | list | tuple) and not batch
    with pytest.raises(ValueError if is_empty else TypeError, match="Define get_batch_length"):
        data_length(batch)


CONTAINERS = {
    "list": (lambda x: [x], lambda batch: batch[0]),
    "tuple": (lambda x: ("text", (x,)), lambda batch: batch[1][0]),
    "named tuple": (lambda x: Pair(x, None), lambda batch: batch.x),
    "dataclass": (Record, lambda batch: batch.x),
    "default dict": (lambda x: collections.defaultdict(list, x=x), lambda batch: batch["x"]),
    "user dict": (lambda x: collections.UserDict(x=x), lambda batch: batch["x"]),
    "read-only mapping": (lambda x: types.MappingProxyType({"x": x}), lambda batch: batch["x"]),
}


@pytest.mark.parametrize(("pack", "unpack"), CONTAINERS.values(), ids=CONTAINERS)
def test_a_container_is_moved_as_a_copy_of_its_own_type(pack, unpack):
    batch = pack(torch.zeros(2))
    moved = to_device(batch, "meta")
    assert type(moved) is type(batch)
    assert (unpack(moved).device.type, unpack(batch).device.type) == ("meta", "cpu")


def test_numeric_arrays_become_tensors_and_anything_with_to_is_moved():
    class InPlace:
        def to(self, device):
            self.device = device

    words, own = np.array(["a"]), InPlace()
    numbers, flags, text, moved = to_device(
        [np.arange(3)[::-1], np.ones(1, bool), words, own], "cpu"
    )
    assert (numbers.tolist(), type(numbers), flags.dtype) == ([2, 1, 0], torch.Tensor, torch.bool)
    assert text is words
    assert (moved, own.device) == (own, "cpu")


@pytest.mark.parametrize(("automatic", "kind"), [(True, "Tensor"), (False, "ndarray")])
def test_a_trial_may_move_and_measure_its_batches_itself(tmp_path, automatic, kind):
    class Arrays(Tally):
        def after_wrapping(self):
            if not automatic:
                self.context.experimental.disable_auto_to_device()

        def build_training_data_loader(self):
            return DataLoader(range(4), 2, collate_fn=np.array)

        def get_batch_length(self, batch):
            return 7

        def train_batch(self, batch, epoch_idx, batch_idx):
            return {"kind": type(batch).__name__}

    driver = Driver(Arrays, tmp_path)
    assert driver.train(1).num_inputs == 7
    assert driver.column("kind") == [kind]
