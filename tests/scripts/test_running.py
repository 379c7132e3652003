"""How a script's trial begins and ends, and what a scheduler can ask of it."""

import pytest

import trialog
from support import events, results, run
from support.scripting import (
    config,
    failure_of,
    run_through,
    same_under,
    unusable,
    work_of,
    written,
)
from trialog.testing import CoordinatorKilled
from trialog.workload import WorkloadResponseInterceptor, train_workload

FLAT = config("flat.py", searcher__metric="error")


@pytest.fixture(scope="module")
def calm(runtime, tmp_path_factory):
    folder = tmp_path_factory.mktemp("calm")
    run(runtime, folder, FLAT)
    return folder


def same_weights_and_metrics(a, b):
    """Steps may be cut in other places, but batches and validations must agree."""
    first, second = results(a), results(b)
    return all(
        first[key] == second[key] for key in ("batch", "validation", "digest", "diverged_at")
    )


def test_a_validation_ends_the_step_in_hand(calm):
    state, history = trialog.read(calm).state, trialog.read(calm)
    assert [row["steps_completed"] for row in history.metrics("training")] == [3, 4, 7, 8, 11, 12]
    assert [row["steps_completed"] for row in history.metrics()] == [4, 8, 12, 12]
    assert (state.step_id, state.steps_completed, state.last_ckpt, state.last_val) == (
        6,
        12,
        12,
        12,
    )
    assert (state.status, state.reason) == ("completed", "the script ended")
    assert state.validation_metrics.keys() == {"error", "best", "history"}
    assert repr(state.best.metric) == state.validation_metrics["best"]
    assert state.best.path.exists()
    rows = [row["metrics"] for row in history.metrics("batch")]
    assert [row["lr"] for row in rows] == [0.05] * 4 + [0.025] * 4 + [0.0125] * 4
    steps = [it.response for it in events(calm, "WorkloadCompleted") if it.workload.num_batches]
    assert sum(each.num_inputs for each in steps) == 24


def test_a_completed_script_is_not_run_again(runtime, calm):
    starts = len(events(calm, "WorkerStarted"))
    with runtime.open_trial(calm, FLAT) as trial:
        outcome = trial.run()
        assert (outcome.status, outcome.steps_completed) == ("completed", 12)
        assert outcome.metric == trial.state.validation_metrics["error"]
        assert trial.run(until=100) == outcome
        with pytest.raises(trialog.TrialogError, match="Fork it with other args"):
            trial.train(1)
    assert len(events(calm, "WorkerStarted")) == starts


def test_loader_processes_change_nothing_and_the_script_s_seed_counts(runtime, calm, tmp_path):
    run(runtime, tmp_path / "a", config("flat.py", "--workers", 2, searcher__metric="error"))
    assert results(tmp_path / "a") == results(calm)
    assert (
        run(runtime, tmp_path / "b", config("flat.py", "--seed", 2)).digest
        != results(calm)["digest"]
    )


def test_a_scheduler_runs_it_rung_by_rung(runtime, calm, tmp_path):
    errors = [row["metrics"]["error"] for row in list(trialog.read(calm).metrics())[:3]]
    with runtime.open_trial(tmp_path, FLAT) as trial:
        for until, batches, error in [
            ({"epochs": 1}, 4, errors[0]),
            (6, 6, errors[0]),
            (8, 8, errors[1]),
        ]:
            outcome = trial.run(until)
            assert (outcome.status, outcome.steps_completed, outcome.metric) == (
                "paused",
                batches,
                error,
            )
            trial.pause()
        assert trial.run(4).metric == errors[0]
        with pytest.raises(trialog.ConfigError, match="validates where it calls"):
            trial.validate()
        assert trial.run(12).status == "completed"
    assert same_weights_and_metrics(tmp_path, calm)
    assert work_of(tmp_path)["batch"] == 12


def test_train_keeps_its_length_across_validations_and_preemptions(runtime, calm, tmp_path):
    with runtime.open_trial(
        tmp_path, FLAT, faults=["preempt@batch=5", "kill-worker@batch=9"]
    ) as trial:
        with pytest.raises(trialog.Preempted):
            trial.train(7)
        step = trial.train(7)
        assert (len(step.batch_metrics), step.stop_requested, trial.state.last_val) == (7, False, 4)
        assert trial.checkpoint().steps_completed == 7
        step = trial.train(100)
        assert (len(step.batch_metrics), step.stop_requested) == (5, True)
        assert (trial.state.status, trial.state.step_id) == ("completed", 2)
    assert same_weights_and_metrics(tmp_path, calm)


@pytest.mark.parametrize("events_later", [1, 3, 9])
def test_a_stream_of_workloads_gets_the_same_answers_after_a_kill(runtime, tmp_path, events_later):
    def stream():
        interceptor, counts = WorkloadResponseInterceptor(), []
        while not counts or counts[-1] == 5:
            yield from interceptor.send(train_workload(1, 5))
            counts.append(len(interceptor.metrics_result()["metrics"]["batch_metrics"]))
        return counts

    def drive(folder, faults=None):
        with runtime.open_trial(folder, FLAT, faults=faults) as trial:
            return trial.drive(stream()), trial.state.status, trial.state.digest

    expected = drive(tmp_path / "calm")
    assert expected[:2] == ([5, 5, 2], "completed")
    (last_step, *_) = (
        it.seq
        for it in events(tmp_path / "calm", "WorkloadCompleted")
        if it.workload.num_batches == 2
    )
    with pytest.raises(CoordinatorKilled):
        drive(tmp_path / "t", [f"kill-coordinator@event={last_step + 1 + events_later}"])
    assert drive(tmp_path / "t") == drive(tmp_path / "t") == expected


def test_max_length_ends_the_loops_and_can_be_raised(runtime, calm, tmp_path):
    state = run(runtime, tmp_path, FLAT, overrides={"searcher.max_length": 6})
    assert (state.status, state.steps_completed, state.last_val) == ("completed", 6, 6)
    assert "history" in state.validation_metrics  # The lines after the loop have run.
    state = run(runtime, tmp_path, FLAT)
    assert (state.status, state.digest) == ("completed", results(calm)["digest"])
    assert results(tmp_path)["batch"] == results(calm)["batch"]


def test_a_failure_after_the_loop_is_mended_with_no_batch_trained_again(runtime, tmp_path):
    source = "for b in trialog.batches(loader): step(model, optimizer, b)\n"
    failure = failure_of(runtime, tmp_path / "t", written(tmp_path / "code", source + "1 / 0"))
    assert (failure.type, failure.batch_idx) == ("ZeroDivisionError", None)
    assert 'train.py", line 5' in failure.traceback and "trialog/_" not in failure.traceback
    state = run(
        runtime, tmp_path / "t", written(tmp_path / "code", source + "show(a=1)"), retry=True
    )
    assert (state.status, state.validation_metrics) == ("completed", {"a": "1"})
    assert work_of(tmp_path / "t")["batch"] == 4


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("raise KeyError('a')", "'a'"),
        ("sys.exit(3)", "exited with code 3"),
        ("sys.exit('no')", "saying: no"),
    ],
)
def test_a_failure_in_a_batch_is_not_taken_for_a_break(runtime, tmp_path, line, message):
    source = f"for i, b in trialog.batches(enumerate(loader)):\n    if i == 2: {line}"
    failure = failure_of(runtime, tmp_path / "t", written(tmp_path / "code", source))
    assert message in failure.message
    assert failure.batch_idx == 2
    state = trialog.read(tmp_path / "t").state
    assert (state.status, state.checkpoints) == ("failed", ())


@pytest.mark.parametrize("line", ["sys.exit(0)", "sys.exit()", "break"])
def test_leaving_the_loop_well_completes_the_trial(runtime, tmp_path, line):
    source = f"""
        for i, b in trialog.batches(enumerate(loader)):
            step(model, optimizer, b)
            if i == 2: {line}
    """
    settings = written(tmp_path / "code", source)
    faults = ["kill-worker@checkpoint=1", "preempt@batch=1"]
    assert same_under(runtime, tmp_path, settings, lambda _: faults).steps_completed == 3


def test_a_script_with_no_training_is_completed(runtime, tmp_path):
    state = run(runtime, tmp_path / "t", written(tmp_path / "code", "show(a=1)"))
    assert (state.status, state.steps_completed, state.validation_metrics) == (
        "completed",
        0,
        {"a": "1"},
    )


def test_the_script_cannot_catch_an_injected_fault(runtime, tmp_path):
    source = """
        try:
            for b in trialog.batches(loader): step(model, optimizer, b)
        except Exception:
            pass
    """
    faults = ["raise@batch=2"]
    assert (
        same_under(runtime, tmp_path, written(tmp_path / "code", source), lambda _: faults).restarts
        == 1
    )


def test_a_bad_sample_is_named_and_can_be_skipped(runtime, tmp_path):
    source = """
        class Bad(Points):
            def __getitem__(self, index):
                return super().__getitem__(index) if index != 5 else 1 / 0
        for b in trialog.batches(torch.utils.data.DataLoader(Bad(), 2)): step(model, optimizer, b)
    """
    settings = written(tmp_path / "code", source)
    failure = failure_of(runtime, tmp_path / "t", settings)
    assert (failure.type, failure.batch_idx, failure.sample_indices) == (
        "ZeroDivisionError",
        2,
        [4, 5],
    )
    run(runtime, tmp_path / "t", settings, overrides={"skip_batches": [2]}, retry=True)
    losses = [row["metrics"].get("loss") for row in results(tmp_path / "t")["batch"]]
    assert [each is None for each in losses] == [False, False, True, False]


def test_the_context_tells_the_config_and_the_progress(runtime, tmp_path):
    source = """
        context = trialog.get_context()
        for b in trialog.batches(loader):
            trialog.log({"at": context.current_train_batch() * context.get_hparam("k")})
            trace("repeat" if context.is_replaying() else "new")
            context.set_stop_requested(context.current_train_batch() == 2)
    """
    settings = written(tmp_path / "code", source, hyperparameters={"k": 10}, scheduling_unit=1)
    state = run(runtime, tmp_path / "t", settings, faults=["kill-worker@batch=2"])
    assert state.status == "stopped"
    assert [row["metrics"]["at"] for row in results(tmp_path / "t")["batch"]] == [0, 10, 20]
    assert [work_of(tmp_path / "t")[each] for each in ("new", "repeat")] == [3, 2]


def test_the_timer_saves_in_mid_loop(runtime, tmp_path):
    source = """
        for b in trialog.batches(itertools.count()):
            if os.path.isdir("../t/checkpoints") and os.listdir("../t/checkpoints"): break
    """
    settings = written(
        tmp_path / "code", source, recovery__checkpoint_interval=0.05, scheduling_unit=10**9
    )
    assert run(runtime, tmp_path / "t", settings).status == "completed"
    assert events(tmp_path / "t", "CheckpointCommitted")[0].automatic


def test_an_excluded_variable_is_the_one_that_the_script_makes_anew(runtime, tmp_path, caplog):
    source = """
        import threading
        for epoch in trialog.epochs(range(2)):
            points = Points()
            points.thread = threading.Thread()
            for b in trialog.batches(torch.utils.data.DataLoader(points, 2, shuffle=True)):
                step(model, optimizer, b)
    """
    faults = ["preempt@batch=6"]
    same_under(runtime, tmp_path / "a", written(tmp_path / "code", source), lambda _: faults)
    assert "cannot save script.points, which holds an object of type Thread" in caplog.text
    assert len(unusable(tmp_path / "a" / "shaken")) == 1
    settings = written(tmp_path / "code", source, state__exclude=["script.points"])
    run_through(runtime, tmp_path / "b", settings, faults)
    assert unusable(tmp_path / "b") == []
    assert results(tmp_path / "b") == results(tmp_path / "a" / "calm")


def test_an_ended_script_goes_on_even_if_its_last_checkpoint_is_of_no_use(runtime, tmp_path):
    long = run(runtime, tmp_path / "long", config("styles.py", "unfreezing"))
    run(runtime, tmp_path / "t", config("styles.py", "unfreezing", searcher__max_length=6))
    state = run(runtime, tmp_path / "t", config("styles.py", "unfreezing"))
    assert (state.status, state.steps_completed, state.digest) == ("completed", 12, long.digest)
    assert unusable(tmp_path / "t")


def test_train_saves_before_the_last_lines(runtime, tmp_path):
    source = "for b in trialog.batches(loader): step(model, optimizer, b)\n1 / 0"
    with (
        runtime.open_trial(tmp_path / "t", written(tmp_path / "code", source)) as trial,
        pytest.raises(trialog.TrialFailed),
    ):
        trial.train(9)
    assert work_of(tmp_path / "t")["batch"] == 4


def test_a_rung_at_the_last_batch_keeps_its_outcome(runtime, tmp_path):
    source = """
        for epoch in trialog.epochs(range(9)):
            if epoch == 1: break
            for b in trialog.batches(loader): pass
            trialog.log_validation({"error": 1})
        trialog.log_validation({"error": 5})
    """
    settings = written(tmp_path / "code", source, searcher__metric="error")
    with runtime.open_trial(tmp_path / "t", settings) as trial:
        outcomes = [trial.run(until) for until in (4, 8, 4)]
    assert [(it.status, it.metric) for it in outcomes] == [
        ("paused", 1),
        ("completed", 5),
        ("paused", 1),
    ]


def test_the_last_lines_can_free_the_models(runtime, tmp_path):
    source = """
        import gc, weakref
        for b in trialog.batches(loader): step(model, optimizer, b)
        weight = weakref.ref(model[0].weight)
        del model, optimizer
        gc.collect()
        assert weight() is None
    """
    assert run(runtime, tmp_path / "t", written(tmp_path / "code", source)).status == "completed"
