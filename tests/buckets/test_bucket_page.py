"""The commands and the start-up script of docs/buckets.md."""

import os
import sys
from pathlib import Path

import pytest

import trialog
from cli.test_docs import DOCS, README, blocks, execute, run_transcript


@pytest.mark.slow
def test_the_pages_examples_run(place, runtime, tmp_path, monkeypatch):
    page = blocks(DOCS / "buckets.md")
    for block in (*blocks(README), *page):
        if block.file:
            block.write(tmp_path)
    (example,) = (each for each in page if each.mark == "example")
    run_transcript(example.text, tmp_path, runtime)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("PROJECT", str(tmp_path))
    execute(["bash", "start.sh"], tmp_path)
    assert trialog.read("s3://trials/runs/spot").state.status == "completed"
