"""The calls on a trial's handle: what they return, their order, and that `run` is idempotent."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import attrs
import psutil
import pytest
import trio

import trialog
from support import events, noisy, results, run
from support.embedding import asked, for_asyncio, preempt_at, slow, troubled, under_trio, workers


def test_direct_calls_give_the_schedules_bits(runtime, undisturbed, tmp_path):
    with runtime.open_trial(tmp_path, noisy()) as trial:
        step = trial.train(12)
        check = trial.validate()
        trial.train(18)
        saved = trial.checkpoint()
        assert trialog.read(tmp_path).state.checkpoints[-1] == saved
        assert any(saved.path.iterdir())
        state = trial.state

    assert step.batch_metrics == [row["metrics"] for row in undisturbed["batch"][:12]]
    mean = sum(each["loss"] for each in step.batch_metrics) / 12
    assert step.avg_metrics == {"loss": pytest.approx(mean)}
    assert (step.num_inputs, step.stop_requested) == (48, False)
    assert check.validation_metrics == undisturbed["validation"][0]["metrics"]
    assert (check.num_inputs, check.stop_requested) == (10, False)
    assert (saved.steps_completed, saved.digest) == (30, undisturbed["digest"])
    assert (state.step_id, state.steps_completed, state.last_ckpt, state.last_val) == (
        2,
        30,
        30,
        12,
    )
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        state.step_id = 0


def test_run_answers_from_the_log_with_no_worker(runtime, undisturbed, tmp_path):
    targets = 12, {"records": 96}, None
    with runtime.open_trial(tmp_path, noisy()) as trial:
        first = [trial.run(until) for until in targets]
    assert [(each.status, each.steps_completed) for each in first] == [
        ("paused", 12),
        ("paused", 24),
        ("completed", 30),
    ]
    assert [each.metric for each in first] == [
        row["metrics"]["error"] for row in undisturbed["validation"]
    ]
    assert results(tmp_path) == undisturbed

    with runtime.open_trial(tmp_path) as trial:
        assert [trial.run(until) for until in reversed(targets)] == first[::-1]
    assert len(workers(tmp_path)) == 1


def test_pausing_and_leaving_save_and_end_the_worker(runtime, undisturbed, tmp_path):
    with runtime.open_trial(tmp_path, noisy()) as trial:
        trial.train(7)
        trial.pause()
        assert (trial.state.status, trial.state.last_ckpt) == ("paused", 7)
        assert not psutil.pid_exists(workers(tmp_path)[0])
        trial.train(23)
    assert (trial.state.status, trial.state.digest) == ("paused", undisturbed["digest"])
    assert [psutil.pid_exists(pid) for pid in workers(tmp_path)] == [False, False]
    assert not events(tmp_path, "WorkloadRepeated")


def test_stop_saves_and_is_for_good(runtime, tmp_path):
    with runtime.open_trial(tmp_path, noisy()) as trial:
        trial.train(3)
        trial.stop()
    with runtime.open_trial(tmp_path, retry=True) as trial:
        trial.stop()
        assert trial.run().status == "stopped"
        with pytest.raises(trialog.TrialogError, match="stopped for good"):
            trial.train(1)
    assert (trial.state.steps_completed, trial.state.last_ckpt) == (3, 3)


def test_calls_run_in_the_order_made_under_trio(runtime, tmp_path):
    async def scheduler(runtime):
        async with runtime.open_trial(tmp_path, noisy()) as trial, trio.open_nursery() as nursery:

            async def train(count, task_status):
                task_status.started()
                await trial.train(count)

            for count in range(1, 6):
                await nursery.start(train, count)

    under_trio(runtime, scheduler)
    assert asked(tmp_path) == [("RUN_STEP", count) for count in range(1, 6)]


def test_calls_run_in_the_order_made_under_asyncio(runtime, tmp_path):
    counts = [1, 2, 3, 4] * 2

    async def scheduler():
        async with for_asyncio(runtime).open_trial(tmp_path, noisy()) as trial:
            for _ in range(6):
                await asyncio.gather(*map(trial.train, counts))

    asyncio.run(scheduler())
    assert asked(tmp_path) == [("RUN_STEP", count) for count in counts * 6]


def test_preemption_waits_for_a_call_to_report_it_once(runtime, tmp_path):
    with runtime.open_trial(tmp_path, noisy()) as trial:
        trial.train(2)
        trial.preempt()
        with pytest.raises(trialog.Preempted):
            trial.validate()
        assert (trial.state.status, trial.state.last_ckpt) == ("preempted", 2)
        trial.preempt()
        assert trial.run().status == "preempted"
        assert trial.run(4).status == "paused"


def test_a_preempted_step_is_finished_by_the_same_call(runtime, undisturbed, tmp_path):
    with runtime.open_trial(tmp_path / "trial", slow(tmp_path)) as trial:
        with pytest.raises(trialog.Preempted):
            preempt_at(trial, tmp_path, 3, trial.train, 30)
        state = trial.state
        assert 3 < state.steps_completed == state.last_ckpt < 30
        assert state.step_id == 0
        rows = trial.train(30).batch_metrics
    assert rows == [row["metrics"] for row in undisturbed["batch"]]
    assert asked(trial.path) == [("RUN_STEP", 30)]


def test_events_are_past_then_live_until_the_trial_is_closed(runtime, tmp_path):
    with ThreadPoolExecutor(1) as pool, runtime.open_trial(tmp_path, noisy()) as trial:
        trial.train(1)
        following = trial.events(since=2)
        past = next(following)
        rest = pool.submit(list, following)
        trial.validate()
    assert [past, *rest.result()] == events(tmp_path)[2:]
    assert [event.seq for event in rest.result()] == list(range(3, len(events(tmp_path))))


def test_a_failure_arrives_bare_and_stands_until_a_retry(runtime, tmp_path):
    async def scheduler(runtime):
        async with runtime.open_trial(tmp_path, troubled("raise")) as trial:
            await trial.run()

    with pytest.raises(trialog.TrialFailed, match="bad batch") as caught:
        under_trio(runtime, scheduler)
    assert (caught.value.failure.type, caught.value.failure.batch_idx) == ("ArithmeticError", 5)
    tried = workers(tmp_path)
    with runtime.open_trial(tmp_path) as trial, pytest.raises(trialog.TrialFailed):
        trial.train(1)
    assert workers(tmp_path) == tried
    with runtime.open_trial(tmp_path, retry=True) as trial:
        trial.train(1)
    assert trial.state.steps_completed == 5


@pytest.mark.parametrize(("trouble", "status"), [("invalid", "invalid_hp"), ("stop", "stopped")])
def test_run_reports_how_a_trial_ended_itself(runtime, tmp_path, trouble, status):
    with runtime.open_trial(tmp_path, troubled(trouble)) as trial:
        outcome = trial.run()
        assert outcome.status == trial.state.status == status
        assert trial.run() == outcome
    assert len(workers(tmp_path)) == 1


def test_load_weights_gives_the_best_or_the_latest(runtime, undisturbed, tmp_path):
    import torch

    state = run(runtime, tmp_path, noisy({"searcher.smaller_is_better": False}))
    assert state.best.steps_completed < 30
    for at, batches in [("best", state.best.steps_completed), ("latest", 30), (30, 30)]:
        weights = trialog.load_weights(tmp_path, at)
        assert weights["1.num_batches_tracked"] == batches
        assert weights["0.weight"].shape == torch.Size([8, 4])
    with pytest.raises(trialog.ConfigError, match="no state at 31"):
        trialog.load_weights(tmp_path, 31)


def test_overrides_apply_before_the_config_is_checked(runtime, tmp_path):
    config = {"entrypoint": "a:B", "scheduling_unit": 0}
    overrides = {"searcher.max_length": 3, "scheduling_unit": 1, "code.root": "."}
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    with runtime.open_trial(tmp_path / "trial", path, overrides=overrides) as trial:
        assert trial.state.status == "paused"
