"""A trial's mistakes are named with a way out, and its odd but ordinary metrics are kept."""

import math

import pytest

import trialog
from support import events, noisy, results, run

MISTAKES = {
    "nowhere:Trial": "no module nowhere.*Correct the entrypoint",
    "broken:Missing": "defines no Missing",
    "broken:Unrelated": "not a subclass of trialog.pytorch.PyTorchTrial",
    "broken:Unfinished": "lacks build_training_data_loader, train_batch",
    "broken:NoContext": r"must define __init__\(self, context\)",
    "broken:OtherNames": r"must define train_batch\(self, batch, epoch_idx, batch_idx\)",
    "broken:NothingWrapped": "context.wrap_model",
    "broken:StrayOptimizer": "context.wrap_optimizer",
    "broken:TwoEvaluations": "exactly one of evaluate_batch and evaluate_full_dataset",
    "broken:HalfState": "both state_dict and load_state_dict",
    "broken:NoLoader": "returned Augmented",
    "broken:EmptyLoader": "loader is empty.*drop_last",
    "broken:ReturnsNothing": "train_batch returned NoneType",
    "broken:OtherMetric": r"searcher.metric is error, but validation gave \['accuracy'\]",
}


@pytest.mark.parametrize("entrypoint", MISTAKES)
def test_a_wrong_trial_class_is_refused_at_the_first_try(runtime, tmp_path, entrypoint):
    with pytest.raises(trialog.TrialogError, match=MISTAKES[entrypoint]):
        run(runtime, tmp_path, noisy({"entrypoint": entrypoint}), until=1)
    assert len(events(tmp_path, "WorkloadFailed", "WorkerLost")) <= 1


def test_a_trial_that_never_started_takes_a_corrected_config(runtime, undisturbed, tmp_path):
    with pytest.raises(trialog.TrialFailed):
        run(runtime, tmp_path, noisy({"entrypoint": "broken:Unrelated"}))
    run(runtime, tmp_path, noisy(), retry=True)
    assert results(tmp_path) == undisturbed


@pytest.mark.parametrize("loader_workers", [0, 1])
def test_an_error_in_the_data_set_names_its_batch_and_samples(runtime, tmp_path, loader_workers):
    config = noisy({"entrypoint": "broken:BadSample", "data.loader_workers": loader_workers})
    with pytest.raises(trialog.TrialFailed, match=r"(?s)at batch 2.*in __getitem__") as raised:
        run(runtime, tmp_path, config)
    failure = raised.value.failure
    assert (failure.type, list(failure.sample_indices)) == ("KeyError", [8, 9, 10, 11])


def reporting(metrics, overrides=None):
    return noisy({"entrypoint": "varied:Reports", "data.metrics": metrics} | (overrides or {}))


ORDINARY = {
    "np.float32(0.5)": 0.5,
    "np.longdouble(0.25)": 0.25,
    "np.int64(-3)": -3,
    "np.uint64(2**64 - 1)": 2**64 - 1,
    "np.bool_(True)": True,
    "np.str_('né')": "né",
    "np.array(2.0)": 2.0,
    "np.eye(2, dtype=np.float16)": [[1.0, 0.0], [0.0, 1.0]],
    "torch.ones((), dtype=torch.bfloat16, requires_grad=True) * 1.5": 1.5,
    "torch.tensor(2.0).to(torch.float8_e4m3fn)": 2.0,
    "torch.tensor(1j)": {"real": 0.0, "imag": 1.0},
    "torch.tensor([True, False])": [True, False],
    "torch.nn.Parameter(torch.ones(1))": [1.0],
    "torch.zeros(0)": [],
    "'text'": "text",
    "'half a pair \\ud800'": "half a pair \ud800",
    "None": None,
    "math.nan": math.nan,
    "-math.inf": -math.inf,
    "1e308": 1e308,
    "{0: 0.5, np.int64(1): torch.tensor(0.25)}": {0: 0.5, 1: 0.25},
}


def test_odd_but_ordinary_metrics_read_back_from_the_log(runtime, tmp_path):
    metrics = ", ".join(f"{each!r}: {each}" for each in ORDINARY)
    run(runtime, tmp_path, reporting(f"{{{metrics}}}"), until=2)
    got = results(tmp_path)
    assert [repr(row["metrics"]) for row in got["batch"]] == [repr(ORDINARY)] * 2
    averages, reduced = got["training"][0]["metrics"], got["validation"][0]["metrics"]
    assert (averages["np.float32(0.5)"], averages["'text'"]) == (0.5, None)
    assert (reduced["np.int64(-3)"], reduced["'text'"]) == (-3, "text")
    assert reduced["{0: 0.5, np.int64(1): torch.tensor(0.25)}"] == {0: 0.5, 1: 0.25}


UNSTORABLE = {
    "2**70": "The metric odd does not fit in 64 bits",
    "{'inner': [object()]}": r"The metric odd.inner\[0\] is of type object",
    "torch.zeros(1000, 1000)": "The metric odd holds over",
    "{(1, 2): 3}": "The metric odd has the key",
    "torch.eye(2).to_sparse()": "The metric odd",
}


@pytest.mark.parametrize("value", UNSTORABLE)
def test_a_metric_that_cannot_be_stored_is_named_and_never_logged(runtime, tmp_path, value):
    with pytest.raises(trialog.TrialFailed, match=f"(?s)at batch 5.*{UNSTORABLE[value]}"):
        run(runtime, tmp_path, reporting(f"{{'odd': {value} if batch_idx == 5 else 0}}"))
    state = trialog.read(tmp_path).state
    assert (state.status, state.steps_completed, state.restarts) == ("failed", 4, 0)


@pytest.mark.parametrize(
    ("value", "find"),
    [("(n for n in ())", True), ("random.Random()", False), ("np.array([None])", False)],
)
def test_state_that_cannot_be_saved_is_named_at_the_first_save(runtime, tmp_path, value, find):
    state = f"{{'odd': [{value}]}}"
    config = noisy({"entrypoint": "varied:Keeps", "data.state": state, "state.find": find})
    with pytest.raises(trialog.TrialFailed, match=r"Cannot save trial\['kept'\]\['odd'\]\[0\]"):
        run(runtime, tmp_path, config)
    state = trialog.read(tmp_path).state
    assert (state.steps_completed, state.checkpoints, state.restarts) == (8, (), 0)


def test_a_loss_that_is_not_finite_can_fail_its_step(runtime, tmp_path):
    config = reporting("{'loss': math.inf if batch_idx == 6 else 1}", {"recovery.on_nan": "fail"})
    with pytest.raises(trialog.TrialFailed, match="loss of batch 6 is not finite"):
        run(runtime, tmp_path, config)
    assert trialog.read(tmp_path).state.steps_completed == 4
