"""The sweeps of faults again, on the versions of a year before those that the suite installs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

OLDER = """accelerate==1.12.0 datasets==4.4.2 huggingface-hub==0.36.0 lightning==2.6.0 peft==0.18.0
    pytorch-lightning==2.6.0 tokenizers==0.22.1 transformers==4.57.3"""


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_older_versions_resume_exactly(tmp_path):
    install = sys.executable, "-m", "pip", "install", "--target", tmp_path / "older"
    subprocess.run([*install, "--no-deps", *OLDER.split()], check=True)
    subprocess.run([*install, "httpx<1"], check=True)  # That version of datasets needs it.
    environment = {name: each for name, each in os.environ.items() if not name.startswith("PYTEST")}
    environment["PYTHONPATH"] = str(tmp_path / "older")
    tests = Path(__file__).with_name("test_resuming_libraries.py")
    options = ["-n2", "-m", "", "-pno:cacheprovider", f"--basetemp={tmp_path / 'tests'}"]
    options.append("-pno:huggingface_hub")  # Only the installed version has that plugin.
    subprocess.run([sys.executable, "-m", "pytest", *options, tests], check=True, env=environment)
