import os
import pickle
import shutil
import tempfile

import pytest

from support import CHECKOUT, TRIALS
from support.paper import settings
from support.projects import lay_out
from trialog import ConfigError
from trialog._core.state import Revision, State
from trialog._store import code
from trialog._store.code import (
    CLASS_FILE,
    ENTRYPOINT_FILE,
    Code,
    CodeScanner,
    EarlierRecording,
    could_be_config_folder,
    read_recorded,
)
from trialog._store.disk import Disk
from trialog._store.folder import Folder
from trialog._store.sources.layout import LAYOUT_FILE


def write(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"# {name}\n")


def sparse(path, size):
    with path.open("wb") as file:
        file.truncate(size)


def scan(folder, entrypoint="model:Trial", pickled=None, earlier=None, **keys):
    wanted = settings({"entrypoint": entrypoint, "code": keys})
    return CodeScanner().scan(folder, wanted, pickled, earlier)


def recorded(folder, scanned, entrypoint, **state):
    """A trial that has trained under the scanned code."""
    trial = Folder(Disk(), folder)
    revision = Revision(settings({"entrypoint": entrypoint}), trial.record(scanned), "", None)
    fields = {"steps_completed": 4, "engine_scheme": 2} | state
    return EarlierRecording(trial.code(scanned.digest), State((revision,), 0, **fields))


def names(scanned):
    return sorted(scanned.files.keys() - {LAYOUT_FILE})


def test_source_is_recorded_but_not_data_environments_trials_or_hidden_folders(tmp_path):
    source = ["model.py", "pkg/__init__.py", "pkg/deep/é.py"]
    write(tmp_path, *source, "data.csv", ".git/hook.py", ".hidden.py", "lib/site-packages/a.py")
    write(tmp_path, "env/pyvenv.cfg", "env/a.py", "conda/conda-meta/history", "conda/a.py")
    write(tmp_path, "runs/a/events.log", "runs/a/code/0/model.py")
    assert scan(tmp_path).files == {name: (tmp_path / name).read_bytes() for name in source}


def test_a_linked_file_is_recorded_and_loops_dead_links_and_pipes_are_passed_over(tmp_path):
    write(tmp_path, "elsewhere/shared.py", "project/model.py")
    root = tmp_path / "project"
    links = {"shared.py": "../elsewhere/shared.py", "up": ".", "dead.py": "x", "loop.py": "loop.py"}
    for name, target in links.items():
        (root / name).symlink_to(target)
    os.mkfifo(root / "pipe.py")
    assert sorted(scan(root).files) == ["model.py", "shared.py"]


def test_an_entrypoint_outside_the_root_is_recorded_too(tmp_path):
    write(tmp_path, "train.py", "configs/helper.py")
    files = scan(tmp_path / "configs", "../train.py:Trial", root=".").files
    assert files == {"helper.py": b"# configs/helper.py\n", ENTRYPOINT_FILE: b"# train.py\n"}
    assert ENTRYPOINT_FILE not in scan(tmp_path, "./train.py:Trial").files


def test_a_missing_entrypoint_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"trian\.py: No such file.*config's folder"):
        scan(tmp_path, "trian.py:Trial")


def test_the_digest_follows_names_and_contents_but_not_their_order():
    files = {"a.py": b"1", "b.py": b"2"}
    others = [{"a.py": b"1", "c.py": b"2"}, {"a.py": b"12", "b.py": b""}, {"a.py": b"1b.py2"}]
    assert len({Code(each).digest for each in [files, *others]}) == 4
    assert Code(dict(reversed(files.items()))).digest == Code(files).digest


def test_recorded_code_reads_back_with_its_digest_after_python_has_cached_it(tmp_path):
    write(tmp_path, "project/model.py", "project/pkg/deep/a.py")
    scanned = scan(tmp_path / "project", pickled=b"class")
    folder = Folder(Disk(), tmp_path / "trial")
    path = folder.code(folder.record(scanned))
    write(path, "__pycache__/model.pyc")
    assert scanned.files[CLASS_FILE] == b"class"
    assert read_recorded(folder.disk, path).digest == scanned.digest == path.name


def test_the_limit_on_bytes_is_exact_and_counts_all_files(tmp_path):
    sparse(tmp_path / "a.py", code.MAX_BYTES - 1)
    sparse(tmp_path / "b.py", 1)
    assert len(scan(tmp_path).files) == 2
    sparse(tmp_path / "b.py", 2)
    with pytest.raises(ConfigError, match=r"64 MiB.*a folder of their own"):
        scan(tmp_path)


def test_an_outside_entrypoint_and_a_pickled_class_count_towards_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(code, "MAX_BYTES", 5)
    write(tmp_path, "train.py", "configs/a.yaml")
    for entrypoint, pickled in (("../train.py:Trial", None), ("__main__:Trial", b"x" * 6)):
        with pytest.raises(ConfigError, match="too much to record"):
            scan(tmp_path / "configs", entrypoint, pickled)


def test_the_limit_on_files_is_exact(tmp_path, monkeypatch):
    monkeypatch.setattr(code, "MAX_FILES", 2)
    write(tmp_path, "a.py", "b.py")
    assert len(scan(tmp_path).files) == 2
    write(tmp_path, "c.py")
    with pytest.raises(ConfigError, match="over 2 files"):
        scan(tmp_path)


# The files of a project, the config's folder, the entrypoint, and the root that it should get.
ROOTS = {
    "an entrypoint above the config": ({"train.py": ""}, "configs", "../train.py", "."),
    "an entrypoint beside its folder": ({"src/t.py": ""}, "configs", "../src/t.py", "."),
    "a file named from the project": ({"src/t.py": ""}, "configs/exp", "src/t.py", "."),
    "a module of the project": ({"pkg/mod.py": ""}, "configs/exp", "pkg.mod", "."),
    "a module under src": ({"src/pkg/__init__.py": ""}, "configs", "pkg.mod", "."),
    "an installed module": ({"attrs/__init__.py": ""}, "configs", "attrs", "configs"),
    "a module past the marker": ({"a/.git/HEAD": "", "m.py": ""}, "a/configs", "m", "a/configs"),
    "code that needs nothing of its checkout": (
        {".git/HEAD": "", "json.py": "", "b.py": "", "x/t.py": "import json, b", "x/b.py": ""},
        "x/configs",
        "../t.py",
        "x",
    ),
    "code that imports from its project": (
        {"pyproject.toml": "", "src/lib/a.py": "", "x/y/t.py": "from lib import (\n  a,\n)"},
        "x/y",
        "t.py",
        ".",
    ),
    "code that changes the search path": (
        {"setup.py": "", "x/t.py": "import a.b", "x/a/b.py": "import c", "x/c.py": "sys.path"},
        "x",
        "t.py",
        ".",
    ),
    "a script that the trial never imports": (
        {"setup.py": "", "x/t.py": "", "x/plot.py": "sys.path"}, "x", "t.py", "x"
    ),
    "configs beside src, with no marker": (
        {"src/a.py": "", "configs/t.py": "sys.path.append('../src')"},
        "configs",
        "t.py",
        ".",
    ),
    "a neighbour in no project": ({"b.py": "", "x/t.py": "import b"}, "x", "t.py", "x"),
}  # fmt: skip


@pytest.mark.parametrize(("files", "config", "location", "root"), ROOTS.values(), ids=ROOTS)
def test_the_default_root(tmp_path, files, config, location, root):
    lay_out(tmp_path, files | {f"{config}/a.yaml": ""})
    layout = scan(tmp_path / config, f"{location}:T").layout
    assert layout.folders(tmp_path / config)[-1] == tmp_path / root


def test_a_pickled_class_or_the_search_path_may_show_that_the_project_is_needed(
    tmp_path, monkeypatch
):
    lay_out(tmp_path, {".git": "", "python/far_away.py": "", "near.py": "", "x/t.py": ""})
    assert "near.py" in scan(tmp_path / "x", "__main__:T", pickle.dumps("near")).files
    monkeypatch.syspath_prepend(tmp_path / "python")
    assert "python/far_away.py" in scan(tmp_path / "x", "far_away:T").files


@pytest.mark.parametrize("kind", ["home", "temporary", "sticky"])
def test_a_shared_folder_is_never_the_default_root(tmp_path, monkeypatch, kind):
    lay_out(tmp_path, {".git": "", "train.py": "sys.path", "other/a.py": "", "configs/a.yaml": ""})
    if kind == "home":
        monkeypatch.setenv("HOME", str(tmp_path))
    elif kind == "temporary":
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    else:
        tmp_path.chmod(0o1777)
    assert list(scan(tmp_path / "configs", "../train.py:T").files) == [ENTRYPOINT_FILE]


def test_the_trials_of_this_checkout_record_only_their_own_folders():
    for config in (CHECKOUT / "runtime" / "trialog" / "examples").glob("*/config.yaml"):
        assert LAYOUT_FILE not in scan(config.parent, "trial.py:T").files
    assert LAYOUT_FILE not in scan(TRIALS, "noisy:Noisy").files


def test_too_large_a_default_root_falls_back_but_a_given_one_is_refused(tmp_path):
    write(tmp_path, "train.py", "configs/helper.py")
    sparse(tmp_path / "huge.py", code.MAX_BYTES)
    assert sorted(scan(tmp_path / "configs", "../train.py:T").files) == [
        ENTRYPOINT_FILE,
        "helper.py",
    ]
    for entrypoint, root in (("../train.py:T", ".."), ("train.py:T", None)):
        with pytest.raises(ConfigError, match=r"too much to record.*code\.root"):
            scan(tmp_path / "configs", entrypoint, root=root)


@pytest.mark.parametrize(
    ("root", "problem"),
    [
        ("../nowhere", "no folder"),
        ("a.py", "no folder"),
        ("\0", "no folder"),
        ("../src", "not hold"),
    ],
)
def test_a_bad_root_is_refused(tmp_path, root, problem):
    write(tmp_path, "src/a.py", "configs/a.py")
    with pytest.raises(ConfigError, match=rf"code\.root is .*{problem}"):
        scan(tmp_path / "configs", root=root)


def test_a_trial_keeps_its_root_unless_another_is_given(tmp_path):
    project = lay_out(tmp_path / "p", {"x/t.py": "sys.path", "x/configs/a.yaml": "", "b.py": ""})
    folder, entrypoint = project / "x" / "configs", "../t.py:T"
    first = scan(folder, entrypoint)
    earlier = recorded(tmp_path / "trial", first, entrypoint)
    write(project, "pyproject.toml")
    assert "b.py" in scan(folder, entrypoint).files
    assert scan(folder, entrypoint, earlier=earlier) == first
    assert "b.py" in scan(folder, entrypoint, earlier=earlier, root="../..").files


@pytest.mark.parametrize("batches", [0, 4])
def test_a_format_1_trial_keeps_the_configs_folder_and_follows_no_link(tmp_path, batches):
    lay_out(tmp_path, {"t.py": "", "pkg/__init__.py": "", "configs/pkg": "-> ../pkg"})
    old = Code({ENTRYPOINT_FILE: b""})
    earlier = recorded(tmp_path / "r", old, "../t.py:T", engine_scheme=1, steps_completed=batches)
    assert scan(tmp_path / "configs", "../t.py:T", earlier=earlier) == old


def test_a_moved_project_is_recognised_from_its_configs_folder(tmp_path):
    project = lay_out(tmp_path / "p", {"t.py": "", "configs/a.yaml": ""})
    earlier = recorded(tmp_path / "r", scan(project / "configs", "../t.py:T"), "../t.py:T")
    assert could_be_config_folder(Disk(), earlier.recorded, project / "configs")
    assert not could_be_config_folder(Disk(), earlier.recorded, tmp_path / "configs")


def test_links_are_followed_to_packages_and_imported_code_but_not_to_data_or_round(tmp_path):
    outside = ["pkg/__init__.py", "pkg/plain/a.py", "space/deep/b.py", "lib/c.py", "chain/d.py"]
    write(tmp_path / "out", *outside, "data/prepare.py")
    links = {f"p/{name}": f"-> ../out/{name}" for name in ("pkg", "space", "lib", "data")}
    links |= {"out/pkg/again": "-> .", "out/pkg/back": "-> ../../p", "out/pkg/all": "-> ../.."}
    source = "from torch.utils import data\nimport space.deep.b as b, c"
    lay_out(tmp_path, links | {"p/model.py": source, "out/lib/chain": "-> ../chain"})
    (tmp_path / "out/lib/c.py").write_text("from chain import d")
    assert names(scan(tmp_path / "p")) == sorted(["model.py", *outside[:4], "lib/chain/d.py"])


def test_a_linked_package_that_is_too_large_is_left_out(tmp_path):
    lay_out(tmp_path, {"pkg/__init__.py": "", "p/model.py": "", "p/pkg": "-> ../pkg"})
    sparse(tmp_path / "pkg" / "huge.py", code.MAX_BYTES + 1)
    assert names(scan(tmp_path / "p")) == ["model.py"]


@pytest.mark.parametrize("link", [False, True])
def test_data_in_a_wider_root_or_in_a_linked_package_is_only_sampled(tmp_path, monkeypatch, link):
    write(tmp_path, "p/train.py", "p/configs/a.yaml", "p/zoo/net.py", "pkg/__init__.py")
    data = tmp_path / ("pkg" if link else "p") / "data"
    for index in range(2_000):
        (data / f"class{index}").mkdir(parents=True)
    (tmp_path / "p/pkg").symlink_to("../pkg")
    listed, scandir = [], os.scandir
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
        found = names(scan(tmp_path / "p/configs", "../train.py:T"))
    assert found == ["pkg/__init__.py", "train.py", "zoo/net.py"]
    assert len(listed) < 600


def test_globs_are_taken_from_the_config_and_the_root_and_pass_over_trials(tmp_path, caplog):
    wanted = ["a.json", "deep/er/b.json", "configs/c.txt", "d.txt", "assets/e/f.bin", ".env"]
    write(tmp_path / "p", *wanted, "t.py", "x.csv", ".cache/x.json")
    write(tmp_path, "p/runs/a/events.log", "p/runs/a/output/x.json", "up.txt", "far.txt")
    (tmp_path / "p/loop").symlink_to(".")
    globs = ["**/*.json", "*.txt", "assets", "../.env", "../../up.txt", f"{tmp_path}/far.*", "*.no"]
    scanned = scan(tmp_path / "p/configs", "../t.py:T", include=globs)
    assert sorted(scanned.layout.included) == sorted([*wanted, "../up.txt", f"{tmp_path}/far.txt"])
    assert [each.split(" of ")[0] for each in caplog.messages] == ["The glob '*.no'"]
    stored = recorded(tmp_path / "r", scanned, "../t.py:T").recorded
    write(stored, "stray.txt")
    assert read_recorded(Disk(), stored) == scanned
    shutil.copy(stored / "a.json", stored / LAYOUT_FILE)
    assert read_recorded(Disk(), stored).digest != scanned.digest


def test_included_files_past_the_limit_are_refused_by_their_glob(tmp_path):
    sparse(tmp_path / "a.bin", code.MAX_BYTES + 1)
    with pytest.raises(ConfigError, match=r"'\*\.bin'.*code\.include.*64 MiB"):
        scan(tmp_path, include=["*.bin"])
