"""`trialog verify` and `trialog diff`."""

import json
import os
import shutil

import pytest
from attrs import evolve

import trialog
from support import cli, events, noisy, results, run
from support.histories import Written, contents
from support.paper import CODE
from trialog._inspect.history import trial_folder
from trialog._store.code import Code
from trialog._store.repair import examine, repair
from trialog_wire.events import CheckpointCommitted, TrialForked
from trialog_wire.workloads import Position


@pytest.fixture(scope="module")
def finished(runtime, tmp_path_factory):
    folder = tmp_path_factory.mktemp("verified")
    run(runtime, folder, noisy())
    return folder


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)
    return bytes(data)


def test_a_repaired_log_resumes_to_the_same_bits(runtime, finished, copy, undisturbed):
    log = copy / "events.log"
    damaged = flip(log, log.stat().st_size // 2)
    before = contents(copy)
    assert "trialog verify --repair" in cli("status", copy, code=2).stderr
    assert "log: damaged at offset" in cli("verify", copy, code=1).stdout
    assert contents(copy) == before

    assert "The log now ends after" in cli("verify", copy, "--repair").stdout
    assert (copy / "events.log.damaged-1").read_bytes() == damaged
    assert 0 < trialog.read(copy).state.steps_completed < 30
    run(runtime, copy)
    assert results(copy) == undisturbed
    last = trialog.read(finished).state.checkpoints[-1]
    assert (copy / "checkpoints.damaged-1" / last.uuid / "state.pt").exists()
    assert examine(trial_folder(copy)).is_sound
    assert json.loads(cli("diff", finished, copy, "--json").stdout)["batch_idx"] is None


@pytest.mark.parametrize("offset", [0, 9, 20, 31])
def test_a_damaged_header_costs_no_event(finished, copy, offset):
    flip(copy / "events.log", offset)
    assert repair(trial_folder(copy), 0.0).left.is_sound
    assert events(copy) == events(finished)


def test_repair_drops_a_damaged_checkpoint_but_cannot_mend_code(copy):
    *others, last = trialog.read(copy).state.checkpoints
    flip(last.path / "state.pt", 500)
    flip(next(copy.glob("code/*/noisy.py")), 10)
    told = cli("verify", copy, "--repair", code=1)
    assert "after 30 batches: state.pt does not match its hash" in told.stdout
    assert "Recorded code cannot be repaired" in told.stderr
    assert trialog.read(copy).state.checkpoints == tuple(others)
    assert not last.path.exists()


def test_a_torn_tail_is_no_damage_and_a_locked_trial_is_not_repaired(runtime, copy):
    with (copy / "events.log").open("ab") as log:
        log.write(b"half of a frame")
    assert examine(trial_folder(copy)).is_sound
    with runtime.open_trial(copy):
        assert "in use by another process" in cli("verify", copy, "--repair", code=2).stderr


@pytest.mark.parametrize(("at", "refusal"), [(b"entrypoint", "no intact"), (b"loss", "its parent")])
def test_repair_refuses_to_go_back_to_nothing_or_to_a_parent(tmp_path, at, refusal):
    trial = Written().step({"loss": [1.0]})
    trial.log(TrialForked("cd" * 16, trial.events[0].config, CODE, "../parent", {}, 1))
    log = trial.save(tmp_path, log_id="cd" * 16) / "events.log"
    damaged = flip(log, log.read_bytes().index(at))
    with pytest.raises(trialog.LogCorrupted, match=refusal):
        repair(trial_folder(tmp_path), 0.0)
    assert log.read_bytes() == damaged


def test_no_path_in_a_log_is_followed_out_of_its_folder(tmp_path):
    (tmp_path / "outside").mkdir()
    os.mkfifo(tmp_path / "outside" / "pipe")  # Any code that opens this pipe will hang.
    (tmp_path / "outside" / "secret.py").write_text("secret")
    trial, folder = Written().do("T1"), tmp_path / "trial"
    trial.events[0] = evolve(trial.events[0], code="../../outside")
    trial.log(CheckpointCommitted("../../outside", Position(3, 1), "d", {"pipe": "0"}))
    trial.log(CheckpointCommitted("a" * 32, Position(3, 1), "d", {"../../../outside/pipe": "0"}))
    (trial.save(folder) / "checkpoints" / ("a" * 32)).mkdir(parents=True)
    done = repair(trial_folder(folder), 0.0)
    assert len(done.dropped) == 2
    assert done.left.code == {"../../outside": "its name is not an id"}
    assert {path.name for path in tmp_path.glob("outside/*")} == {"pipe", "secret.py"}
    assert "which is not an id" in cli("diff", folder, folder, code=2).stderr


def test_diff_names_all_that_differs(tmp_path):
    for name, lr, losses in (("a", 0.1, [1.0, 0.5, 0.0]), ("b", 0.2, [1.0, 0.5, -0.0, 3.0])):
        trial = Written({"name": name, "hyperparameters.lr": lr}).step({"loss": losses})
        code = Code({"model.py": f"same\nrate = {lr}\x1b[2J\n".encode(), f"{name}.py": b""})
        trial.events[0] = evolve(trial.events[0], code=code.digest)
        trial.events[1] = evolve(trial.events[1], environment={"torch": name, "numpy": "2"})
        trial_folder(trial.save(tmp_path / name)).record(code)
    assert cli("diff", "a", "b", cwd=tmp_path, code=1).stdout.splitlines() == [
        "config:",
        "  hyperparameters.lr: 0.1 -> 0.2",
        "code:",
        *("  a.py", "    only in the first trial", "  b.py", "    only in the second trial"),
        *("  model.py", "    @@ -1,2 +1,2 @@", "     same"),
        *("    -rate = 0.1\\x1b[2J", "    +rate = 0.2\\x1b[2J"),
        "environment:",
        "  torch: a -> b",
        "results: they first differ at batch 2",
        "  loss: 0.0 -> -0.0",
        "  batches trained: 3 -> 4",
    ]
    found = json.loads(cli("diff", "a", "b", "--json", cwd=tmp_path, code=1).stdout)
    assert (found["batch_idx"], found["config"]) == (2, {"hyperparameters.lr": [0.1, 0.2]})
