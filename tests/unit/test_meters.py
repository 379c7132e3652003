"""`trialog.metrics` outside a trial."""

import subprocess
import sys
import time

import numpy as np
import pytest
import torch

import trialog
from trialog import metrics


@pytest.fixture(autouse=True)
def clean_slate():
    yield
    metrics.reset()


@pytest.fixture
def clock(monkeypatch):
    now = [100.0]
    monkeypatch.setattr("trialog._meters.kinds.time", fake := type(time)("time"))
    monkeypatch.setattr("trialog.metrics.time", fake)
    fake.perf_counter = lambda: now[0]
    return now


def values(name="default"):
    return metrics.get_smoothed_values(name)


def test_a_named_aggregate_goes_on_at_each_entry():
    with metrics.aggregate("name"):
        metrics.log_scalar("x", 1)
    metrics.log_scalar("x", 3)
    with metrics.aggregate("name"):
        metrics.log_scalar("x", 2)
    assert (values("name"), values()) == ({"x": 1.5}, {"x": 2})


def test_an_aggregate_entered_twice_counts_each_value_once():
    with metrics.aggregate("name"):
        metrics.log_scalar("x", 1)
        with metrics.aggregate() as unnamed, metrics.aggregate("name"):
            metrics.log_scalar("x", 2)
        metrics.log_scalar("x", 6)
    assert (values("name"), unnamed.get_smoothed_values()) == ({"x": 3}, {"x": 2})


def test_a_new_root_hides_its_values_from_what_was_open():
    @metrics.aggregate("inner", new_root=True)
    def work():
        metrics.log_scalar_sum("x", 10)

    with metrics.aggregate("outer"):
        work()
        work()
        metrics.log_scalar_sum("x", 1)
    assert [values(name)["x"] for name in ("inner", "outer", "default")] == [20, 1, 1]


@pytest.mark.parametrize("new_root", [False, True])
def test_an_exception_closes_the_aggregate_and_brings_the_others_back(new_root):
    with metrics.aggregate("outer"):
        with pytest.raises(ZeroDivisionError), metrics.aggregate("inner", new_root):
            metrics.log_scalar("x", 1 / 0)
        metrics.log_scalar("x", 2)
    assert (values("inner"), values("outer"), values()) == ({}, {"x": 2}, {"x": 2})


def test_aggregates_may_close_in_any_order():
    first, second = metrics.aggregate("first"), metrics.aggregate("second")
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    metrics.log_scalar_sum("x", 1)
    second.__exit__(None, None, None)
    metrics.log_scalar_sum("x", 1)
    assert (values("first"), values("second"), values()) == ({}, {"x": 1}, {"x": 2})


def test_weights_rounding_priority_and_hidden_keys():
    metrics.log_derived("twice", lambda meters: 2 * meters["_mean"].avg)
    metrics.log_scalar("latest", 7, weight=0)
    metrics.log_scalar("latest", 8, weight=-1)
    metrics.log_scalar("latest", None)
    for value, weight in ((1, 1), (np.float32(3), torch.tensor([3])), (50, 0)):
        metrics.log_scalar("_mean", value, weight)
        metrics.log_scalar("rounded", value, weight, priority=weight, round=0)
    metrics.log_scalar_sum("large", 2**70)
    expected = [("rounded", 2), ("latest", 8), ("large", 2.0**70), ("twice", 5)]
    assert list(values().items()) == expected
    meter = metrics.get_meter("default", "rounded")
    assert (meter.avg, meter.sum, meter.count, meter.val) == (2.5, 10, 4, 50)


def test_speeds_and_timers(clock):
    metrics.log_stop_time("total", prehook=pytest.fail)
    for seconds in (1, 3):
        metrics.log_speed("pace", 100 * seconds)
        for key in ("total", "each"):
            metrics.log_start_time(key)
        clock[0] += seconds
        if seconds == 1:
            assert values() == {"pace": 0, "total": 1, "each": 1}
        metrics.log_stop_time("total")
        metrics.log_stop_time("each", 4, lambda: clock.append(clock.pop() + 1))
    assert values() == {"pace": 300 / 6, "total": 4, "each": 6 / 8}
    saved = metrics.state_dict()
    clock[0] += 1000
    metrics.load_state_dict(saved)
    assert values() == {"pace": 300 / 6, "total": 4, "each": 6 / 8}


def test_a_reset_clears_values_and_keeps_keys():
    with metrics.aggregate("name"):
        metrics.log_scalar("mean", 1)
        metrics.log_scalar_sum("sum", 1)
        metrics.log_derived("twice", lambda meters: 2 * meters["mean"].avg)
        metrics.log_derived("twice", lambda meters: 0)
    metrics.reset_meter("name", "sum")
    assert values("name") == {"mean": 1, "sum": 0, "twice": 2}
    metrics.reset_meters("name")
    metrics.reset_meters("unknown")
    assert values("name") == {"mean": None, "sum": 0, "twice": None}
    metrics.reset()
    assert (metrics.get_meters("name"), metrics.get_meter("name", "sum")) == (None, None)
    assert values() == {}


def test_after_loading_new_values_reach_what_is_read():
    metrics.log_scalar("x", 1)
    saved = metrics.state_dict()
    metrics.log_scalar("x", 100)
    metrics.load_state_dict(saved)
    metrics.log_scalar("x", 2)
    assert values() == {"x": 1.5}


def test_a_derived_value_outlives_its_function_until_its_inputs_change():
    metrics.log_scalar("x", 1)
    metrics.log_derived("twice", twice := lambda meters: 2 * meters["x"].avg)
    for _ in range(2):
        saved = metrics.state_dict()
        metrics.reset()
        metrics.load_state_dict(saved)
        metrics.log_scalar("other", 0)
        assert values()["twice"] == 2
    metrics.log_scalar("x", 2)
    with pytest.warns(UserWarning, match="twice reads None"):
        assert values()["twice"] is None
    metrics.log_derived("twice", twice)
    assert values()["twice"] == 3


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: values("nowhere"), KeyError, "no aggregate nowhere"),
        (lambda: metrics.get_smoothed_value("default", "y"), KeyError, "logged as y"),
        (lambda: metrics.aggregate("default").__enter__(), trialog.ConfigError, "'default'"),
        (lambda: metrics.log_scalar("y", torch.ones(2)), trialog.ConfigError, r"y .* shape \[2\]"),
        (lambda: metrics.log_scalar("y", "1"), trialog.ConfigError, "y was given '1'"),
        (lambda: metrics.log_scalar("y", 1, None), trialog.ConfigError, "y was given None"),
        (lambda: metrics.log_scalar("y", 1, round=0.1), trialog.ConfigError, "round=0.1"),
        (lambda: metrics.log_scalar(5, 1), trialog.ConfigError, "named 5"),
        (lambda: metrics.log_start_time("x"), trialog.ConfigError, "x is logged as mean and as"),
        (lambda: metrics.log_derived("y", 2), trialog.ConfigError, "y is derived by 2"),
        (
            lambda: (metrics.log_derived("y", lambda meters: meters["y"].avg), values()),
            trialog.ConfigError,
            "y is derived from itself",
        ),
    ],
)
def test_a_mistake_is_refused_by_name(call, error, words):
    metrics.log_scalar("x", 1)
    with pytest.raises(error, match=words):
        call()


class Distant(torch.Tensor):
    """Stands for a tensor on a GPU, and notes each operation on it."""

    is_cpu = False
    calls = []  # noqa: RUF012

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        cls.calls.append(function.__name__)
        return super().__torch_function__(function, types, args, kwargs)


def test_tensors_on_a_device_are_read_late_and_give_the_same_bits():
    numbers = torch.rand(9, generator=torch.Generator().manual_seed(0), requires_grad=True)
    for index, number in enumerate(numbers):
        metrics.log_scalar("near", number, index)
        far = number.clone().as_subclass(Distant)
        metrics.log_scalar("far", number.item() if index == 4 else far, index)
        far.detach().zero_()
    assert not {"item", "tolist", "__bool__", "__float__", "cpu", "to"} & set(Distant.calls)
    held = [each for each in metrics.get_meter("default", "far")._unread if torch.is_tensor(each)]
    assert [each.requires_grad for each in held] == [False] * 8
    assert values()["far"] == values()["near"]
    assert Distant.calls.count("tolist") == 1


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_logging_a_gpu_tensor_does_not_wait_for_the_gpu():
    value = torch.full((), 2.0, device="cuda", requires_grad=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        metrics.log_scalar("x", value * 2, weight=value.long())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert values() == {"x": 4}


def test_it_needs_no_torch():
    script = (
        "import sys, trialog; trialog.metrics.log_scalar('x', 1); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
