"""`replay --debug` and `breakpoint()`, through a real terminal."""

import contextlib
import json
import os
import shlex
import subprocess
import termios

import pytest

import trialog
from support import TRIALOG
from support.replays import SAMPLES, Terminal, command, doomed, edit, run_doomed
from trialog._blocking import _relaying
from trialog._coordinator.portal import Portal
from trialog._coordinator.runtime import open_coordinator
from trialog._replay.replay import ReplayOptions, replay_on

pytestmark = pytest.mark.slow

PROMPT = "(Pdb) "


@pytest.fixture(scope="module")
def terminal():
    with contextlib.closing(Terminal()) as terminal:
        yield terminal


@pytest.fixture(scope="module")
def attached(terminal):
    """A runtime whose workers inherit the terminal."""
    inherited = [terminal.device]
    with (
        contextlib.closing(Portal()) as portal,
        portal.enter(lambda: open_coordinator(["cpu"] * 2, inherited=inherited)) as inner,
    ):
        yield portal, inner


@pytest.fixture
def begin(attached, terminal):
    portal, runtime = attached
    console, jobs = [terminal.device] * 2, []

    def begin_replay(folder, **wishes):
        arguments = runtime, console, folder, ReplayOptions(**wishes), _relaying
        jobs.append(portal.start(lambda: replay_on(*arguments)))
        return jobs[-1]

    yield begin_replay
    for job in jobs:
        job.cancel()
        job.future.exception()
    terminal.clear()


def test_the_advised_command_opens_the_users_frame(runtime, tmp_path):
    (tmp_path / "c.json").write_text(json.dumps(doomed(tmp_path, "trial raise").to_dict()))
    with pytest.raises(trialog.TrialFailed) as failed:
        command(runtime, f"trialog run {tmp_path}/c.json --dir '{tmp_path}/my trial'")
    (advised,) = [line for line in str(failed.value).splitlines() if "--debug" in line]
    edit(tmp_path, "bad \\x1b[31m luck", "other words")
    words = [*TRIALOG, *shlex.split(advised, comments=True)[1:]]
    with contextlib.closing(Terminal()) as terminal:
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal.device)
        with subprocess.Popen(words, **streams) as process:
            try:
                assert '-> raise ValueError("bad' in terminal.until(PROMPT)
                assert "/trialog/" not in terminal.ask("where")
                assert "train_batch()" in terminal.ask("up 2")
                assert terminal.ask("p batch_idx, batch[2].tolist()") == f"(13, {SAMPLES})"
                terminal.type("continue\n")
                terminal.until("reproduced at batch 13, on rank 0")
                assert process.wait() == 0
            finally:
                process.kill()


def test_it_opens_in_a_data_set_that_failed_in_a_loader_child(runtime, begin, terminal, tmp_path):
    folder = run_doomed(runtime, tmp_path, "data raise", {"data.loader_workers": 1})
    job = begin(folder, debug=True)
    terminal.until(PROMPT)
    assert "__getitem__()" in terminal.ask("up 2")
    assert terminal.ask("p index") == "53"
    terminal.type("quit\n")
    assert job.future.result().result == "reproduced"


def test_it_stops_before_a_crash(runtime, begin, terminal, tmp_path):
    job = begin(run_doomed(runtime, tmp_path, "trial crash"), debug=True)
    assert "-> ctypes.string_at(0)" in terminal.until(PROMPT)
    terminal.ask("up 2")
    assert terminal.ask("p batch_idx") == "13"
    terminal.type("continue\n")
    assert job.future.result().result == "reproduced"


def test_a_breakpoint_stops_only_a_replay_which_an_interrupt_then_ends(
    runtime, begin, terminal, tmp_path
):
    folder = run_doomed(runtime, tmp_path, "breakpoint")
    assert trialog.read(folder).state.status == "completed"
    job = begin(folder, start=8)
    assert "train_batch()" in terminal.until(PROMPT)
    batch_idx, pid = terminal.ask("!import os; print(batch_idx, os.getpid())").split()
    assert batch_idx == "13"
    job.cancel()
    assert job.future.result() is None
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid), 0)
    assert termios.tcgetattr(terminal.device)[3] & termios.ECHO


@pytest.mark.parametrize(("rank", "function"), [(None, "throw()"), (0, "train_batch()")])
def test_it_opens_on_the_rank_that_failed_or_on_another(
    begin, terminal, failed_on_rank_1, rank, function
):
    job = begin(failed_on_rank_1, debug=True, rank=rank)
    assert function in terminal.until(PROMPT)
    if rank is None:
        terminal.ask("up 2")
    # This sleep outlasts the time for which a failure on one rank waits for the other ranks.
    terminal.ask(f"!import time; time.sleep({0 if rank is None else 2.5})")
    here = terminal.ask("p batch_idx, self.context.distributed.get_rank()")
    assert here == f"(13, {1 if rank is None else 0})"
    terminal.type("continue\n")
    outcome = job.future.result()
    assert (outcome.result, outcome.batch_idx, outcome.rank) == ("reproduced", 13, 1)
    assert outcome.sample_indices == [108, 109, 110, 111]


@pytest.fixture(scope="module")
def failed_on_rank_1(runtime, tmp_path_factory):
    ranks = {"resources.slots_per_trial": 2, "data.rank": 1}
    return run_doomed(runtime, tmp_path_factory.mktemp("ranks"), "trial raise", ranks)
