"""Scenarios on one two-node Ray cluster. test_ray.py runs this, and asserts on what it saw.

A cluster and its two fork servers are slow to start, so the scenarios share them, and their order
matters.
"""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import trialog
from support import NOISY, TRIALOG, TRIALS, events, loopback_ray, noisy, run, scripting, wait_for

RATES = (0.01, 0.02, 0.03)
MID_STEP = 14
WHEREABOUTS = re.compile(r"^rank (\d) is on (\w+) with (\w+)$", re.MULTILINE)

seen = {}


def placed(ranks=1, rate=RATES[0], cues=None):
    overrides = {"resources.slots_per_trial": ranks, "hyperparameters.lr": rate}
    data = {"data.cues": str(cues)} if cues else {}
    return noisy({"entrypoint": "placed:Placed", **overrides, **data})


def whereabouts(folder):
    """The rank, node and reversed key of each worker that the trial has had."""
    return WHEREABOUTS.findall(Path(folder, "logs", "worker.log").read_text())


def refusal(action):
    try:
        action()
    except trialog.TrialogError as error:
        return f"{type(error).__name__}: {error}"
    return None


def open_and_close():
    with trialog.sync.open_runtime(launcher="ray"):
        pass


@contextlib.contextmanager
def holding(name):
    """Yield a folder of cues that holds a trial in mid-step, and a function to wait for that.

    The function returns the pid of the worker that is held.
    """
    (cues := Path("cues", name).resolve()).mkdir(parents=True)
    hold, held = cues / f"hold-{MID_STEP}", cues / f"held-{MID_STEP}"
    hold.touch()
    try:
        yield cues, lambda: wait_for(held.exists) and int(held.read_text())
    finally:
        hold.unlink()


@contextlib.contextmanager
def taken(*bundles):
    """Hold resources, as another job would."""
    group = ray.util.placement_group(list(bundles))
    assert group.wait(120)
    try:
        yield
    finally:
        ray.util.remove_placement_group(group)


def reservations(state):
    return sum(each["state"] == state for each in ray.util.placement_group_table().values())


def eventually(condition):
    """Return whether the condition holds within a minute. Checks call Ray, so they are few."""
    with contextlib.suppress(AssertionError):
        return wait_for(lambda: condition() or threading.Event().wait(0.05), 60)
    return False


def all_is_given_back():
    idle = reservations("CREATED") == reservations("PENDING") == 0
    return idle and ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"]


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def lineage(pid):
    """Return a worker, its fork server, and the Ray actor that owns the fork server."""
    worker = psutil.Process(pid)
    return [worker, *worker.parents()[:2]]


@contextlib.contextmanager
def command(cluster, name, cues=None):
    for file in ("noisy.py", "placed.py"):
        Path(file).write_bytes((TRIALS / file).read_bytes())
    config = NOISY | {"entrypoint": "placed:Placed", "data": {"cues": str(cues)}}
    Path(f"{name}.json").write_text(json.dumps(config))
    arguments = [*TRIALOG, "run", f"{name}.json", "--dir", name, "--launcher", "ray"]
    environment = os.environ | {"RAY_ADDRESS": cluster.address}
    with (
        Path(f"{name}.out").open("w") as output,
        subprocess.Popen(arguments, env=environment, stdout=output, stderr=output) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


def with_no_cluster():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for case, address in {"unset": "", "dead": f"127.0.0.1:{deaf.getsockname()[1]}"}.items():
            os.environ["RAY_ADDRESS"] = address
            seen[f"address {case}"] = refusal(open_and_close)
    del os.environ["RAY_ADDRESS"]
    seen["started without a cluster"] = ray.is_initialized()


def kill_the_coordinator(cluster):
    with holding("killed") as (cues, arrival), command(cluster, "killed", cues) as process:
        processes = lineage(arrival())
        seen["held before the kill"] = reservations("CREATED")
        wait_for(lambda: "rank 0 is on" in Path("killed.out").read_text())
        process.kill()
        seen["ended after the kill"] = eventually(lambda: all(map(is_gone, processes)))
        seen["free after the kill"] = eventually(all_is_given_back)


def signal_a_command_that_waits(cluster):
    with taken({"CPU": 1}, {"CPU": 1}), command(cluster, "signalled") as process:
        assert eventually(lambda: reservations("PENDING"))
        process.send_signal(signal.SIGTERM)
        seen["exit code on SIGTERM"] = process.wait(60)


def sweep(runtime, pool):
    with holding("first") as (cues, first), holding("second") as (other_cues, second):
        configs = [placed(1, *each) for each in zip(RATES, (cues, other_cues, None), strict=True)]
        trials = [pool.submit(run, runtime, f"sweep-{n}", configs[n]) for n in (0, 1)]
        processes = lineage(first()) + lineage(second())
        trials.append(pool.submit(run, runtime, "sweep-2", configs[2]))
        seen["listening"] = listening()
        seen["command lines"] = command_lines_and_environments()
    for trial in trials:
        trial.result()
    seen["free between trials"] = eventually(all_is_given_back)
    return processes


def listening():
    """Return the addresses on which this process listens. One of them is Ray's own."""
    sockets = psutil.Process().net_connections("inet")
    return [each.laddr[:2] for each in sockets if each.status == psutil.CONN_LISTEN]


def command_lines_and_environments():
    texts = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            texts += [*process.cmdline(), *process.environ().values()]
    return "\n".join(texts)


def preempt_a_trial_that_waits(runtime, pool):
    with taken({"CPU": 1}), runtime.open_trial("ranks", placed(2)) as trial:
        waiting = pool.submit(trial.run)
        assert eventually(lambda: reservations("PENDING"))
        seen["free while two ranks wait"] = eventually(lambda: ray.available_resources().get("CPU"))
        trial.preempt()
        seen["preempted"] = waiting.result().status
        seen["workers before preemption"] = len(events("ranks", "WorkerStarted"))
        seen["withdrawn"] = eventually(lambda: not reservations("PENDING"))


def hide_the_folder(runtime, pool):
    """Remove the launch's scratch folder, to imitate a node that lacks the shared storage."""
    with taken({"CPU": 1}, {"CPU": 1}):
        waiting = pool.submit(refusal, lambda: run(runtime, "unseen", placed()))
        assert eventually(lambda: reservations("PENDING"))
        (launch,) = Path("unseen", "scratch").iterdir()
        launch.rmdir()
    seen["unseen"] = waiting.result()


def remove_a_node(runtime, pool, cluster):
    with holding("moved") as (cues, arrival):
        with taken({"CPU": 1, "head": 1}):
            trial = pool.submit(run, runtime, "moved", placed(cues=cues))
            processes = lineage(arrival())
        cluster.remove_node(*cluster.worker_nodes, allow_graceful=False)
        seen["ended with their node"] = eventually(lambda: all(map(is_gone, processes)))
    trial.result()


def crowd_the_node_that_is_left(runtime, pool):
    with runtime.open_trial("idle", placed()) as idle:
        idle.train(1)
        eager = pool.submit(run, runtime, "eager", placed(), 1)
        seen["idle trial gave way"] = eventually(eager.done), idle.state.status
    eager.result()


def ask_for_too_much(runtime):
    from trialog._coordinator.launch.ray import cluster

    seen["more than the runtime has"] = refusal(lambda: run(runtime, "four", placed(4)))
    assert eventually(lambda: ray.cluster_resources()["CPU"] == 1)
    cluster._PATIENCE_SECONDS = 0
    seen["more than is left"] = refusal(lambda: run(runtime, "two", placed(2)))


def share_a_connection(address):
    os.environ["RAY_ADDRESS"] = address
    with contextlib.ExitStack() as second:
        with trialog.sync.open_runtime(launcher="ray"):
            second.enter_context(trialog.sync.open_runtime(launcher="ray"))
        seen["connected"] = [ray.is_initialized()]
    seen["connected"].append(ray.is_initialized())


def files_with_a_key():
    secrets = [
        bytes.fromhex(key)[::-1]
        for log in Path().glob("*/logs/worker.log")
        for _, _, key in whereabouts(log.parent.parent)
    ]
    files = [file for top in (Path(), Path.home()) for file in top.rglob("*") if file.is_file()]
    texts = {str(file): file.read_bytes() for file in files}
    texts["command lines"] = seen.pop("command lines").encode()
    seen["keys"], seen["searched"] = [len(secrets), len(set(secrets))], list(texts)
    seen["leaks"] = [name for name, text in texts.items() if any(key in text for key in secrets)]


def main():
    with_no_cluster()
    nodes = [
        {"num_cpus": 1, "resources": {name: 1}, "env_vars": {"NODE_NAME": name}}
        for name in ("head", "other")
    ]
    with loopback_ray.cluster(*nodes) as cluster, ThreadPoolExecutor() as pool:
        kill_the_coordinator(cluster)
        signal_a_command_that_waits(cluster)
        seen["listening before"] = listening()
        with trialog.sync.open_runtime(launcher="ray") as runtime:
            processes = sweep(runtime, pool)
            run(runtime, "killed")
            preempt_a_trial_that_waits(runtime, pool)
            run(runtime, "ranks")
            faults = ["preempt@batch=5", "kill-worker@batch=9"]
            scripting.run_through(runtime, "script", scripting.config("flat.py"), faults)
            env = {"NODE_NAME": "renamed", "OMP_NUM_THREADS": "1"}
            run(runtime, "own-env", placed(), 8, env=env, faults=["kill-worker@batch=5"])
            hide_the_folder(runtime, pool)
            remove_a_node(runtime, pool, cluster)
            crowd_the_node_that_is_left(runtime, pool)
            ask_for_too_much(runtime)
        seen["ended with the runtime"] = eventually(lambda: all(map(is_gone, processes)))
        seen["free at the end"] = eventually(all_is_given_back)
        seen["host still connected"] = ray.is_initialized()
        ray.shutdown()
        share_a_connection(cluster.address)
    files_with_a_key()


if __name__ == "__main__":
    import psutil
    import ray

    try:
        main()
    finally:
        Path("seen.json").write_text(json.dumps(seen))
