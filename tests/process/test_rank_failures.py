"""One rank among several fails, the number of ranks changes, or trials compete for slots."""

import itertools

import pytest
import trio

import trialog
from support import events, noisy, results, run
from support.disturbances import Scene
from trialog import testing

PAIR = {"entrypoint": "ranked:SecondCued", "resources.slots_per_trial": 2}
STOP = "os.kill(os.getpid(), signal.SIGSTOP)"
SIMULATED = {
    "entrypoint": "any:Trial",
    "searcher": {"metric": "error", "max_length": 60},
    "scheduling_unit": 7,
    "min_validation_period": 20,
    "min_checkpoint_period": 15,
}


@pytest.fixture(scope="module")
def calm(runtime, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    run(runtime, folder, noisy(PAIR))
    return folder


def test_a_dead_raising_or_stopped_rank_is_named_and_all_restart(runtime, calm, tmp_path):
    scene = Scene(tmp_path)
    scene.cue("build", STOP, "os._exit(3)", "1 / 0")
    scene.cue(5, "os._exit(3)")
    scene.cue(13, "1 / 0")
    scene.cue(21, STOP)
    scene.cue(26, "loop_forever()")
    run(runtime, scene.folder, scene.config(PAIR | {"recovery.hang_timeout": 2}))
    assert [(each.rank, each.type, each.batch_idx) for each in scene.failures()] == [
        (1, "WorkerHang", None),
        (1, "WorkerExit", None),
        (1, "ZeroDivisionError", None),
        (1, "WorkerExit", 5),
        (1, "ZeroDivisionError", 13),
        (1, "WorkerHang", 21),
        (1, "WorkerHang", 26),
    ]
    assert "rank 1" in scene.failures()[-1].message
    assert "loop_forever" in scene.failures()[-1].traceback
    assert results(scene.folder) == results(calm)


# As under NCCL, the call returns at once and the rank waits elsewhere, with no sign in its stack.
AHEAD = "torch.distributed.all_reduce(torch.ones(1), async_op=True); threading.Event().wait()"


@pytest.mark.parametrize("stuck", [0, 1])
def test_the_rank_that_is_behind_is_blamed_for_a_hang(runtime, scene, stuck):
    config = {"entrypoint": "cued:Cued", "recovery.hang_timeout": 2, "max_restarts": 0}
    act = f"exec('loop_forever()' if self.context.distributed.rank == {stuck} else {AHEAD!r})"
    (scene.cues / "always-1").write_text(act)
    with pytest.raises(trialog.TrialFailed) as raised:
        run(runtime, scene.folder, scene.config(PAIR | config))
    assert raised.value.failure.rank == stuck
    assert "loop_forever" in raised.value.failure.traceback


def test_invalid_hyperparameters_on_one_rank_end_the_trial(runtime, tmp_path):
    scene = Scene(tmp_path)
    scene.cue(5, "raise trialog.InvalidHP('too wide')")
    state = run(runtime, scene.folder, scene.config(PAIR))
    assert (state.status, state.failure.rank, state.restarts) == ("invalid_hp", 1, 0)


@pytest.mark.parametrize("ranks", [1, 3])
def test_another_number_of_ranks_is_refused_but_a_fork_takes_it(runtime, calm, tmp_path, ranks):
    change = {"resources.slots_per_trial": ranks, "hyperparameters.global_batch_size": 6}
    with pytest.raises(trialog.ConfigError, match=rf"slots_per_trial was 2 .* now {ranks}\..*fork"):
        run(runtime, calm, overrides={"resources.slots_per_trial": ranks})
    runtime.fork(calm, tmp_path, overrides=change | {"searcher.max_length": 32})
    state = run(runtime, tmp_path)
    assert (state.status, state.steps_completed, state.diverged_at) == ("completed", 32, None)
    started = events(tmp_path, "WorkerStarted")[-1]
    assert len(started.pids) == ranks
    assert started.checkpoint == trialog.read(calm).state.checkpoints[-1].uuid


def simulated(ranks):
    return SIMULATED | {"resources": {"slots_per_trial": ranks}}


def curve(hparams, batches):
    return 1 / (1 + batches)


async def in_turn(runtime):
    async def work(name, ranks, task_status):
        async with runtime.open_trial(name, simulated(ranks)) as trial:
            task_status.started()
            while (await trial.run()).status != "completed":
                pass

    async with trio.open_nursery() as nursery:
        for name, ranks in {"a": 2, "b": 3, "c": 1, "d": 2}.items():
            await nursery.start(work, name, ranks)


def times(history, kind):
    return [event.time for event in history.events() if event.type == kind]


def outcome(world):
    return {
        name: (history.state.digest, history.state.diverged_at, list(history.metrics("batch")))
        for name, history in world.trials.items()
    }


def test_trials_of_several_slots_wait_in_order_and_none_is_overtaken():
    trials = testing.simulate(in_turn, slots=3, curve=curve).trials
    start = {name: times(history, "WorkerStarted")[0] for name, history in trials.items()}
    end = {name: times(history, "CheckpointCommitted")[-1] for name, history in trials.items()}
    assert end["a"] < start["b"]
    assert end["b"] < min(start["c"], start["d"])
    assert max(start["c"], start["d"]) < min(end["c"], end["d"])


def test_random_faults_change_no_result_of_simulated_ranks():
    calm = outcome(testing.simulate(in_turn, slots=3, curve=curve))
    for seed in range(6):
        shaken = testing.simulate(in_turn, seed=seed, slots=3, curve=curve, faults="random")
        assert outcome(shaken) == calm, seed


def test_a_fault_on_any_simulated_rank_names_it():
    async def alone(runtime):
        async with runtime.open_trial("a", simulated(3)) as trial:
            await trial.run()

    calm = outcome(testing.simulate(alone, slots=3, curve=curve))
    points = "batch=22", "validation=2", "checkpoint=2"
    for action, point, rank in itertools.product(("kill-worker", "hang"), points, (0, 2)):
        fault = f"{action}@{point},rank={rank}"
        world = testing.simulate(alone, slots=3, curve=curve, faults=[fault])
        lost = [each for each in world.trials["a"].events() if each.type == "WorkerLost"]
        assert ([each.failure.rank for each in lost], outcome(world)) == ([rank], calm), fault
