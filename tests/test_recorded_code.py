import os

import pytest

from paper import settings
from trialog import ConfigError
from trialog._store import code
from trialog._store.code import CLASS_FILE, ENTRYPOINT_FILE, Code, CodeScanner, read_recorded
from trialog._store.disk import Disk
from trialog._store.folder import Folder


def write(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"# {name}\n")


def sparse(path, size):
    with path.open("wb") as file:
        file.truncate(size)


def scan(root, entrypoint="model:Trial", pickled=None):
    return CodeScanner().scan(root, settings({"entrypoint": entrypoint}), pickled, None)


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


def test_an_entrypoint_outside_the_configs_folder_is_recorded_too(tmp_path):
    write(tmp_path, "train.py", "configs/helper.py")
    files = scan(tmp_path / "configs", "../train.py:Trial").files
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
