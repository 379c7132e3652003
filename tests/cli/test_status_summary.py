"""`trialog status` on one trial: why it ended, its validations, epochs and time."""

import json

import pytest
from click.testing import CliRunner

import trialog
from support import events as events_of
from support import noisy
from support.histories import Written
from support.paper import failure
from trialog._cli.status import status
from trialog_wire import events

RESUMED, OPENED = events.TrialResumed(), events.TrialOpened(1, "/", ".")


def shown(folder, *options):
    result = CliRunner().invoke(status, [str(folder), *options])
    assert result.exit_code == 0, result.output
    return result.stdout


def rows(folder):
    return dict(line.split(maxsplit=1) for line in shown(folder).splitlines()[1:])


def test_a_finished_trial_is_summed_up(tmp_path):
    trial = Written({"searcher.max_length": 25})
    trial.do("T10").validate({"m": 0.25, "other": 1})
    trial.answer(trial.next("T15"), skipped_updates=2)
    trial.validate({"m": 0.5, "other": 2}).log(events.TrialHalted("completed"))
    trial.save(tmp_path, times=[0] * (len(trial.events) - 1) + [3725])

    assert rows(tmp_path) == {
        "reason": "it reached max_length (25 batches)",
        "epochs": "2.50",
        "time": "1 h 2 min",
        "steps": "2",
        "restarts": "0",
        "skipped": "2 updates, whose gradients overflowed",
        "validation": "m=0.5 other=2 (after 25)",
        "best": "0.25 (after 10)",
    }
    told = json.loads(shown(tmp_path, "--json"))
    assert (told["epochs"], told["seconds"], told["skipped_updates"]) == (2.5, 3725, 2)
    assert told["reason"] == rows(tmp_path)["reason"]
    assert told["best"]["validation_metrics"] == {"m": 0.25, "other": 1}


@pytest.mark.parametrize(
    ("halt", "asked", "reason", "hparams"),
    [
        ("paused", False, None, None),
        ("preempted", False, None, None),
        ("stopped", True, "it asked to stop", None),
        ("stopped", False, "its scheduler stopped it", None),
        ("failed", False, "the restart policy gave up", None),
        ("invalid_hp", False, "it refused its hyperparameters", "global_batch_size=4"),
        ("out_of_memory", False, "it ran out of memory", "global_batch_size=4"),
    ],
)
def test_each_ending_has_its_reason(tmp_path, halt, asked, reason, hparams):
    trial = Written()
    trial.answer(trial.next("T1"), stop_requested=asked)
    trial.log(events.TrialHalted(halt))
    found = rows(trial.save(tmp_path))
    assert [found.get(row) for row in ("reason", "hparams", "skipped")] == [reason, hparams, None]


@pytest.mark.parametrize(
    ("overrides", "loader_length", "epochs"),
    [({}, 5, 3), ({}, 0, None), ({"records_per_epoch": 40}, 0, 1.5)],
)
def test_epochs_are_counted_where_their_length_is_known(tmp_path, overrides, loader_length, epochs):
    Written(overrides, loader_length=loader_length).do("T15").save(tmp_path)
    assert trialog.read(tmp_path).state.epochs == epochs


PAUSED, LOST = events.TrialHalted("paused"), events.WorkerLost(failure("exit"))
STRETCHES = {
    "a live run counts to its latest work": ([(3, "T1"), (5, "V")], 5),
    "a pause does not count": ([(4, PAUSED), (50, OPENED), (90, RESUMED), (92, PAUSED)], 6),
    "a restart counts": ([(2, LOST), (7, "start"), (8, "T1")], 8),
    "a dead coordinator does not": ([(3, "T1"), (50, OPENED), (60, "start"), (62, PAUSED)], 5),
    "nor does closing what it left": ([(3, "T1"), (50, OPENED), (60, PAUSED)], 3),
    "a clock set back takes nothing away": ([(4, PAUSED), (90, RESUMED), (10, PAUSED)], 4),
}


@pytest.mark.parametrize(("script", "seconds"), STRETCHES.values(), ids=STRETCHES)
def test_time_is_that_spent_running(tmp_path, script, seconds):
    trial, times = Written(), [-20, 0]
    for time, what in script:
        if what == "start":
            trial.start_worker()
        else:
            (trial.do if isinstance(what, str) else trial.log)(what)
        times += [time] * (len(trial.events) - len(times))
    assert trialog.read(trial.save(tmp_path, times)).state.seconds == seconds


def test_a_worker_that_outlives_a_pause_is_running_again(runtime, tmp_path):
    with runtime.open_trial(tmp_path, noisy()) as trial:
        trial.run(4)
        seconds = trial.state.seconds
        trial.train(1)
        assert trial.state.status == "running"
        assert trial.state.seconds > seconds
    assert len(events_of(tmp_path, "TrialResumed")) == 2
