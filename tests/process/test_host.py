"""The program that embeds trialog is left alone, whatever kind of program it is."""

import re
import subprocess
import sys

import pytest

import trialog
from support import CHECKOUT, NOISY, TRIALS, results, run

TIDY_HOST = """
import asyncio, logging, os, resource, signal, sys
import psutil, trio

def surroundings():
    wakeup = signal.set_wakeup_fd(-1)
    signal.set_wakeup_fd(wakeup)
    loggers = logging.root, logging.getLogger("trialog")
    return {
        "handlers": [signal.getsignal(each) for each in signal.valid_signals()],
        "blocked": signal.pthread_sigmask(signal.SIG_BLOCK, []),
        "wakeup": wakeup,
        "logging": [(each.level, each.propagate, each.handlers[:]) for each in loggers],
        "folder": os.getcwd(),
        "environment": dict(os.environ),
        "imports": (sys.path[:], sys.meta_path[:], "torch" in sys.modules),
        "hooks": (sys.excepthook, sys.stdout, sys.stderr),
        "limit": resource.getrlimit(resource.RLIMIT_NOFILE),
    }

def check(before):
    now = surroundings()
    assert now == before, [key for key in now if now[key] != before[key]]

async def under_trio():
    before = surroundings()
    async with trialog.open_runtime(1) as runtime, runtime.open_trial("trial") as trial:
        assert (await trial.run()).status == "completed"
        check(before)

async def under_asyncio():
    before = surroundings()
    async with trialog.aio.open_runtime(1) as runtime, runtime.open_trial("trial") as trial:
        assert (await trial.run()).status == "completed"
        check(before)
    assert trialog.run(config, "trial").status == "completed"  # As in a notebook's running loop.

before = surroundings()
import trialog
config = trialog.Config.from_dict(VALUES, ROOT)
with trialog.sync.open_runtime(journal="journal") as runtime:
    with runtime.open_trial("trial", config) as trial:
        runtime.record("metric", trial.run().metric)
        check(before)
        runtime.fork("trial", "fork")
trio.run(under_trio)
asyncio.run(under_asyncio())
assert trialog.read("trial").state.status == "completed"
check(before)
assert not psutil.Process().children()
"""

TRIAL = """
import torch
from trialog import pytorch

WIDTH = 256

def data():
    return torch.ones(8, WIDTH)

class Inline(pytorch.PyTorchTrial):
    def __init__(self, context):
        super().__init__(context)
        self.context = context
        self.model = context.wrap_model(torch.nn.Linear(WIDTH, WIDTH))
        self.optimizer = context.wrap_optimizer(torch.optim.SGD(self.model.parameters(), 0.1))

    def build_training_data_loader(self):
        return pytorch.DataLoader(data(), 4)

    def train_batch(self, batch, epoch_idx, batch_idx):
        print("threads:", torch.get_num_threads())
        loss = (self.model(batch) @ self.model.weight @ self.model.weight).square().mean()
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        return {"loss": loss, "width": WIDTH}
"""

CARELESS_HOST = """
import trialog
with open("starts", "a") as starts:
    starts.write("x")
torch.set_num_threads(2)
torch.ones(512, 512) @ torch.ones(512, 512)
if torch.cuda.is_available():
    torch.ones(1, device="cuda").item()
config = {"entrypoint": Inline, "searcher": {"max_length": 3}, "resources": {"threads": 2}}
print(trialog.run(config, "trial").status)
"""


def execute(source, folder):
    (folder / "host.py").write_text(source)
    result = subprocess.run([sys.executable, "host.py"], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def test_signals_logging_folder_environment_and_imports_stay_as_they_were(tmp_path):
    result = execute(f"VALUES, ROOT = {NOISY!r}, {str(TRIALS)!r}\n{TIDY_HOST}", tmp_path)
    assert (result.stdout, result.stderr) == ("", "")


@pytest.mark.slow
def test_a_script_with_no_guard_that_has_used_threads_runs_its_own_class(runtime, tmp_path):
    result = execute(TRIAL + CARELESS_HOST, tmp_path)
    assert result.stdout == "completed\n"
    assert result.stderr.count("threads: 2") == 3

    longer = {"searcher.max_length": 4}
    assert run(runtime, tmp_path / "trial", overrides=longer).steps_completed == 4
    assert (tmp_path / "starts").read_text() == "x"


def cell(source, root):
    """Return a config for a class defined as in a notebook, in a `__main__` that has no file."""
    namespace = {"__name__": "__main__"}
    exec(compile(source, "<cell>", "exec"), namespace)
    values = {"entrypoint": namespace["Inline"], "searcher": {"max_length": 3}}
    return trialog.Config.from_dict(values, root)


def test_a_class_from_a_notebook_is_recorded_like_any_code(runtime, tmp_path):
    folder, edited = tmp_path / "trial", TRIAL.replace('"width": WIDTH', '"width": -1')
    run(runtime, folder, cell(TRIAL, tmp_path), until=1)
    run(runtime, folder, cell(edited, tmp_path), until=2)
    run(runtime, folder, cell(edited, tmp_path), current_code=True)
    assert [row["metrics"]["width"] for row in results(folder)["batch"]] == [256, 256, -1]


def test_a_class_that_cannot_travel_is_refused_by_name(tmp_path):
    source = "import threading\nLOCK = threading.Lock()\nclass Inline:\n    def f(self): LOCK"
    with pytest.raises(trialog.ConfigError, match="Inline cannot be sent"):
        cell(source, tmp_path)


@pytest.mark.parametrize("name", ["Runtime", "Trial"])
def test_the_three_apis_have_the_same_methods(name):
    def public(module):
        return {each for each in dir(getattr(module, name)) if not each.startswith("_")}

    assert public(trialog) == public(trialog.aio) == public(trialog.sync)


def test_the_embedding_page_has_the_whole_api():
    page = (CHECKOUT / "docs" / "embedding.md").read_text()
    mentioned = set(re.findall(r"\w+", page))
    classes = trialog.Runtime, trialog.Trial, trialog.History
    members = {name for cls in classes for name in vars(cls) if not name.startswith("_")}
    assert {*trialog.__all__, *trialog.workload.__all__, *members} <= mentioned
