"""Each wrong use of the context gets an error that names it. See also test_bad_trials.py."""

import pytest
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR

from support.driving import Driver
from support.trials.one_weight import Count, Validated
from trialog import TrialogError, pytorch
from trialog._failures import DescribedError

Mode = pytorch.LRScheduler.StepMode
MANUAL = Mode.MANUAL_STEP


def scaler():
    return torch.amp.GradScaler("cpu")


def sgd(trial):
    return torch.optim.SGD(trial.model.parameters())


def twice(function, *arguments):
    function(*arguments)
    function(*arguments)


def early(call):
    return {"before_wrapping": lambda t: call(t.context)}


def built(call):
    return {"after_wrapping": lambda t: call(t, t.context)}


def training(call):
    return {"train_batch": lambda t, batch, epoch_idx, batch_idx: call(t, t.context)}


def evaluating(call):
    return {"evaluate_batch": lambda t, batch: call(batch)}


def validating_on(loaders):
    return {"build_validation_data_loader": lambda t: loaders}


def no_optimizer(trial, context):
    context.wrap_model(torch.nn.Linear(1, 1))


LOADER = pytorch.DataLoader([1.0])
ACCUMULATING = {"optimizations": {"aggregation_frequency": 2}}
FP16 = {"optimizations": {"precision": "fp16"}}
SEARCHING = {"searcher": {"max_length": 1, "metric": "error"}}

# Each key is what the message must say. Its value has the methods to replace, and then any config.
MISUSES = {
    "has no optimizer": [{"__init__": no_optimizer}],
    "wrap_model takes a torch.nn.Module, not str": [early(lambda c: c.wrap_model("net"))],
    "Two models are named 'a'": [built(lambda t, c: twice(c.wrap_model, t.model, "a"))],
    "optimizer was wrapped twice": [built(lambda t, c: c.wrap_optimizer(t.optimizer))],
    "exactly one of evaluate_batch": [{"evaluate_batch": pytorch.PyTorchTrial.evaluate_batch}],
    "scheduler's optimizer is not wrapped": [
        built(lambda t, c: c.wrap_lr_scheduler(StepLR(sgd(t), 1), MANUAL))
    ],
    "Wrap it with MANUAL_STEP": [
        built(lambda t, c: c.wrap_lr_scheduler(ReduceLROnPlateau(t.optimizer), Mode(1)))
    ],
    "step_mode is 2": [built(lambda t, c: c.wrap_lr_scheduler(StepLR(t.optimizer, 1), 2))],
    "frequency is 0": [built(lambda t, c: c.wrap_lr_scheduler(StepLR(t.optimizer, 1), MANUAL, 0))],
    "already has a scaler": [early(lambda c: twice(c.wrap_scaler, scaler()))],
    "only one of wrap_scaler": [early(lambda c: c.wrap_scaler(scaler())), FP16],
    "Call wrap_scaler or use_amp before": [built(lambda t, c: c.wrap_scaler(scaler()))],
    "use_amp before wrap_model": [built(lambda t, c: c.experimental.use_amp())],
    r"Call context.backward\(loss\)": [training(lambda t, c: c.step_optimizer(t.optimizer)), FP16],
    "auto_zero_grads=False": [
        training(lambda t, c: c.step_optimizer(t.optimizer, auto_zero_grads=False)),
        ACCUMULATING,
    ],
    "one for each of error": [{"evaluation_reducer": lambda t: {"loss": pytorch.Reducer.SUM}}],
    "evaluation_reducer returned {'error': 'sum'}": [
        {"evaluation_reducer": lambda t: {"error": "sum"}}
    ],
    "global_batch_size is missing": [early(lambda c: c.get_global_batch_size())],
    "global_batch_size is '8'": [
        early(lambda c: c.get_per_slot_batch_size()),
        {"hyperparameters": {"global_batch_size": "8"}},
    ],
    "global_batch_size is 1, .* at least 2": [
        early(lambda c: c.get_per_slot_batch_size()),
        {"hyperparameters": {"global_batch_size": 1}, "resources": {"slots_per_trial": 2}},
    ],
    r"gave \['2'\] for batch 2 and \['4'\]": [evaluating(lambda batch: {str(len(batch)): 0})],
    "no hyperparameter 'rate'; the config has lr": [
        early(lambda c: c.get_hparam("rate")),
        {"hyperparameters": {"lr": 1}},
    ],
    "evaluate_batch returned Tensor": [evaluating(lambda batch: batch)],
    "validation loader is empty": [validating_on(pytorch.DataLoader([]))],
    "build_validation_data_loader returned list": [validating_on([1.0])],
    "Name each validation set": [validating_on({1: LOADER})],
    "such as a/error": [validating_on({"a": LOADER}), SEARCHING],
    "searcher metric error is 'low'": [evaluating(lambda batch: {"error": "low"}), SEARCHING],
    "reducer was wrapped twice": [early(lambda c: twice(c.wrap_reducer, Count()))],
    "wrap_reducer got 3": [early(lambda c: c.wrap_reducer(3))],
    "reducer named returned dict": [early(lambda c: c.wrap_reducer(lambda _: {}, "named"))],
    "reducer with no name returned int": [early(lambda c: c.wrap_reducer(len))],
    "set_stop_requested takes a bool": [early(lambda c: c.set_stop_requested(1))],
    "No batch has begun": [early(lambda c: c.is_epoch_end())],
    "dict of names to PyTorchCallbacks": [{"build_callbacks": lambda t: [print]}],
    "no Apex": [early(lambda c: c.configure_apex_amp())],
    "no profiler": [early(lambda c: c.set_profiler())],
}


@pytest.mark.parametrize("message", MISUSES)
def test_a_misuse_is_named(tmp_path, message):
    methods, config, *_ = *MISUSES[message], {}
    with pytest.raises(
        (TrialogError, ValueError, DescribedError), match=message.replace("'", r"\\?'")
    ):
        driver = Driver(type("Wrong", (Validated,), methods), tmp_path, **config)
        driver.train(1)
        driver.validate()


def test_a_batch_size_that_the_slots_do_not_divide_is_rounded_with_a_warning(tmp_path):
    config = {"hyperparameters": {"global_batch_size": 7}, "resources": {"slots_per_trial": 2}}
    context = Driver(Validated, tmp_path, **config).trial.context
    with pytest.warns(UserWarning, match="7 is rounded down to 6"):
        assert (context.get_global_batch_size(), context.get_per_slot_batch_size()) == (6, 3)
