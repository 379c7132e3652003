"""Trials share the slots in order, and none can harm another."""

import contextlib
import itertools
import os
import resource
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import trio

import trialog
from support import events, noisy, results, run
from support.embedding import contents, held, troubled, under_trio, workers

SLOTS = 3


@contextlib.contextmanager
def all_but_one_slot_busy(runtime, folder):
    with contextlib.ExitStack() as stack:
        for number in range(SLOTS - 1):
            (cues := folder / f"busy-{number}").mkdir()
            config = noisy({"data.cues": cues})
            trial = stack.enter_context(runtime.open_trial(cues / "trial", config))
            stack.enter_context(held(cues, 0, trial.train, 1))
        yield


def test_trials_take_a_slot_in_the_order_asked_and_one_at_a_time(runtime, tmp_path):
    folders = [tmp_path / name for name in "dbca"]

    async def scheduler(runtime):
        async def work(folder, task_status):
            async with runtime.open_trial(folder, noisy()) as trial:
                task_status.started()
                await trial.train(1)

        async with trio.open_nursery() as nursery:
            for folder in folders:
                await nursery.start(work, folder)

    with all_but_one_slot_busy(runtime, tmp_path):
        under_trio(runtime, scheduler)
    for earlier, later in itertools.pairwise(folders):
        (saved,), (started,) = (
            events(earlier, "CheckpointCommitted"),
            events(later, "WorkerStarted"),
        )
        assert saved.time < started.time
    assert len({pid for folder in folders for pid in workers(folder)}) == len(folders)


def test_an_idle_trial_gives_way_and_goes_on_later(runtime, undisturbed, tmp_path):
    with (
        all_but_one_slot_busy(runtime, tmp_path),
        runtime.open_trial(tmp_path / "idle", noisy()) as idle,
    ):
        idle.train(7)
        assert run(runtime, tmp_path / "other", noisy()).status == "completed"
        assert trialog.read(idle.path).state.last_ckpt == 7
        assert not psutil.pid_exists(workers(idle.path)[0])
        assert idle.run().status == "completed"
    assert (idle.state.digest, idle.state.restarts) == (undisturbed["digest"], 0)


def test_a_trial_that_can_never_fit_is_refused_at_once(runtime, tmp_path):
    config = noisy({"resources.slots_per_trial": SLOTS + 1})
    with pytest.raises(trialog.ConfigError, match="slots_per_trial"):
        run(runtime, tmp_path / "trial", config)
    assert not contents(tmp_path)


def test_crashes_hangs_and_bad_configs_leave_a_neighbour_alone(runtime, undisturbed, tmp_path):
    (hang := tmp_path / "hang").mkdir()
    (hang / "hold-2").touch()
    once = {"max_restarts": 0}
    neighbours = {
        "signal 6": (troubled("crash"), once),
        "no progress": (noisy({"data.cues": hang}), once | {"recovery.hang_timeout": 0.3}),
        "Missing": (noisy({"entrypoint": "noisy:Missing"}), once),
        "Invalid learning rate": (noisy({"hyperparameters.lr": -1.0}), once),
    }

    def fails(cause):
        config, overrides = neighbours[cause]
        with pytest.raises(trialog.TrialFailed, match=cause):
            run(runtime, tmp_path / cause, config, overrides=overrides)

    with (
        runtime.open_trial(tmp_path / "calm", noisy({"data.cues": tmp_path})) as calm,
        held(tmp_path, 10, calm.run),
        ThreadPoolExecutor(len(neighbours)) as pool,
    ):
        list(pool.map(fails, neighbours))
    assert results(calm.path) == undisturbed
    assert len(workers(calm.path)) == 1


def test_a_worker_on_the_cpu_is_shown_no_gpu(runtime, tmp_path):
    with runtime.open_trial(tmp_path, noisy({"entrypoint": "embedded:Telling"})) as trial:
        assert trial.train(1).batch_metrics[0]["gpus_shown"] == ""


def test_more_trials_can_be_open_than_there_are_descriptors(runtime, undisturbed, tmp_path):
    (code := tmp_path / "code").mkdir()
    usual, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = 2 * (max(map(int, os.listdir("/dev/fd"))) + 15)  # noqa: PTH208
    with contextlib.ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (usual, hard))
        for number in range(limit):
            stack.enter_context(runtime.open_trial(tmp_path / str(number), noisy(root=code)))
        assert run(runtime, tmp_path / "last", noisy()).digest == undisturbed["digest"]
