"""`--follow`, against a real writer of the log."""

import contextlib
import json
import os
import signal
import subprocess
import time

import pytest

from support import TRIALOG, cli
from support.histories import Written
from trialog._inspect.following import follow
from trialog._inspect.history import MetricRows, trial_folder
from trialog._store.log import LogWriter
from trialog_wire import events


class Coordinator:
    """A stand-in coordinator: it holds a folder's lock, and logs the events of a `PaperTrial`."""

    def __init__(self, path, trial):
        folder, self._trial = trial_folder(path), trial
        self._writer = LogWriter(folder.disk, folder.log, folder.lock(), lambda _: None)
        self._writer.recover()
        self.log(events.TrialOpened(1, "/", "."), events.TrialResumed())

    def log(self, *news):
        for event in news:
            self._trial.log(event)
        for event in self._trial.events[self._writer.count :]:
            self._writer.append(event, time.time())

    def train(self, *losses):
        self._trial.step({"loss": list(losses)})
        self.log()

    def close(self):
        self._writer.close()


@contextlib.contextmanager
def following(*arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    buffered = os.environ | {"PYTHONUNBUFFERED": ""}

    def hear_ctrl_c():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    command = [*TRIALOG, *map(str, arguments), "--follow"]
    with subprocess.Popen(command, env=buffered, preexec_fn=hear_ctrl_c, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def test_rows_arrive_live_and_once_across_a_restart(tmp_path):
    trial = Written()
    first = Coordinator(trial.save(tmp_path), trial)
    with following("metrics", tmp_path, "--kind=batch", "--json") as follower:
        trial.suspend(step := trial.next("T3"), 1)
        first.log()
        assert json.loads(follower.stdout.readline())["steps_completed"] == 1
        first.close()
        assert "has died" in follower.stderr.readline()

        with contextlib.closing(Coordinator(tmp_path, trial)) as second:
            trial.answer(step)
            second.log(events.TrialHalted("completed"))
            assert [json.loads(line)["steps_completed"] for line in follower.stdout] == [2, 3]
            assert follower.wait() == 0


@pytest.mark.parametrize("kind", ["batch", "training"])
def test_no_row_is_doubled_when_the_log_loses_what_was_already_read(tmp_path, kind):
    trial = Written()
    log = trial.save(tmp_path) / "events.log"

    def script():
        with contextlib.closing(Coordinator(tmp_path, trial)) as first:
            yield
            first.train(1.0)
            durable, state, count = log.stat().st_size, trial.state, len(trial.events)
            first.train(2.0)
            first.train(3.0)
            yield
        os.truncate(log, durable)
        trial.state, trial.events = state, trial.events[:count]
        with contextlib.closing(Coordinator(tmp_path, trial)) as second:
            for loss in (2.0, 3.0, 4.0):
                second.train(loss)
            second.log(events.TrialHalted("preempted"))
        yield

    acts, rows = script(), MetricRows(kind, log)
    next(acts)
    turns = list(follow(trial_folder(tmp_path), acts.__next__))
    assert [row["metrics"]["loss"] for turn in turns for row in rows.of(turn.event)] == [1, 2, 3, 4]
    assert [turn.event.type for turn in turns].count("TrialCreated") == 1
    assert turns[-1].after.status == "preempted"


def test_following_ends_when_no_coordinator_comes_back(tmp_path):
    trial = Written()
    coordinator = Coordinator(trial.save(tmp_path), trial)
    coordinator.train(1.0)
    turns = list(follow(trial_folder(tmp_path), coordinator.close, patience=0))
    assert len(turns) == len(trial.events)
    followed = cli("metrics", tmp_path, "--kind=batch", "--csv", "--follow")
    assert (followed.stdout, followed.stderr) == ("steps_completed,loss\n1,1.0\n", "")


@pytest.mark.parametrize(("how", "code"), [("ctrl-c", 130), ("closed pipe", 0)])
def test_following_an_idle_trial_ends_quietly(tmp_path, how, code):
    trial = Written()
    with (
        contextlib.closing(Coordinator(trial.save(tmp_path), trial)),
        following("log", tmp_path) as follower,
    ):
        assert any("opened" in line for line in follower.stdout)
        if how == "ctrl-c":
            follower.send_signal(signal.SIGINT)
        else:
            follower.stdout.close()
        assert (follower.stderr.read(), follower.wait()) == ("", code)
