"""A generator of workloads is a durable schedule."""

import pytest

import trialog
from support import noisy
from support.embedding import asked, contents, preempt_at, slow, troubled, workers
from trialog import testing, workload
from trialog_wire.codec import EVENTS

STEP, VALIDATION, CHECKPOINT = "RUN_STEP", "COMPUTE_VALIDATION_METRICS", "CHECKPOINT_MODEL"


def sending(*workloads):
    """A stream that sends the workloads and returns their responses.

    An exception among the workloads is raised, to stand for a crash of the scheduler.
    """
    interceptor, responses = workload.WorkloadResponseInterceptor(), []
    for each in workloads:
        if isinstance(each, Exception):
            raise each
        yield from interceptor.send(each)
        responses.append(interceptor.result())
    return responses


def train(count):
    return workload.train_workload(num_batches=count)


PLAN = train(12), workload.validation_workload(), train(18), workload.checkpoint_workload()


def test_a_stream_goes_on_where_its_log_ends(runtime, undisturbed, tmp_path):
    with runtime.open_trial(tmp_path, noisy()) as trial, pytest.raises(ZeroDivisionError):
        trial.drive(sending(*PLAN[:2], ZeroDivisionError()))
    with runtime.open_trial(tmp_path) as trial:
        step, check, _, saved = responses = trial.drive(sending(*PLAN))
        latest = trial.state.checkpoints[-1]

    assert step["metrics"].keys() == {"avg_metrics", "batch_metrics", "num_inputs"}
    assert step["metrics"]["batch_metrics"] == [row["metrics"] for row in undisturbed["batch"][:12]]
    assert check == {
        "metrics": {
            "validation_metrics": undisturbed["validation"][0]["metrics"],
            "num_inputs": 10,
        },
        "stop_requested": False,
    }
    assert (latest.uuid, latest.digest) == (saved["uuid"], undisturbed["digest"])

    with runtime.open_trial(tmp_path) as trial:
        assert trial.drive(sending(*PLAN)) == responses
    assert asked(tmp_path) == [(STEP, 12), (VALIDATION, 0), (STEP, 18), (CHECKPOINT, 0)]
    assert len(workers(tmp_path)) == 2


def test_a_stream_sees_nothing_of_a_kill_or_a_preemption(runtime, undisturbed, tmp_path):
    plan = train(5), train(25)
    (tmp_path / "kill-7").touch()
    with runtime.open_trial(tmp_path / "trial", slow(tmp_path)) as trial:
        with pytest.raises(trialog.Preempted):
            preempt_at(trial, tmp_path, 9, trial.drive, sending(*plan, train(1)))
        with pytest.raises(trialog.StreamDiverged, match=r"RUN_STEP\(25\)"):
            trial.drive(sending(train(5), train(24)))
        responses = trial.drive(sending(*plan))
    rows = [row for each in responses for row in each["metrics"]["batch_metrics"]]
    assert rows == [row["metrics"] for row in undisturbed["batch"]]
    assert (asked(trial.path), trial.state.restarts) == ([(STEP, 5), (STEP, 25)], 1)


def test_a_changed_stream_is_refused_but_may_run_under_another_name(runtime, tmp_path):
    with runtime.open_trial(tmp_path, noisy()) as trial:
        first = trial.drive(sending(train(2), train(3)))
    with runtime.open_trial(tmp_path) as trial:
        before = contents(tmp_path)
        for change, words in [
            ((train(2), train(4)), r"RUN_STEP\(3\), and now it asks for RUN_STEP\(4\)"),
            ((workload.validation_workload(),), "now it asks for COMPUTE_VALIDATION_METRICS"),
            ((train(2),), "now it ends"),
        ]:
            with pytest.raises(trialog.StreamDiverged, match=words):
                trial.drive(sending(*change))
        assert contents(tmp_path) == before
        trial.drive(sending(train(4)), name="other")
        trial.train(1)
        assert trial.drive(sending(train(2), train(3))) == first
    assert trial.state.steps_completed == 10


def test_terminate_saves_and_ends_the_worker(runtime, tmp_path):
    with runtime.open_trial(tmp_path, noisy()) as trial:
        ignore = workload.ignore_workload_response
        trial.drive([(train(3), ignore), (workload.terminate_workload(), ignore)])
        assert (trial.state.status, trial.state.last_ckpt) == ("paused", 3)


def test_a_stream_hears_of_a_stop_request(runtime, tmp_path):
    config = troubled("stop")
    with runtime.open_trial(tmp_path, config) as trial:
        responses = trial.drive(sending(train(4), train(4)))
    assert [each["stop_requested"] for each in responses] == [False, True]


def test_invalid_hyperparameters_are_a_response_every_time(runtime, tmp_path):
    config = troubled("invalid")
    for _ in range(2):
        with runtime.open_trial(tmp_path, config) as trial:
            step, refusal = trial.drive(sending(train(4), train(4)))
            with pytest.raises(trialog.InvalidHP, match="too deep"):
                trial.train(1)
        assert step["metrics"]["num_inputs"] == 16
        assert (type(refusal), str(refusal)) == (workload.InvalidHP, "too deep")
        assert trial.state.status == "invalid_hp"
    assert len(workers(tmp_path)) == 1


def test_the_interceptor_gives_only_the_response_to_its_last_workload():
    interceptor = workload.WorkloadResponseInterceptor()
    ((_, respond),) = interceptor.send(train(1))
    respond(workload.InvalidHP("too deep"))
    with pytest.raises(workload.InvalidHP):
        interceptor.metrics_result()
    next(interceptor.send(train(1)))
    with pytest.raises(trialog.TrialogError, match="no response yet"):
        interceptor.result()


def test_a_later_drive_reads_only_its_own_part_of_the_log(monkeypatch):
    decoded, decode = [], EVENTS.decode

    async def scheduler(runtime):
        config = {"entrypoint": "a:B", "searcher": {"max_length": 2000}, "scheduling_unit": 1}
        async with runtime.open_trial("a", config) as trial:
            first = await trial.drive(testing.TrainAndValidate(2))
            await trial.run(1500)
            await trial.drive(testing.TrainAndValidate(3))
            monkeypatch.setattr(EVENTS, "decode", lambda *a: decoded.append(a) or decode(*a))
            await trial.drive(testing.TrainAndValidate(1), "another")
            return first, await trial.drive(testing.TrainAndValidate(3))

    first, again = testing.simulate(scheduler, batch_seconds=0.001).result
    assert (again[0][:2], len(again[0])) == (first[0], 3)
    assert len(decoded) < 1000
