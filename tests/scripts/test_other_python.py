"""The scripts' tests on Python 3.13, from which a frame's variables are written in another way."""

import os
import shutil
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from support import CHECKOUT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(sys.version_info >= (3, 13), reason="the suite itself runs on it"),
    pytest.mark.skipif(not shutil.which("micromamba"), reason="micromamba is not on PATH"),
]
TEST_TOOLS = "hypothesis", "jinja2", "matplotlib", "pytest", "pytest-timeout", "tqdm"


def execute(*command):
    environment = {name: each for name, each in os.environ.items() if not name.startswith("PYTEST")}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_quick_tests_of_scripts_pass(tmp_path):
    # conda-forge has a CPU build of torch for every Python. PyPI's would bring CUDA's libraries.
    conda, channel = tmp_path / "conda", ("--override-channels", "--channel=conda-forge")
    packages = "python=3.13", "pytorch-cpu", "pip"
    execute("micromamba", "create", "--yes", "--prefix", conda, *channel, *packages)
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    needed = [each for each in project["dependencies"] if Requirement(each).name != "torch"]
    pip = conda / "bin" / "python", "-m", "pip", "install"
    execute(*pip, *needed, *TEST_TOOLS)
    execute(*pip, "--no-deps", "torchdata", "--editable", CHECKOUT)
    options = "-q", "-pno:cacheprovider", f"--basetemp={tmp_path / 'tests'}"
    execute(conda / "bin" / "python", "-m", "pytest", *options, CHECKOUT / "tests" / "scripts")
