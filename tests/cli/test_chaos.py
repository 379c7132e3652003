"""`trialog chaos` and `assert_resumable`."""

import contextlib
import json
import os
import re
import shlex
import shutil
import signal
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from test_cli import Terminal

import trialog
from support import NOISY, TRIALS, noisy, wait_for
from support.disturbances import in_background
from trialog import testing
from trialog._cli import chaos as command
from trialog.testing import _chaos

SHORT = {"searcher.max_length": 16, "min_validation_period": 0, "min_checkpoint_period": 0}


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name in ("noisy.py", "forgetful.py"):
        shutil.copy(TRIALS / name, tmp_path)
    (tmp_path / "my trial.json").write_text(json.dumps(noisy(SHORT).to_dict() | {"name": "mine"}))
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def chaos(runtime, project, monkeypatch):
    """Runs `trialog chaos` in this process. It and `assert_resumable` use the shared runtime."""

    def on_shared_loop(work, *arguments):
        return runtime._portal.call(work, *arguments)

    monkeypatch.setattr(
        _chaos, "open_coordinator", lambda _: contextlib.nullcontext(runtime._coordinator)
    )
    monkeypatch.setattr(_chaos, "block_on", on_shared_loop)
    monkeypatch.setattr(command, "trio", SimpleNamespace(run=on_shared_loop))

    def invoke(line, code):
        result = CliRunner().invoke(command.chaos, shlex.split(line), catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return invoke


def repeat_line(report):
    return re.search(r"^Repeat it with: trialog chaos (.+)$", report, re.MULTILINE)[1]


def test_a_sound_trial_passes_with_a_bar_and_leaves_nothing(project, tmp_path_factory):
    temp, before = tmp_path_factory.mktemp("temp"), set(project.iterdir())
    environment = {"PATH": os.environ["PATH"], "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    environment |= {"TERM": "xterm", "COLUMNS": "120", "PYTHONUTF8": "1", "TMPDIR": str(temp)}
    arguments = "chaos", "my trial.json", "--runs", 2
    with (
        contextlib.closing(Terminal()) as terminal,
        in_background(*arguments, stderr=terminal.slave, env=environment) as process,
    ):
        assert process.communicate()[0] == "The same bits in all 2 runs under faults.\n"
        assert process.returncode == 0
        terminal.wait_to_show(r"in peace ━.* \d+/16")
        terminal.wait_to_show(r"run 2/2: the same under preempt@batch=\d+ \S+@")
    assert set(project.iterdir()) == before
    assert not list(temp.glob("trialog*"))


@pytest.mark.parametrize("sigint", [signal.SIG_DFL, signal.SIG_IGN], ids=["plain", "behind &"])
def test_a_terminated_command_dies_of_the_signal_and_leaves_nothing(
    project, tmp_path_factory, sigint
):
    temp = tmp_path_factory.mktemp("temp")
    with in_background(
        "chaos",
        "my trial.json",
        env=os.environ | {"TMPDIR": str(temp)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, sigint),
    ) as process:
        wait_for(lambda: list(temp.glob("trialog-chaos-*/calm/events.log")))
        process.terminate()
        assert (*process.communicate(), process.returncode) == ("", "", -signal.SIGTERM)
    assert not list(temp.glob("trialog*"))


def test_an_unsaved_counter_is_found_with_the_one_fault_that_shows_it(chaos):
    faults = "--fault duplicate-message@message=2 --fault preempt@batch=7 --fault hang@batch=99"
    line = f"'my trial.json' --set entrypoint=forgetful:UnsavedCounter --device cpu {faults}"
    report = chaos(line, code=1).stdout
    assert "Under preempt@batch=7, seen first differs at batch 7: 8, then 1.\n" in report
    assert "state that cannot be saved, which `trialog run --test` lists" in report
    assert repeat_line(report).endswith("--device cpu --fault preempt@batch=7")
    assert json.loads(chaos(f"{repeat_line(report)} --json", code=1).stdout) == {
        "runs": 1,
        "failures": [
            {
                "faults": ["preempt@batch=7"],
                "batch_idx": 7,
                "metric": "seen",
                "what": "seen first differs at batch 7: 8, then 1.",
            }
        ],
    }


def test_an_unseeded_generator_is_found_to_need_no_fault(chaos):
    report = chaos("'my trial.json' --set entrypoint=forgetful:PrivateGenerator", code=1).stdout
    assert report.startswith("1 of 1 runs differ")
    assert "In a second run, loss first differs at batch 3: " in report
    assert "private random generator with no seed" in report
    assert "--fault" not in repeat_line(report)


def test_a_change_that_is_not_saved_fails_the_assertion(chaos, project):
    config = noisy(SHORT | {"entrypoint": "forgetful:ChangedDataSet", "state.find": False})
    (project / "hook.json").write_text(json.dumps(config.to_dict()))
    with pytest.raises(AssertionError, match="is lost at a restore") as caught:
        testing.assert_resumable("hook.json")
    report = str(caught.value)
    assert report.startswith("Under preempt@batch=12, loss first differs at batch 12: ")
    assert repeat_line(report) == "hook.json --fault preempt@batch=12"


def test_a_fault_that_was_not_reached_is_not_passed_off_as_tested(chaos):
    result = chaos("'my trial.json' --fault kill-worker@batch=99 --json", code=0)
    assert json.loads(result.stdout) == {"runs": 1, "failures": []}
    assert "ended before kill-worker@batch=99 had fired" in result.stderr


def test_a_trial_that_fails_in_peace_is_an_error_and_not_a_finding(chaos):
    with pytest.raises(trialog.TrialFailed, match="Missing"):
        testing.assert_resumable(noisy({"entrypoint": "noisy:Missing"}))


@pytest.mark.parametrize("runs", [0, 1.5, True])
def test_runs_must_be_a_count(runs):
    with pytest.raises(trialog.ConfigError, match="at least 1"):
        testing.assert_resumable(NOISY, runs)
