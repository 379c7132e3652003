"""The signatures and names that trials written for Determined use."""

import copy

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import trialog
from support import cli, noisy, run
from support.driving import Driver, same_when_restored
from support.trials.unlisted import Small
from trialog import pytorch, workload
from trialog._engine.metrics import tensorboard
from trialog._errors import ConfigError
from trialog._inspect.summary import TrialSummary
from trialog._store.locating import folder_at
from trialog.tensorboard.metric_writers.pytorch import TorchWriter


def test_hyperparameters_are_passed_only_to_an_init_that_requires_them(tmp_path):
    class Requires(Small):
        def __init__(self, context: trialog.TrialContext, hparams):
            super().__init__(context)
            self.hparams = hparams

    class HasDefault(Requires):
        def __init__(self, context, hparams=None):
            super().__init__(context, hparams)

    trial = Driver(Requires, tmp_path, hyperparameters={"lr": 1}).trial
    assert trial.hparams == {"lr": 1}
    assert isinstance(trial.context, trialog.TrialContext)
    assert Driver(HasDefault, tmp_path, hyperparameters={"lr": 1}).trial.hparams is None


def with_train_batch(method):
    return type("Named", (Small,), {"train_batch": method})


@pytest.mark.parametrize(
    "method",
    [
        lambda self, data, epoch, step: {"at": [epoch, step]},
        lambda self, batch, _, batch_idx: {"at": [_, batch_idx]},
        lambda self, *values: {"at": values[1:]},
        lambda self, batch_idx, epoch_idx, batch: {"at": [epoch_idx, batch_idx]},
        lambda self, *values, **named: {"at": [named["epoch_idx"], named["batch_idx"]]},
    ],
)
def test_train_batch_is_called_by_keyword_if_it_can_be_and_else_in_order(method, tmp_path):
    driver = Driver(with_train_batch(method), tmp_path)
    driver.train(8)
    assert driver.column("at")[-1] == [1, 7]


@pytest.mark.parametrize(
    ("method", "fault"),
    [
        (lambda self, batch, batch_idx, optimizer_idx: {}, "batch_idx stands in the place"),
        (lambda self, data, step, epoch: {}, "epoch stands in the place of batch_idx"),
        (lambda self, batch, model, epoch_idx, batch_idx: {}, "missing a required argument"),
    ],
)
def test_parameters_that_would_get_the_wrong_values_are_refused(method, fault, tmp_path):
    with pytest.raises(ConfigError, match=fault):
        Driver(with_train_batch(method), tmp_path)


@pytest.mark.parametrize(
    ("method", "mean"),
    [
        (lambda self, data, number: {"at": number}, 0.5),
        (lambda self, data, scale=3: {"at": scale}, 3),
        (lambda self, data, scale=3, batch_idx=0: {"at": scale * batch_idx}, 1.5),
    ],
)
def test_evaluate_batch_gets_its_index_if_it_names_or_requires_it(method, mean, tmp_path):
    trial_class = type("Named", (Small,), {"evaluate_batch": method})
    assert Driver(trial_class, tmp_path).validate() == {"at": mean}


def test_a_torch_writer_writes_through_the_trials_writer(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(tensorboard, "get_class_writer", None)
    writers = []

    class Writes(Small):
        def build(self):
            self.logger = TorchWriter()
            writers.append(self.logger.writer)

        def factor(self, batch, batch_idx):
            self.late = TorchWriter()
            self.logger.add_scalar("at", batch_idx, batch_idx)
            return 1.0

    driver = Driver(Writes, tmp_path)
    for replaying in (False, True, False):
        driver.engine.progress.replaying = replaying
        driver.train(1)
        driver.restore()
    for each in writers:
        each.close()
    written = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("at")
    assert sorted(each.step for each in written) == [0, 2]
    assert isinstance(driver.trial.late, TorchWriter)
    assert not [each for each in caplog.records if each.name == "trialog"]


def test_workloads_take_a_count_of_batches_and_ignore_it():
    assert workload.train_workload(1, 5, total_batches_processed=7) == workload.train_workload(1, 5)
    for make in (workload.validation_workload, workload.checkpoint_workload):
        assert make(2, total_batches_processed=7) == make()


@pytest.mark.parametrize(
    ("statement", "error", "advice"),
    [
        ("from trialog import experimental", ImportError, "trialog run CONFIG"),
        ("from trialog.pytorch import Trainer", ImportError, "trialog.run"),
        ("trialog.get_cluster_info()", AttributeError, "context"),
        ("pytorch.Batch(3)", AttributeError, "max_length"),
        ("context.get_tensorboard_path()", AttributeError, "get_output_dir"),
        ("context.distributed.get_num_agents()", AttributeError, "get_cross_size"),
        ("from trialog import misspelt", ImportError, "cannot import name 'misspelt'"),
        ("context.misspelt", AttributeError, "'PyTorchTrialContext' object has no attribute"),
    ],
)
def test_a_name_that_is_left_out_says_what_to_use(statement, error, advice, tmp_path):
    context = Driver(Small, tmp_path).trial.context
    with pytest.raises(error, match=advice):
        exec(statement, {"trialog": trialog, "pytorch": pytorch, "context": context})


def test_in_a_worker_so_does_a_submodule(runtime, tmp_path):
    (tmp_path / "ported.py").write_text("from trialog.experimental import client")
    with pytest.raises(trialog.TrialFailed, match=r"no experimental.*trialog\.read"):
        run(runtime, tmp_path / "trial", noisy({"entrypoint": "ported:Trial"}, tmp_path))


def test_such_names_are_absent_to_code_that_only_looks(tmp_path):
    context = same_when_restored(Small, tmp_path, 2).trial.context
    assert not hasattr(trialog, "experimental")
    assert not hasattr(pytorch, "Trainer")
    assert not hasattr(copy.copy(context), "get_tensorboard_path")
    assert copy.copy(context.distributed).get_size() == 1


def test_a_reducers_tensor_of_one_element_is_logged_as_it_is_and_read_as_a_number(
    runtime, tmp_path
):
    overrides = {"searcher.metric": "best", "min_validation_period": 4}
    folder = tmp_path / "trial"
    state = run(runtime, folder, noisy(overrides | {"entrypoint": "one_element:OneElement"}))
    assert (state.status, state.steps_completed) == ("stopped", 20)
    assert (state.best.steps_completed, state.best.metric) == (12, 0)
    assert state.validation_metrics["best"] == [[8]]
    assert TrialSummary(folder_at(folder), 100).validation.by_name["best"].latest == 8
    cli("metrics", folder, "--tensorboard", tmp_path / "board")
    board = EventAccumulator(str(tmp_path / "board")).Reload()
    for tag in ("training/best", "validation/best"):
        assert [each.value for each in board.Scalars(tag)] == [8, 4, 0, 4, 8]
