"""The store's tests on Python 3.14, where `pathlib` reports an unreadable file as absent."""

import os
import shutil
import subprocess
import tomllib

import pytest
from packaging.requirements import Requirement

from support import CHECKOUT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

VERSION = "3.14"
STORE_TESTS = ("log", "frames", "trial_folder", "journal", "unreadable", "one_writer")
"""A test in these files that starts a worker must begin with `pytest.importorskip("torch")`."""
FOR_WORKERS = {"numpy", "safetensors", "torch"}
TEST_TOOLS = "hypothesis", "psutil", "pytest", "pytest-timeout"


def execute(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr


def interpreter(folder):
    found = shutil.which(f"python{VERSION}")
    # pyenv puts a command on PATH for each version that it has, but runs only the chosen ones.
    if found and subprocess.run([found, "-V"], capture_output=True).returncode == 0:
        return found
    if not shutil.which("micromamba"):
        pytest.skip(f"neither python{VERSION} nor micromamba is on PATH")
    channel = "--override-channels", "--channel=conda-forge"
    execute("micromamba", "create", "--yes", "--prefix", folder, *channel, f"python={VERSION}")
    return folder / "bin" / "python"


def test_the_stores_tests_pass(tmp_path):
    execute(interpreter(tmp_path / "conda"), "-m", "venv", tmp_path / "venv")
    python = tmp_path / "venv" / "bin" / "python"
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    needed = [each for each in project["dependencies"] if Requirement(each).name not in FOR_WORKERS]
    execute(python, "-m", "pip", "install", *needed, *TEST_TOOLS)

    files = [path for name in STORE_TESTS for path in CHECKOUT.glob(f"tests/*/test_{name}.py")]
    sources = os.pathsep.join(str(CHECKOUT / root) for root in ("runtime", "wire"))
    options = "-q", "-pno:cacheprovider", f"--basetemp={tmp_path / 'tests'}"
    execute(python, "-m", "pytest", *options, *files, env=os.environ | {"PYTHONPATH": sources})
