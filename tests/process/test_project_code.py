"""In any project layout, an edit does not reach a trial that has begun, or the user is told."""

import importlib.util
import json
import py_compile
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

import trialog
from support import cli, events
from support.projects import TRIAL, config_in, lay_out, one_batch
from trialog._inspect.comparison import compare
from trialog._inspect.history import trial_folder


def seeing(imports, value="model.V"):
    return f"{TRIAL}\nimport sys\n{imports}\ndef seen(): return {{'v': {value}}}\n"


BY_PATH = """
import importlib.util
spec = importlib.util.spec_from_file_location("model", "../src/model.py")
spec.loader.exec_module(model := importlib.util.module_from_spec(spec))
"""
BY_HOOK = """
import importlib.util, os
class Editable:
    def find_spec(name, path=None, target=None):
        if name == "model":
            return importlib.util.spec_from_file_location(name, os.path.abspath("../x/model.py"))
sys.meta_path.append(Editable)
import model
"""
OPTIONAL = """
import importlib.util, model
assert importlib.util.find_spec("tracker") is None
"""
REAL_PATH = "import os; sys.path.append(os.path.realpath('../pkg')); import model"

# The config's folder, the entrypoint, the file that holds V, and the other files.
LAYOUTS = {
    "configs beside src": (
        "configs", "../t.py", "src/model.py", {"t.py": seeing("from src import model")}
    ),
    "a file named from the root": (
        "configs/exp", "src/t.py", "src/model.py", {"src/t.py": seeing("import model")}
    ),
    "a module under src": (
        "configs/exp", "pkg.t", "src/pkg/model.py", {"src/pkg/t.py": seeing("from . import model")}
    ),
    "a changed search path": (
        "configs", "t.py", "src/model.py",
        {"configs/t.py": seeing("sys.path.insert(0, '../src'); import model")},
    ),
    "a module loaded by path": ("configs", "../t.py", "src/model.py", {"t.py": seeing(BY_PATH)}),
    "an import hook": ("configs", "../t.py", "x/model.py", {"t.py": seeing(BY_HOOK)}),
    "a folder of configs with a package's name": (
        "configs", "../t.py", "src/model/__init__.py",
        {"t.py": seeing("import model"), "configs/model/small.yaml": ""},
    ),
    "a folder of results with a library's name": (
        "configs", "../src/t.py", "src/model.py",
        {"src/t.py": seeing(OPTIONAL), "tracker/run-1/code/t.py": ""},
    ),
    "src behind many folders of data": (
        "configs", "../t.py", "src/model.py",
        {"t.py": seeing("import model")} | {f"checkpoint-{n}/weights": "" for n in range(55)},
    ),
    "a module whose name begins with a digit": (
        "configs", "runs.01_base", "src/model.py", {"runs/01_base.py": seeing("import model")}
    ),
    "a linked namespace package": (
        ".", "t.py", "../out/model.py",
        {"t.py": seeing("from space import model"), "space": "-> ../out"},
    ),
    "the real path of a linked package": (
        "configs", "../t.py", "../out/model.py",
        {"t.py": seeing(REAL_PATH), "pkg": "-> ../out"},
    ),
}  # fmt: skip


@pytest.mark.parametrize(("folder", "location", "model", "files"), LAYOUTS.values(), ids=LAYOUTS)
def test_an_edit_does_not_reach_a_trial(runtime, tmp_path, caplog, folder, location, model, files):
    project = lay_out(tmp_path / "p", files | {model: "V = 1"})
    config = config_in(project / folder, f"{location}:T")
    one_batch(runtime, tmp_path / "r", config)
    assert caplog.messages == []
    (project / model).write_text("V = 22")
    assert one_batch(runtime, tmp_path / "r", config) == {"v": 1}
    assert ["has changed" in each for each in caplog.messages] == [True]


def test_a_trial_goes_on_when_its_project_has_moved_or_is_gone(runtime, tmp_path, monkeypatch):
    source = seeing("sys.path.append('../lib'); import model")
    project = lay_out(tmp_path / "p", {"given_class.py": source, "lib/model.py": "V = 1"})
    spec = importlib.util.spec_from_file_location("given_class", project / "given_class.py")
    monkeypatch.setitem(sys.modules, "given_class", importlib.util.module_from_spec(spec))
    config = config_in(project / "configs", type("T", (), {"__module__": "given_class"}))
    one_batch(runtime, tmp_path / "r", config)
    moved = lay_out(project.rename(tmp_path / "q"), {"lib/model.py": "V = 22"})
    assert one_batch(runtime, tmp_path / "r", config_in(moved / "configs", config.entrypoint)) == {
        "v": 1
    }
    shutil.rmtree(moved)
    assert one_batch(runtime, tmp_path / "r") == {"v": 1}
    assert events(tmp_path / "r", "TrialAmended") == []


def test_a_trial_that_moves_with_its_project_finds_the_configs_folder(runtime, tmp_path):
    files = {"t.py": seeing("", "int(open('../n.txt').read())"), "n.txt": "1"}
    project = lay_out(tmp_path / "p", files)
    one_batch(runtime, project / "r", config_in(project / "configs", "../t.py:T"))
    assert one_batch(runtime, project.rename(tmp_path / "q") / "r") == {"v": 1}
    with pytest.raises(trialog.ConfigError, match="no folder"):
        one_batch(runtime, tmp_path / "q" / "r", overrides={"code.root": "nowhere"})


def test_a_wider_root_shadows_no_module_and_is_not_the_working_folder(runtime, tmp_path):
    value = "hasattr(colorsys, 'ONE_THIRD') and os.getcwd().endswith('configs')"
    files = {"pkg/t.py": seeing("import colorsys, os", f"int({value})"), "colorsys.py": ""}
    config = config_in(lay_out(tmp_path / "p", files) / "configs", "pkg.t:T")
    assert one_batch(runtime, tmp_path / "r", config) == {"v": 1}


READERS = """
import importlib.resources, io, os, pkgutil, runpy, shutil, tokenize
from pathlib import Path
import numpy, pkg

def seen():
    file = Path(pkg.__file__).parent / "n.txt"
    shutil.copy2(file, "copy.txt", follow_symlinks=file.is_file())
    return {name: float(value) for name, value in {
        "open": open("../pkg/n.txt").read(),
        "keyword": io.open(file=os.fsencode(file), mode="rb").read(),
        "pathlib": file.resolve().read_text(),
        "os": os.read(os.open(file, os.O_RDONLY), 9),
        "size": file.stat().st_size,
        "alias": tokenize.open(file).read(),
        "numpy": numpy.loadtxt(file),
        "pkgutil": pkgutil.get_data("pkg", "n.txt"),
        "resources": (importlib.resources.files("pkg") / "n.txt").read_text(),
        "copy": open("copy.txt").read(),
        "runpy": runpy.run_path("../options.py")["V"],
        "outside": open("../../up.txt").read(),
    }.items()}
"""


@pytest.fixture
def reading(tmp_path):
    files = {"pkg/__init__.py": "", "pkg/n.txt": "1", "options.py": "V = 1", "../up.txt": "1"}
    project = lay_out(tmp_path / "p", files | {"t.py": TRIAL + READERS})
    globs = ["pkg/*.txt", "options.py", "../../up.txt"]
    return config_in(project / "configs", "../t.py:T", include=globs)


def test_included_files_are_read_from_the_recording(runtime, tmp_path, reading, caplog):
    first = one_batch(runtime, tmp_path / "r", reading)
    assert set(first.values()) == {1}
    assert caplog.messages == []
    lay_out(tmp_path, {"p/pkg/n.txt": "22", "p/options.py": "V = 22"})
    (tmp_path / "up.txt").unlink()
    assert one_batch(runtime, tmp_path / "r") == first
    assert sum("differs from the recorded file" in each for each in caplog.messages) == 3
    (tmp_path / "up.txt").write_text("22")
    assert one_batch(runtime, tmp_path / "r", current_code=True)["open"] == 22


def test_a_change_under_a_running_worker_and_a_write_are_told(runtime, tmp_path, caplog):
    source = seeing("open('log.txt', 'a').close()", "int(open('n.txt').read())")
    project = lay_out(tmp_path / "p", {"t.py": source, "n.txt": "1", "log.txt": ""})
    with runtime.open_trial(tmp_path / "r", config_in(project, "t.py:T", include="*.txt")) as trial:
        trial.train(1)
        (project / "n.txt").write_text("22")
        assert trial.train(1).avg_metrics == {"v": 1}
    write, change = caplog.messages
    assert f"writes to {project}/log.txt" in write
    assert f"{project}/n.txt differs" in change


def test_forks_comparisons_and_checks_know_included_files(runtime, tmp_path, reading):
    first = one_batch(runtime, tmp_path / "r", reading)
    (tmp_path / "up.txt").write_text("22")
    runtime.fork(tmp_path / "r", tmp_path / "same")
    assert one_batch(runtime, tmp_path / "same") == first
    runtime.fork(tmp_path / "r", tmp_path / "new", current_code=True)
    found = compare(trial_folder(tmp_path / "r"), trial_folder(tmp_path / "new"))
    assert found.code == {"../up.txt": ["@@ -1 +1 @@", "-1", "+22"]}
    (stored,) = tmp_path.glob("r/code/*/pkg/n.txt")
    stored.write_text("3")
    assert "does not match" in cli("verify", tmp_path / "r", code=1).stdout


WANDERER = """
import importlib, importlib.util, os, sys, tempfile, threading, time
sys.path += ["../out", "../out/zipped.zip", "../site", "../editable"]
import outside.a, outside.b, compiled, zipped, targeted, linked_in
import json.tool, numpy.polynomial, trialog.metrics, torch.distributed.nn

def load(name, path):
    spec = importlib.util.spec_from_file_location(name, path)
    spec.loader.exec_module(importlib.util.module_from_spec(spec))

load("hooked", "../hooked/hooked.py")
load("kernel", "../torchinductor_me/kernel.py")
with tempfile.NamedTemporaryFile(suffix=".py") as file:
    os.utime(file.name, (time.time(), time.time()))  # The kernel's own clock is too coarse.
    load("generated", file.name)
import _xxhash

def seen():
    open("../out/late.py", "w").close()
    import late
    open("new.py", "w").close()
    importlib.invalidate_caches()
    import new
    (thread := threading.Thread(target=__import__, args=["threaded"])).start()
    thread.join()
    return {}
"""


def test_each_package_that_is_neither_recorded_nor_installed_is_told_once(
    runtime, tmp_path, caplog
):
    extension = Path(pytest.importorskip("xxhash._xxhash").__file__)
    origin = {"url": (tmp_path / "hooked").as_uri(), "dir_info": {"editable": True}}
    empty = ["out/outside/a.py", "out/outside/b.py", "out/late.py", "out/threaded.py"]
    empty += ["site/targeted.py", "editable/linked_in.py", "hooked/hooked.py"]
    files = dict.fromkeys([*empty, "torchinductor_me/kernel.py"], "") | {
        "p/t.py": TRIAL + WANDERER,
        "site/a.dist-info/RECORD": "targeted.py,,",
        "site/b.dist-info/direct_url.json": json.dumps(origin),
        "site/c.pth": str(tmp_path / "editable"),
    }
    lay_out(tmp_path, files)
    shutil.copy(extension, tmp_path / "p")
    py_compile.compile(tmp_path / "out/late.py", tmp_path / "out/compiled.pyc")
    with zipfile.ZipFile(tmp_path / "out/zipped.zip", "w") as archive:
        archive.writestr("zipped.py", "")
    one_batch(runtime, tmp_path / "r", config_in(tmp_path / "p", "t.py:T"))
    assert all("neither recorded nor installed" in each for each in caplog.messages)
    told = [each.split()[3] for each in caplog.messages]
    assert told == ["outside.a", "compiled", "zipped", "_xxhash", "late", "new", "threaded"]


HELPER = """
import multiprocessing, sys
V = 1

def value():
    import outside
    return V * int(open("n.txt").read())

class Child(multiprocessing.get_context("spawn").Process):
    def run(self):
        sys.exit(value())
"""
POOLS = """
import multiprocessing, os, sys
from joblib.externals import loky
import helper
sys.path.append("../../out")

def seen():
    (child := helper.Child()).start()
    child.join()
    values = {"class": child.exitcode}
    os.environ["PYTHONPATH"] = os.getcwd()  # The fork server looks only there for its preloads.
    multiprocessing.set_forkserver_preload(["helper"])
    for method in ("fork", "spawn", "forkserver"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            values[method] = pool.apply(helper.value)
    with loky.ProcessPoolExecutor(1) as pool:
        return values | {"loky": pool.submit(helper.value).result()}
"""


def test_a_trials_own_processes_run_the_recorded_code(runtime, tmp_path, caplog):
    source = TRIAL + POOLS
    files = {"t.py": source, "configs/helper.py": HELPER, "configs/n.txt": "1"}
    project = lay_out(tmp_path / "p", files | {"../out/outside.py": ""})
    with runtime.open_trial(
        tmp_path / "r", config_in(project / "configs", "../t.py:T", include="n.txt")
    ) as trial:
        edits = {"helper.py": HELPER.replace("V = 1", "V = 22"), "n.txt": "3"}
        lay_out(project / "configs", edits)
        values = trial.train(1).avg_metrics
    assert values == dict.fromkeys(["class", "fork", "spawn", "forkserver", "loky"], 1)
    assert sum("imports outside" in each for each in caplog.messages) == 1


STREAM = """
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        from src import model
        yield torch.tensor([float(model.V)])

T.build_training_data_loader = lambda self: torch.utils.data.DataLoader(
    Stream(), num_workers=1, multiprocessing_context="spawn"
)
T.train_batch = lambda self, batch, epoch_idx, batch_idx: {"v": batch.sum()}
"""


def test_a_spawned_loader_finds_the_entrypoints_module_by_any_name(runtime, tmp_path):
    project = lay_out(tmp_path / "p", {"zmq.py": TRIAL + STREAM, "src/model.py": "V = 1"})
    with runtime.open_trial(tmp_path / "r", config_in(project / "configs", "../zmq.py:T")) as trial:
        shutil.rmtree(project / "src")
        assert trial.train(1).avg_metrics == {"v": 1}


@pytest.mark.parametrize(("first", "then"), [("conf", "conf/exp"), ("conf/exp", "conf")])
def test_a_config_may_move_to_another_depth_of_its_project(runtime, tmp_path, first, then):
    trial = seeing("import model, pathlib", "pathlib.Path(model.__file__).exists() * model.V")
    project = lay_out(tmp_path / "p", {"src/t.py": trial, "src/model.py": "V = 1", ".git/a": ""})
    one_batch(runtime, tmp_path / "r", config_in(project / first, "src/t.py:T"))
    (project / "src/model.py").write_text("V = 22")
    assert one_batch(runtime, tmp_path / "r", config_in(project / then, "src/t.py:T")) == {"v": 1}


@pytest.mark.parametrize("then", [".", "other"])
def test_the_code_beside_a_config_moves_with_it(runtime, tmp_path, caplog, then):
    files = {"conf/model.py": "V = 1", "model.py": "V = 2", "other/model.py": "V = 3", ".git/a": ""}
    project = lay_out(tmp_path / "p", files | {"src/pkg/t.py": seeing("import model")})
    assert one_batch(runtime, tmp_path / "r", config_in(project / "conf", "pkg.t:T")) == {"v": 1}
    assert one_batch(runtime, tmp_path / "r", config_in(project / then, "pkg.t:T")) == {"v": 1}
    assert "stands for the recorded conf/model.py" in caplog.text


@pytest.mark.parametrize(("include", "value"), [([], 22), (["model.py"], 1)])
def test_runpy_runs_the_file_that_is_there_unless_it_is_included(
    runtime, tmp_path, caplog, include, value
):
    source = seeing("import runpy", "runpy.run_path('model.py')['V']")
    project = lay_out(tmp_path / "p", {"t.py": source, "model.py": "V = 1"})
    one_batch(runtime, tmp_path / "r", config_in(project, "t.py:T", include=include))
    assert caplog.messages == []
    (project / "model.py").write_text("V = 22")
    assert one_batch(runtime, tmp_path / "r") == {"v": value}
    assert ("name it in code.include" in caplog.text) == (not include)


def test_a_projects_own_editable_install_gets_the_warning(runtime, tmp_path, caplog):
    site = f"sys.path += [{str(tmp_path / 'site')!r}, {str(tmp_path / 'p/src')!r}]; import model"
    files = {"p/exp/t.py": seeing(site), "p/src/model.py": "V = 1", "p/pyproject.toml": ""}
    lay_out(tmp_path, files | {"site/a.dist-info/RECORD": "", "site/a.pth": f"{tmp_path}/p/src"})
    one_batch(runtime, tmp_path / "r", config_in(tmp_path / "p/exp", "t.py:T", root="."))
    assert "imports model from" in caplog.text and "set code.root" in caplog.text


def test_a_project_may_hold_the_temporary_folder(runtime, tmp_path, monkeypatch):
    files = {"src/t.py": seeing("", 1), "pyproject.toml": "", "tmp/a": ""}
    project = lay_out(tmp_path / "p", files)
    monkeypatch.setattr("tempfile.tempdir", str(project / "tmp"))
    assert one_batch(runtime, tmp_path / "r", config_in(project / "conf", "src/t.py:T")) == {"v": 1}
