"""Updates, schedulers and reducers against values worked out by hand, across restores."""

import pytest
import torch

from support import events, noisy, results, run
from support.driving import Driver, same_under_faults, same_when_restored
from support.trials.one_weight import Reduced, Tally, Validated
from trialog import pytorch

Mode = pytorch.LRScheduler.StepMode


def accumulating(frequency, **more):
    return {"optimizations": {"aggregation_frequency": frequency, **more}}


def test_one_weight_closes_a_quarter_of_its_distance_in_each_batch(tmp_path):
    class Quadratic(Tally):
        def loss(self, batch):
            return (self.weight.sum() - 1) ** 2 / 8

    driver = same_when_restored(Quadratic, tmp_path, 6)
    assert driver.column("weight") == [1 - 0.75 ** (n + 1) for n in range(6)]
    assert driver.column("loss") == [0.75 ** (2 * n) / 8 for n in range(6)]


@pytest.mark.parametrize(
    ("config", "weights"),
    [
        (accumulating(2), [0, 1.5, 1.5, 5, 5, 8, 8]),
        (accumulating(3, average_aggregated_gradients=False), [0, 0, 6, 6, 6, 16, 16]),
        (accumulating([2, 1]), [0, 1.5, 1.5, 5, 10, 11, 13]),
        (accumulating([3]), [0, 0, 2, 2, 6.5, 6.5, 6.5]),
        (accumulating(2) | {"skip_batches": [1]}, [0, None, 2, 6, 6, 9, 9]),
    ],
    ids=["across epochs", "summed", "by epoch", "a short last group", "a skipped batch"],
)
def test_accumulated_gradients_make_one_update(tmp_path, config, weights):
    driver = same_when_restored(Tally, tmp_path, 7, **config)
    assert [row.get("weight") for row in driver.rows] == weights
    trained = [row for row in driver.rows if row.get("weight") is not None]
    before = [0] + [row["weight"] for row in trained[:-1]]
    assert [row["stepped"] for row in trained] == [
        row["weight"] != old for row, old in zip(trained, before, strict=True)
    ]


def test_gradients_are_averaged_before_they_are_clipped(tmp_path):
    class Clipped(Tally):
        def train_batch(self, batch, epoch_idx, batch_idx):
            self.context.backward(self.loss(batch))
            self.context.step_optimizer(self.optimizer, self.clip)
            return {"weight": self.weight.item()}

        def clip(self, parameters):
            torch.nn.utils.clip_grad_value_(parameters, 2)

    driver = Driver(Clipped, tmp_path, **accumulating(2))
    driver.train(4)
    assert driver.column("weight") == [0, 1.5, 1.5, 3.5]


STEP_MODES = [
    (Mode.STEP_EVERY_BATCH, 1),
    (Mode.STEP_EVERY_BATCH, 3),
    (Mode.STEP_EVERY_OPTIMIZER_STEP, 1),
    (Mode.STEP_EVERY_OPTIMIZER_STEP, 2),
    (Mode.STEP_EVERY_EPOCH, 1),
    (Mode.STEP_EVERY_EPOCH, 2),
    (Mode.MANUAL_STEP, 1),
]


class Scheduled(Tally):
    def after_wrapping(self):
        for mode, frequency in STEP_MODES:
            scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.5)
            assert self.context.wrap_lr_scheduler(scheduler, mode, frequency) is scheduler

    def train_batch(self, batch, epoch_idx, batch_idx):
        steps = [each.scheduler.last_epoch for each in self.context.lr_schedulers]
        rate = self.optimizer.param_groups[0]["lr"]
        return super().train_batch(batch, epoch_idx, batch_idx) | {"steps": steps, "rate": rate}


@pytest.mark.parametrize(
    ("frequency", "expected"),
    [
        (2, "00224466889 00001122223 00112233445 00001111222 00001111112 00000000001 00000000000"),
        (
            [2, 3],
            "00224555889 00001111223 00112333445 00001111222 00000111112 00000000001 00000000000",
        ),
    ],
)
def test_each_step_mode_steps_when_it_should(tmp_path, frequency, expected):
    """`expected` has a word for each of STEP_MODES, with a digit for each batch.

    The digit is the number of scheduler steps taken before that batch, capped at 9.
    """
    driver = same_when_restored(Scheduled, tmp_path, 11, **accumulating(frequency))
    by_mode = zip(*driver.column("steps"), strict=True)
    assert ["".join(str(min(n, 9)) for n in steps) for steps in by_mode] == expected.split()
    assert driver.column("rate") == [0.5 ** sum(steps) for steps in driver.column("steps")]


def test_the_context_knows_where_an_epoch_starts_and_ends(tmp_path):
    class Asking(Tally):
        def train_batch(self, batch, epoch_idx, batch_idx):
            context = self.context
            at = context.current_train_batch(), context.current_train_epoch()
            assert at == (batch_idx, epoch_idx)
            return {"at": [epoch_idx, context.is_epoch_start(), context.is_epoch_end()]}

    config = {"records_per_epoch": 5, "hyperparameters": {"global_batch_size": 2}}
    driver = same_when_restored(Asking, tmp_path, 5, **config)
    assert driver.column("at") == [[0, 1, 0], [0, 0, 1], [1, 1, 0], [1, 0, 0], [1, 0, 1]]


def test_each_built_in_reducer_gives_the_value_of_the_whole_set(tmp_path):
    class EachWay(Validated):
        def evaluate_batch(self, batch, batch_idx):
            return {"AVG": batch.mean(), "SUM": batch, "MAX": batch_idx, "MIN": batch.numpy() - 1}

        def evaluation_reducer(self):
            return {each.name: each for each in pytorch.Reducer}

    assert Driver(EachWay, tmp_path).validate() == {"AVG": 4.5, "SUM": 45, "MAX": 2, "MIN": -1}


def test_a_step_averages_its_batches_and_passes_over_none(tmp_path):
    class Sparse(Tally):
        batch_size = 2

        def train_batch(self, batch, epoch_idx, batch_idx):
            return {"sum": batch.sum(), "some": batch_idx or None, "all": batch, "text": "a"}

    step = Driver(Sparse, tmp_path).train(3)
    assert step.avg_metrics == {"sum": 5, "some": 1.5, "all": 3, "text": None}
    assert step.num_inputs == 5


def test_a_custom_reducer_starts_afresh_in_each_workload_and_survives_a_restore(tmp_path):
    driver = Driver(Reduced, tmp_path)
    assert driver.train(3, restoring=True).avg_metrics["seen"] == [1, 2, 3]
    assert driver.validate() == {"error": 4.5, "seen": [2, 4, 4]}
    assert driver.train(3, restoring=True).avg_metrics["seen"] == [1, 4, 5]
    assert "seen" not in driver.rows[0]


def test_a_step_with_a_custom_reducer_is_suspended_in_its_middle(runtime, tmp_path):
    same_under_faults(runtime, tmp_path, {"entrypoint": "one_weight:Reduced"})
    [suspended] = events(tmp_path / "disturbed", "WorkloadSuspended")
    assert suspended.response.batches_done == 2


def test_a_step_whose_reducer_cannot_be_saved_runs_to_its_end(runtime, tmp_path):
    config = noisy({"entrypoint": "one_weight:Reduced", "data.unsavable": True})
    state = run(runtime, tmp_path, config, faults=["kill-worker@batch=5", "preempt@batch=6"])
    assert (state.status, state.steps_completed, state.last_ckpt) == ("preempted", 8, 8)
    assert [row["metrics"]["count"] for row in results(tmp_path)["training"]] == [4, 4]
