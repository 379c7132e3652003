"""The Ray launcher, on a real cluster of two nodes with one CPU each. See ray_scenarios.py."""

import fcntl
import json
import os
import sys

import pytest

import trialog
from support import events, loopback_ray, ray_scenarios, results, run, scripting
from support.ray_scenarios import MID_STEP, RATES, placed, whereabouts

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The folder in which the scenarios ran. They run once, even with several pytest processes."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "ray"
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            folder.mkdir()
            # At Ray's default priority, its workers would wait for all the other tests.
            eager = {"RAY_worker_niceness": "0"}
            done = loopback_ray.python(ray_scenarios.__file__, cwd=folder, env=eager)
            (folder / "failure").write_text(done.stderr + "\nIt failed." if done.returncode else "")
    assert not (failure := (folder / "failure").read_text()), failure[-6000:]
    return folder


@pytest.fixture(scope="module")
def seen(folder):
    return json.loads((folder / "seen.json").read_text())


def nodes(trial):
    return [node for _, node, _ in whereabouts(trial)]


def test_a_sweep_spreads_over_both_nodes_with_the_local_results(
    folder, seen, runtime, undisturbed, tmp_path
):
    assert sorted(nodes(folder / "sweep-0") + nodes(folder / "sweep-1")) == ["head", "other"]
    run(runtime, tmp_path, placed(rate=RATES[1]))
    assert results(folder / "sweep-0") == undisturbed
    assert results(folder / "sweep-1") == results(tmp_path) != undisturbed
    assert trialog.read(folder / "sweep-2").state.status == "completed"
    assert seen["free between trials"]


def test_a_script_has_the_local_results(folder, runtime, tmp_path):
    run(runtime, tmp_path, scripting.config("flat.py"))
    assert results(folder / "script") == results(tmp_path)
    assert len(events(folder / "script", "WorkerStarted")) == 3


def test_a_trials_environment_holds_on_a_node_and_across_a_restart(folder):
    assert nodes(folder / "own-env") == ["renamed", "renamed"]


def test_a_trial_has_a_rank_on_each_node_and_the_local_results(folder, runtime, tmp_path):
    assert sorted(nodes(folder / "ranks")) == ["head", "other"]
    (started,) = events(folder / "ranks", "WorkerStarted")
    assert len(set(started.pids) - {0}) == 2
    run(runtime, tmp_path, placed(2))
    assert results(folder / "ranks") == results(tmp_path)


def test_a_trial_whose_node_is_removed_in_mid_step_goes_on_elsewhere(folder, seen, undisturbed):
    assert MID_STEP % placed().scheduling_unit
    assert nodes(folder / "moved") == ["other", "head"]
    (lost,) = events(folder / "moved", "WorkerLost")
    assert "The Ray node at 127.0.0.1 was lost" in lost.failure.traceback
    assert seen["ended with their node"]
    assert results(folder / "moved") == undisturbed


def test_an_idle_trial_gives_way_when_the_cluster_has_shrunk(seen):
    assert seen["idle trial gave way"] == [True, "paused"]


def test_a_killed_coordinator_leaves_no_resource_held_and_no_process(folder, seen, undisturbed):
    assert seen["held before the kill"] == 1
    assert seen["free after the kill"]
    assert seen["ended after the kill"]
    assert results(folder / "killed") == undisturbed


def test_a_closed_runtime_gives_all_back_and_leaves_the_hosts_connection(seen):
    assert seen["free at the end"]
    assert seen["ended with the runtime"]
    assert seen["host still connected"]


def test_runtimes_share_the_connection_that_they_made_until_the_last_closes(seen):
    assert seen["connected"] == [True, False]


def test_the_command_shows_what_a_worker_prints(folder):
    assert "rank 0 is on" in (folder / "killed.out").read_text()


def test_each_launch_has_a_key_of_its_own_in_no_file_or_command_line(seen):
    launches, different = seen["keys"]
    assert launches == different >= 9
    for name in ("events.log", "raylet.out", "gcs_server.out", "killed.out", "command lines"):
        assert any(each.endswith(name) for each in seen["searched"]), name
    assert seen["leaks"] == []


def test_the_coordinator_listens_on_loopback_only(seen):
    assert [
        host for host, port in seen["listening"] if [host, port] not in seen["listening before"]
    ] == ["127.0.0.1"]


def test_ranks_are_reserved_together_and_the_wait_can_be_preempted(seen):
    assert seen["free while two ranks wait"] == 1
    assert (seen["preempted"], seen["workers before preemption"]) == ("preempted", 0)
    assert seen["withdrawn"]


def test_sigterm_preempts_a_command_that_waits_for_the_cluster(folder, seen):
    assert seen["exit code on SIGTERM"] == 75
    # Ray's own signal handler would print this word.
    assert "SIGTERM" not in (folder / "signalled.out").read_text()


MESSAGES = {
    "address unset": "There is no Ray cluster to join: RAY_ADDRESS is ''. Set RAY_ADDRESS",
    "address dead": "No Ray cluster answers at 127.0.0.1:",
    "more than the runtime has": "resources.slots_per_trial is 4, but this runtime has only 2",
    "more than is left": "The trial needs 2 CPU, but the Ray cluster has 1. Add a node",
    "unseen": "The Ray node at 127.0.0.1 cannot write in ",
}


@pytest.mark.parametrize("case", MESSAGES)
def test_a_cluster_that_cannot_run_the_trial_is_refused_with_the_reason(seen, case):
    assert seen[case].startswith(f"ConfigError: {MESSAGES[case]}")


def test_no_cluster_is_ever_started(seen):
    assert not seen["started without a cluster"]


def test_without_ray_installed_the_message_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(trialog.ConfigError, match=r"pip install 'trialog\[ray\]'"):
        ray_scenarios.open_and_close()
