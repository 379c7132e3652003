"""`runtime.record`: the first value for a key wins, and outlives the scheduler."""

import asyncio
import math
import os
import signal
import subprocess
import sys

import pytest

from support import noisy
from support.embedding import contents
from trialog import ConfigError, LogCorrupted, TrialLocked, aio, sync


@pytest.fixture
def journal(tmp_path):
    return tmp_path / "runs" / "sweep.log"


def keep(journal, **values):
    with sync.open_runtime(1, journal=journal) as runtime:
        for key, value in values.items():
            runtime.record(key, value)
        return list(runtime.records.items())


def test_the_first_value_wins_and_the_order_is_kept(journal):
    with sync.open_runtime(1, journal=journal) as runtime:
        assert runtime.record("z", False) is False
        assert runtime.record("z", True) is False
        assert runtime.record("a", None) is None
    assert keep(journal, m=3, a=2, z=1) == [("z", False), ("a", None), ("m", 3)]


def test_a_caller_gets_what_a_second_start_would_get(journal):
    with sync.open_runtime(1, journal=journal) as runtime:
        first = runtime.record("key", {"rungs": (1, 2), "loss": math.inf})
        assert first == runtime.records["key"] == {"rungs": [1, 2], "loss": math.inf}
        first["rungs"].clear()
        runtime.records["key"]["rungs"].clear()
        assert runtime.record("key", None)["rungs"] == [1, 2]
    assert keep(journal) == [("key", {"rungs": [1, 2], "loss": math.inf})]


def test_rivals_for_a_key_all_get_the_first_ones_value(journal):
    async def race():
        async with aio.open_runtime(1, journal=journal) as runtime:
            return await asyncio.gather(*(runtime.record(str(n // 4), n) for n in range(200)))

    assert asyncio.run(race()) == [n - n % 4 for n in range(200)]


def test_a_record_that_was_returned_survives_a_kill(journal):
    script = """
import os, sys, trialog
with trialog.sync.open_runtime(1, journal=sys.argv[1]) as runtime:
    runtime.record("a", 1)
    os.kill(os.getpid(), 9)
"""
    environment = os.environ | {"TMPDIR": str(journal.parent.parent)}
    killed = subprocess.run([sys.executable, "-c", script, journal], env=environment)
    assert killed.returncode == -signal.SIGKILL
    assert keep(journal, a=2) == [("a", 1)]


def test_a_torn_tail_is_cut_and_damage_is_refused(journal):
    keep(journal, first="kept")
    intact = journal.read_bytes()
    keep(journal, second="lost")
    journal.write_bytes(journal.read_bytes()[: len(intact) + 20])
    assert keep(journal, second="again") == [("first", "kept"), ("second", "again")]

    damaged = journal.read_bytes().replace(b"kept", b"kelp")
    journal.write_bytes(damaged)
    with pytest.raises(LogCorrupted, match="offset"):
        keep(journal)
    assert journal.read_bytes() == damaged


@pytest.mark.parametrize(("key", "value"), [(1, 1), ("key", object()), ("key", 2**70)])
def test_what_would_not_read_back_is_refused(journal, key, value):
    with sync.open_runtime(1, journal=journal) as runtime, pytest.raises(ConfigError):
        runtime.record(key, value)
    assert keep(journal, key=1) == [("key", 1)]


def test_a_journal_has_one_writer(journal):
    with sync.open_runtime(1, journal=journal), pytest.raises(TrialLocked, match="journal"):
        keep(journal)


def test_recording_needs_a_journal(runtime):
    assert runtime.records == {}
    with pytest.raises(ConfigError, match="no journal"):
        runtime.record("key", 1)


@pytest.mark.parametrize("name", ["trial/events.log", "notes.txt", "trial"])
def test_a_path_that_holds_something_else_is_left_alone(runtime, tmp_path, name):
    (tmp_path / "notes.txt").write_text("Mine. " * 20)
    with runtime.open_trial(tmp_path / "trial", noisy()):
        pass
    before = contents(tmp_path)
    with pytest.raises(ConfigError, match=name):
        keep(tmp_path / name)
    assert contents(tmp_path) == before
