"""Kernels that are chosen by timing, and CUDA's ways to say that memory ran out, with no GPU."""

import sys
import types

import pytest
import torch
from torch.backends import cudnn

from support import noisy, results, run
from support.driving import Driver
from support.trials.models import Small
from trialog._failures import describe

OFF = {"reproducibility": {"deterministic": "off"}}


@pytest.fixture(autouse=True)
def benchmark_off():
    yield
    cudnn.benchmark = False


def benchmarking(where):
    class Benchmarking(Small):
        def __init__(self, context):
            super().__init__(context)
            if where == "build":
                cudnn.benchmark = True

        def train_batch(self, batch, epoch_idx, batch_idx):
            if where == "flags":
                with cudnn.flags(benchmark=True):
                    return {"on": cudnn.benchmark}
            if where == "batch":
                cudnn.benchmark = True
            return {"on": cudnn.benchmark}

    return Benchmarking


@pytest.mark.filterwarnings("ignore:.*TF32")
@pytest.mark.parametrize("where", ["build", "batch", "flags"])
@pytest.mark.parametrize(
    ("options", "on", "notice"),
    [({}, False, "keeps it off"), ({"scheme": 1}, True, "It stays on"), (OFF, True, None)],
)
def test_benchmark_never_wins_in_silence(tmp_path, caplog, where, options, on, notice):
    driver = Driver(benchmarking(where), tmp_path, **options)
    driver.train(2)
    assert driver.column("on") == [on] * 2
    notices = [each for each in caplog.messages if "cudnn" in each]
    assert [notice in each for each in notices] == [True] * bool(notice)


def test_benchmark_at_import_is_overruled_and_the_host_hears_of_it(runtime, tmp_path, caplog):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/timed.py").write_text(
        "import torch\n"
        "from trialog import pytorch\n"
        "torch.backends.cudnn.benchmark = True\n"
        "class Timed(pytorch.PyTorchTrial):\n"
        "    def __init__(self, context):\n"
        "        model = context.wrap_model(torch.nn.Linear(1, 1))\n"
        "        context.wrap_optimizer(torch.optim.SGD(model.parameters()))\n"
        "    def build_training_data_loader(self):\n"
        "        return pytorch.DataLoader(range(2))\n"
        "    def train_batch(self, batch, epoch_idx, batch_idx):\n"
        "        return {'on': torch.backends.cudnn.benchmark}\n"
    )
    overrides = {"entrypoint": "timed:Timed", "searcher.metric": None, "min_validation_period": 0}
    run(runtime, tmp_path / "run", noisy(overrides, tmp_path / "code"), until=1)
    assert results(tmp_path / "run")["batch"][0]["metrics"] == {"on": False}
    assert sum("cudnn.benchmark" in each for each in caplog.messages) == 1


@pytest.mark.parametrize(
    ("config", "options", "notices"),
    [({}, {}, 1), ({"deterministic": True}, {}, 0), ({}, OFF, 0)],
    ids=["torch 2.9", "a later torch", "determinism is off"],
)
def test_inductor_with_no_deterministic_mode_gets_a_notice(
    tmp_path, caplog, monkeypatch, config, options, notices
):
    driver = Driver(Small, tmp_path, **options)
    driver.train(1)
    assert not caplog.messages
    monkeypatch.setitem(sys.modules, "torch._inductor.compile_fx", types.SimpleNamespace())
    monkeypatch.setitem(sys.modules, "torch._inductor.config", types.SimpleNamespace(**config))
    driver.train(1)
    driver.validate()
    assert sum("torch 2.10 or later" in each for each in caplog.messages) == notices


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (torch.AcceleratorError("CUDA error: out of memory"), "out_of_memory"),
        (RuntimeError("Triton Error [CUDA]: out of memory"), "out_of_memory"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling"), "out_of_memory"),
        (RuntimeError("CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), "out_of_memory"),
        (torch.AcceleratorError("CUDA error: an illegal memory access"), "exception"),
        (RuntimeError("The replay buffer is out of memory slots"), "exception"),
    ],
)
def test_cudas_own_words_for_out_of_memory_are_known(error, kind):
    assert describe(error).kind == kind
