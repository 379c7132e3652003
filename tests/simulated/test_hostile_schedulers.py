"""Crowds, late cancellations and streams that end badly, in the simulator."""

import errno
from pathlib import Path

import pytest
import trio

import trialog
from trialog import testing, workload
from trialog.testing._worker import SimulatedWorker

CONFIG = {
    "entrypoint": "any:Trial",
    "searcher": {"metric": "error", "max_length": 4},
    "recovery": {"hang_timeout": 10},
}


def sending(*workloads):
    interceptor = workload.WorkloadResponseInterceptor()
    for each in workloads:
        yield from interceptor.send(each)
    return interceptor.result()


@pytest.mark.parametrize("fault", ["hang@batch=1", "drop-message@message=4"])
def test_a_silent_worker_is_noticed_while_other_trials_come_and_go(fault):
    async def scheduler(runtime):
        async with (
            runtime.open_trial("silent", CONFIG) as silent,
            runtime.open_trial("restless", CONFIG) as restless,
            trio.open_nursery() as nursery,
        ):
            nursery.start_soon(silent.run)
            while silent.state.status != "completed" and trio.current_time() < 30:
                await restless.train(1)
                await restless.pause()
                await trio.sleep(0.4)
            return silent.state.status

    world = testing.simulate(scheduler, slots=2, faults={"silent": [fault]}, batch_seconds=0.01)
    assert world.result == "completed"
    assert world.trials["silent"].state.restarts == fault.startswith("hang")


def test_a_preemption_stays_pending_if_its_call_is_cancelled_at_the_last_moment():
    async def scheduler(runtime):
        async with runtime.open_trial("a", CONFIG) as trial:
            statuses = []

            async def run():
                statuses.append((await trial.run()).status)

            trial.preempt()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(run)
                while trial._trial.log.state.status != "preempted":  # Logged, but not yet synced.
                    await trio.lowlevel.checkpoint()
                nursery.cancel_scope.cancel()
            await run()
            return tuple(statuses)

    results = {testing.simulate(scheduler, seed).result for seed in range(8)}
    assert results - {("preempted", "completed")} == {("preempted",)}


def test_whatever_a_stream_raises_reaches_its_caller():
    def failing():
        yield from sending(workload.train_workload())
        pytest.fail("not an Exception")

    async def scheduler(runtime):
        async with runtime.open_trial("a", CONFIG) as trial:
            with pytest.raises(pytest.fail.Exception, match="not an Exception"):
                await trial.drive(failing())
            return await trial.run()

    assert testing.simulate(scheduler).result.status == "completed"


def test_a_stream_is_not_told_of_a_checkpoint_until_it_is_saved():
    async def scheduler(runtime):
        async with runtime.open_trial("a", CONFIG | {"max_restarts": 0}) as trial:
            for _ in range(2):
                with pytest.raises(trialog.StorageError, match="No space"):
                    await trial.drive(sending(workload.checkpoint_workload()))
            return await trial.drive(sending(workload.checkpoint_workload()))

    world = testing.simulate(scheduler, faults=["disk-full@checkpoint=1,times=4"])
    assert [each.uuid for each in world.trials["a"].state.checkpoints] == [world.result["uuid"]]


def test_hyperparameters_refused_at_build_time_are_a_response_every_time(monkeypatch):
    async def refuse(worker, start):
        raise trialog.InvalidHP("too deep")

    async def scheduler(runtime):
        async with runtime.open_trial("a", CONFIG) as trial:
            return [await trial.drive(sending(workload.train_workload())) for _ in range(2)]

    monkeypatch.setattr(SimulatedWorker, "_start", refuse)
    assert list(map(repr, testing.simulate(scheduler).result)) == ["InvalidHP('too deep')"] * 2


def test_overrides_that_are_no_mapping_are_refused():
    async def scheduler(runtime):
        async with runtime.open_trial("a", CONFIG, overrides=["max_restarts=1"]):
            pass

    with pytest.raises(trialog.ConfigError, match="Give a dict"):
        testing.simulate(scheduler)


def test_a_checkpoint_whose_rename_was_not_synced_can_be_saved_again():
    async def scheduler(runtime):
        disk = runtime._coordinator.platform.disk

        def publish_in_vain(source, target):
            del disk.publish
            disk.rename(source, target)
            raise OSError(errno.EIO, "Input/output error")

        async with runtime.open_trial("a", CONFIG) as trial:
            await trial.train(2)
            disk.publish = publish_in_vain
            return await trial.checkpoint()

    world = testing.simulate(scheduler)
    (failed,) = (each for each in world.trials["a"].events() if each.type == "CheckpointFailed")
    assert "Input/output error" in failed.failure.message
    assert (world.result.uuid, world.result.steps_completed) == (failed.uuid, 2)


@pytest.mark.parametrize(
    ("go_on", "end"),
    [(lambda trial: trial.train(10), 14), (lambda trial: trial.run(6), 6)],
    ids=["train", "run"],
)
def test_a_fork_in_mid_step_goes_on_from_where_it_was_cut(go_on, end):
    async def scheduler(runtime):
        async with runtime.open_trial("a", CONFIG, overrides={"searcher.max_length": 20}) as trial:
            await trial.train(10)
        await runtime.fork("a", "b", at=4)
        async with runtime.open_trial("b") as trial:
            await go_on(trial)
        async with runtime.open_trial("straight", CONFIG) as trial:
            await trial.train(end)

    trials = testing.simulate(scheduler, faults={"b": ["kill-worker@batch=5"]}).trials
    assert trials["b"].state.steps_completed == end
    assert trials["b"].state.digest == trials["straight"].state.digest
    assert list(trials["b"].metrics("batch")) == list(trials["straight"].metrics("batch"))


def test_a_checkpoint_that_was_handed_out_outlasts_a_pause_at_the_same_batch():
    async def scheduler(runtime):
        async with runtime.open_trial("a", CONFIG) as trial:
            await trial.train(3)
            saved = await trial.checkpoint()
            await trial.validate()
        return saved

    world = testing.simulate(scheduler)
    assert world.result in world.trials["a"].state.checkpoints


def test_running_out_of_memory_in_the_save_for_a_preemption_is_an_outcome(monkeypatch):
    async def no_room(self, command, perform=SimulatedWorker._perform):
        if type(command).__name__ == "Save":
            raise MemoryError
        return await perform(self, command)

    async def scheduler(runtime):
        async with runtime.open_trial("a", CONFIG, overrides={"max_restarts": 0}) as trial:
            return await trial.run()

    monkeypatch.setattr(SimulatedWorker, "_perform", no_room)
    assert testing.simulate(scheduler, faults=["preempt@batch=2"]).result.status == "out_of_memory"


def test_a_scheduler_that_always_dies_of_its_disk_is_not_started_for_ever():
    async def scheduler(runtime):
        raise trialog.StorageError("full")

    with pytest.raises(trialog.StorageError):
        testing.simulate(scheduler)


@pytest.mark.parametrize("path", [3, "a\0b", None])
def test_what_is_no_path_is_refused(path):
    async def scheduler(runtime):
        runtime.open_trial(path, CONFIG)

    with pytest.raises(trialog.ConfigError, match="is not a path"):
        testing.simulate(scheduler)


def test_an_idle_trial_whose_writes_stall_keeps_its_slot_for_one_hang_at_most(monkeypatch):
    write = SimulatedWorker._write

    def stalling(worker, save, *rest):
        if "/stalled/" not in save.path:
            write(worker, save, *rest)

    async def scheduler(runtime):
        async with runtime.open_trial("stalled", CONFIG) as idle:
            await idle.train(1)
            async with runtime.open_trial("next", CONFIG) as other:
                await other.train(1)
                return trio.current_time(), idle.state.status

    monkeypatch.setattr(SimulatedWorker, "_write", stalling)
    seconds, status = testing.simulate(scheduler).result
    assert seconds < 2 * CONFIG["recovery"]["hang_timeout"] and status == "paused"


def test_a_checkpoint_that_lacks_a_file_is_written_again_before_its_commit(monkeypatch):
    write, lost = SimulatedWorker._write, []

    def losing(worker, save, *rest):
        write(worker, save, *rest)
        if not lost and worker._rank == 0:
            lost.append(Path(save.path, "0"))
            worker._disk.remove(lost[0])

    async def scheduler(runtime):
        async with runtime.open_trial("a", CONFIG | {"resources": {"slots_per_trial": 2}}) as trial:
            return runtime._coordinator.platform.disk.names((await trial.checkpoint()).path)

    monkeypatch.setattr(SimulatedWorker, "_write", losing)
    assert testing.simulate(scheduler, slots=2).result == ["0", "1"]
    assert lost
