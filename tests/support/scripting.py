"""Runs the scripts in `scripts/`, and others that a test writes."""

import collections
import textwrap
from pathlib import Path

import pytest

import trialog
from support import events, results, run

SCRIPTS = Path(__file__).parent / "scripts"
QUICK = {"scheduling_unit": 3, "resources": {"threads": 1}}


def config(script, *args, root=SCRIPTS, **overrides):
    """The config of a script. A double underscore in a keyword stands for a dot."""
    overrides = {key.replace("__", "."): each for key, each in overrides.items()}
    return trialog.Config.from_dict({"entrypoint": script, "args": args} | QUICK, root, overrides)


def written(folder, source, *args, **overrides):
    """Write a script that may use `parts`, and return its config. Its text begins on line 4."""
    folder.mkdir(exist_ok=True)
    (folder / "parts.py").write_text((SCRIPTS / "parts.py").read_text())
    head = "import itertools, os, sys, torch, trialog\nfrom parts import *\n"
    head += "model, optimizer, loader = build()"
    (folder / "train.py").write_text(head + "\n" + textwrap.dedent(source).lstrip("\n"))
    return config("train.py", *args, root=folder, **overrides)


def failure_of(runtime, folder, settings, **options):
    with pytest.raises(trialog.TrialFailed) as caught:
        run(runtime, folder, settings, **options)
    return caught.value.failure


def work_of(folder):
    """How often the script has loaded a sample and trained a batch, in all its workers."""
    trace = folder / "output" / "trace"
    return collections.Counter(trace.read_text().split() if trace.exists() else ())


def unusable(folder):
    return [each.damage for each in events(folder, "CheckpointDropped") if each.is_intact]


def run_through(runtime, folder, settings, faults):
    """Run a trial to its end, again after each preemption."""
    while (state := run(runtime, folder, settings, faults=faults)).status == "preempted":
        pass
    return state


def same_under(runtime, folder, settings, faults):
    """Check that faults change nothing. `faults` makes them from the number of batches."""
    calm = run(runtime, folder / "calm", settings)
    assert calm.status == "completed"
    state = run_through(runtime, folder / "shaken", settings, faults(calm.steps_completed))
    assert (state.status, state.steps_completed) == ("completed", calm.steps_completed)
    expected = results(folder / "calm")
    for key, found in results(folder / "shaken").items():
        assert found == expected[key], f"{key}:\n{found}\n{expected[key]}"
    return state
