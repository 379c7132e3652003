"""A trial and a config that were written for Determined."""

import shutil

import trialog
from support import CHECKOUT, results, run


def test_a_determined_trial_runs_after_two_imports_are_changed(runtime, tmp_path):
    source = shutil.copytree(CHECKOUT / "tests/support/determined_style", tmp_path / "source")
    code = (source / "model_def.py").read_text()
    assert code.count("determined") == 2
    (source / "model_def.py").write_text(code.replace("determined", "trialog"))
    config, folder = trialog.Config.load(source / "const.yaml"), tmp_path / "run"
    assert run(runtime, folder, config, faults=["preempt@batch=13"]).status == "preempted"
    state, got = run(runtime, folder), results(folder)
    assert [row["metrics"]["lr"] for row in got["batch"]] == [0.5] * 10 + [0.25] * 10
    assert [row["steps_completed"] for row in got["validation"]] == [10, 20]
    assert state.status == "completed"
    assert state.validation_metrics["accuracy"] > 0.8
