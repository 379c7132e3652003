"""Exit codes when nobody reads stdout or stderr, and when a write to them really fails."""

import contextlib
import json
import os
import pty
import subprocess
import sys

import pytest
from test_following import Coordinator

import trialog
from support import TRIALOG, results, run
from support.histories import Written

WAYS = {
    "stdout's reader has gone": ">&$GONE",
    "stderr's reader has gone": "2>&$GONE",
    "both readers have gone": ">&$GONE 2>&1",
    "stdout is closed": ">&-",
    "stderr is closed": "2>&-",
    "all are closed": "<&- >&- 2>&-",
}
BOTH = "both readers have gone", "all are closed"


def ways(*quick):
    """Parametrize a test over all `WAYS`. Those not named in `quick` are marked slow."""
    return pytest.mark.parametrize(
        "redirection",
        [
            pytest.param(text, id=way, marks=() if way in quick else pytest.mark.slow)
            for way, text in WAYS.items()
        ],
    )


def redirected(redirection, *command, unbuffered="", **options):
    """Run a command as a shell would, where `$GONE` is a pipe whose reader has left."""
    reader, writer = os.pipe()
    os.close(reader)
    try:
        return subprocess.run(
            ["bash", "-c", f'exec "$@" {redirection}', "bash", *map(str, command)],
            env=os.environ | {"GONE": str(writer), "PYTHONUNBUFFERED": unbuffered},
            pass_fds=[writer],
            capture_output=True,
            text=True,
            timeout=120,
            **options,
        )
    finally:
        os.close(writer)


@pytest.fixture(scope="module")
def papers(tmp_path_factory):
    """Two trials that differ. Their recorded code is missing, which is damage to `verify`."""
    folder = tmp_path_factory.mktemp("papers")
    for name, loss in (("a", 1.0), ("b", 2.0)):
        Written().step({"loss": [loss] * 10_000}).save(folder / name)
    return folder


READERS = {
    "status a": 0,
    "status a missing": 2,
    "metrics a --kind=batch --csv": 0,
    "verify a": 1,
    "log missing": 2,
    "log --wrong": 2,
}


@ways("both readers have gone")
@pytest.mark.parametrize("line", READERS)
def test_a_command_that_reads_keeps_its_exit_code(papers, line, redirection):
    result = redirected(redirection, *TRIALOG, *line.split(), cwd=papers)
    assert result.returncode == READERS[line], result.stderr
    assert "Traceback" not in result.stderr
    assert "Broken" not in result.stderr


@ways("all are closed")
def test_a_preempted_run_keeps_its_exit_code_and_its_files_their_own(
    runtime, undisturbed, scene, redirection
):
    scene.create(runtime)
    scene.cue(1, "print('out'); os.write(2, b'err\\n')")
    result = redirected(redirection, *TRIALOG, "resume", scene.folder, "--fault=preempt@batch=3")
    assert result.returncode == 75, result.stderr
    assert (scene.folder / "logs" / "worker.log").read_text() == "out\nerr\n"
    run(runtime, scene.folder)
    assert results(scene.folder) == undisturbed


TRAINERS = {
    "run c.json --dir=new": 0,
    "run c.json --test": 0,
    "run c.json --dir=new --set=entrypoint=cued:Missing": 2,
    "resume trial": 0,
    "replay trial": 0,
    "export trial out.safetensors --at=3": 0,
    "fork trial new --at=3": 0,
    "diff trial trial": 0,
    "chaos c.json --runs=1": 0,
    "--help": 0,
}


@pytest.mark.slow
@pytest.mark.parametrize(("way", "unbuffered"), list(zip(BOTH, ("1", ""), strict=True)))
@pytest.mark.parametrize("line", TRAINERS)
def test_every_other_command_keeps_its_exit_code(runtime, scene, tmp_path, line, way, unbuffered):
    config = scene.config({"searcher.max_length": 8})
    run(runtime, scene.folder, config)
    for name in ("cued.py", "noisy.py"):
        (tmp_path / name).write_bytes((config.root / name).read_bytes())
    (tmp_path / "c.json").write_text(json.dumps(config.to_dict()))
    result = redirected(WAYS[way], *TRIALOG, *line.split(), cwd=tmp_path, unbuffered=unbuffered)
    assert result.returncode == TRAINERS[line]


@pytest.mark.parametrize("redirection", [">&$GONE", ">&-"])
def test_a_reader_stops_before_the_end_of_the_log(tmp_path, redirection):
    trial = Written().step({"loss": [1.0] * 10_000}).step({"last": [1.0]})
    log = trial.save(tmp_path) / "events.log"
    Coordinator(tmp_path, trial).close()
    log.write_bytes(log.read_bytes().replace(b"last", b"lost"))
    command = *TRIALOG, "metrics", tmp_path, "--kind=batch"
    assert redirected(">/dev/null", *command).returncode == 2
    result = redirected(redirection, *command)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_terminal_that_has_hung_up_is_a_reader_that_has_gone(tmp_path):
    trial, (screen, device) = Written(), pty.openpty()
    with (
        contextlib.closing(Coordinator(trial.save(tmp_path), trial)),
        subprocess.Popen([*TRIALOG, "log", tmp_path, "-f"], stdout=device) as process,
    ):
        os.close(device)
        os.read(screen, 1)
        os.close(screen)
        assert process.wait(60) == 0


@pytest.mark.parametrize(
    ("line", "unbuffered", "code"),
    [("metrics a --kind=batch --csv", "", 1), ("status a", "", 1), ("status a missing", "1", 2)],
)
def test_a_full_disk_under_stdout_is_an_error(papers, line, unbuffered, code):
    result = redirected(">/dev/full", *TRIALOG, *line.split(), cwd=papers, unbuffered=unbuffered)
    assert result.returncode == code
    assert result.stderr.count("Cannot write to stdout: No space left on device") == 1
    assert "Traceback" not in result.stderr


def test_nothing_is_lost_on_a_pipe_that_does_not_block(papers):
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    command = [*TRIALOG, "metrics", papers / "a", "--kind=batch", "--json"]
    with subprocess.Popen(command, stdout=writer) as process, os.fdopen(reader, "rb", 0) as pipe:
        os.close(writer)
        assert sum(byte == b"\n" for byte in iter(lambda: pipe.read(1), b"")) == 10_000
    assert process.returncode == 0


HOST = """
import json, os, sys, trialog
config, folder, prelude = sys.argv[1:]
exec(prelude)
outcome = trialog.run(json.loads(config) | {"labels": "so that trialog warns"}, folder)
sys.exit(outcome.status != "completed")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("redirection", "prelude"),
    [
        ("2>&$GONE", ""),
        ("<&- >&- 2>&-", ""),
        ("2>&-", ""),
        ("", "os.close(2)"),
        ("", "sys.stderr.close()"),
    ],
)
def test_a_host_with_a_closed_stderr_runs_its_trial(scene, redirection, prelude):
    scene.cue(1, "print('out'); os.write(2, b'err\\n')")
    config = scene.config({"searcher.max_length": 2})
    arguments = json.dumps(config.to_dict()), scene.folder, prelude
    result = redirected(redirection, sys.executable, "-c", HOST, *arguments, cwd=config.root)
    assert result.returncode == 0
    assert (scene.folder / "logs" / "worker.log").read_text() == "out\nerr\n"
    assert trialog.read(scene.folder).state.restarts == 0
