import functools
import math
from math import inf, nan

from hypothesis import example, given
from hypothesis import strategies as st

from support.paper import CODE, Kind, PaperTrial, failure, spell
from trialog._core import fold, schedule
from trialog._core.restore import restore_plan
from trialog._core.retention import expired
from trialog_wire import events
from trialog_wire.codec import EVENTS

CONFIGS = st.fixed_dictionaries(
    {
        "scheduling_unit": st.integers(1, 9),
        "min_validation_period": st.integers(0, 9),
        "min_checkpoint_period": st.integers(0, 9),
        "checkpoint_policy": st.sampled_from(["best", "all", "none"]),
        "perform_initial_validation": st.booleans(),
        "searcher.smaller_is_better": st.booleans(),
        "checkpoint_storage.save_trial_latest": st.integers(0, 2),
    }
)
METRICS = st.lists(st.sampled_from([0.0, 0.5, 1, -2.0, nan, inf, -inf]), max_size=8)
TARGETS = st.integers(1, 30)
RANDOMS = st.randoms(use_true_random=True)


def disturb(trial, workload, random):
    """Log what one kill, preemption, timer or bad disk leaves behind."""
    state = trial.state
    done = state.steps_completed - workload.total_batches_processed
    match random.randrange(6):
        case 0:
            trial.issue(workload)
            trial.log(events.WorkerLost(failure=failure("exit")))
            trial.start_worker()
        case 1:
            trial.issue(workload)
            trial.log(events.TrialOpened(format=1, root="/", root_from_trial=".."))
        case 2 if done + 1 < workload.num_batches:
            trial.suspend(workload, random.randrange(done + 1, workload.num_batches))
            trial.do("R").log(events.TrialHalted(status="preempted"))
            trial.log(events.TrialResumed())
        case 3:
            trial.answer(trial.next("C", "runtime"), commit=random.random() < 0.5)
        case 4 if state.checkpoints:
            uuid = random.choice(state.checkpoints).uuid
            trial.log(events.CheckpointDropped(uuid=uuid, damage="cut short"))
        case _:
            trial.fail(workload, failure("transient"))


def run_disturbed(config, metrics, target, random):
    trial = PaperTrial(config, metrics)
    while workload := schedule.decide(trial.state, target):
        if random.random() < 0.4:
            disturb(trial, workload, random)
        else:
            trial.answer(workload)
    return trial


def asked_for(trial):
    completed = (each for each in trial.events if isinstance(each, events.WorkloadCompleted))
    return [each.workload for each in completed if each.workload.origin != "runtime"]


def states(log):
    state = fold.begin(log[0])
    for event in log[1:]:
        yield (state := fold.apply(state, event))


@given(CONFIGS, METRICS, TARGETS, RANDOMS)
def test_no_disturbance_changes_the_workloads_or_the_counters(config, metrics, target, random):
    calm = PaperTrial(config, metrics)
    calm.run(target)
    disturbed = run_disturbed(config, metrics, target, random)
    assert asked_for(disturbed) == calm.issued
    assert disturbed.counters == calm.counters
    assert calm.state.steps_completed == calm.state.last_ckpt == calm.state.last_val == target


@given(CONFIGS, METRICS, TARGETS, RANDOMS)
def test_at_every_event_counters_never_go_back_and_restoring_is_possible(
    config, metrics, target, random
):
    before = (0, 0, 0, 0)
    for state in states(run_disturbed(config, metrics, target, random).events):
        now = (state.step_id, state.steps_completed, state.last_ckpt, state.last_val)
        assert all(new >= old for new, old in zip(now, before, strict=True))
        assert max(state.last_ckpt, state.last_val) <= state.steps_completed
        plan = restore_plan(state)
        assert plan.start <= plan.end == state.position
        assert plan.checkpoint not in expired(state)
        before = now


@given(CONFIGS, METRICS, TARGETS, RANDOMS)
def test_replaying_the_bytes_gives_the_live_state(config, metrics, target, random):
    live = run_disturbed(config, metrics, target, random)
    first, *rest = (EVENTS.decode(EVENTS.encode(each), seq=each.seq) for each in live.events)
    replayed = functools.reduce(fold.apply, rest, fold.begin(first))
    assert repr(replayed) == repr(live.state)  # As text, in which NaN equals itself.


@given(CONFIGS, TARGETS)
def test_no_step_or_gap_is_longer_than_the_config_allows(config, target):
    trial = PaperTrial(config)
    trial.run(target)
    assert max(each.num_batches for each in trial.issued) <= config["scheduling_unit"]
    assert "C C" not in spell(trial.issued) and "V V" not in spell(trial.issued)
    for state in states(trial.events):
        assert state.steps_completed - state.last_val <= (config["min_validation_period"] or inf)
        assert state.steps_completed - state.last_ckpt <= (config["min_checkpoint_period"] or inf)


@given(METRICS, st.booleans())
@example([nan, 0.5, nan, 0.4, inf], True)
@example([nan, nan], False)
def test_best_is_the_first_extreme_that_is_not_nan(metrics, smaller):
    trial = PaperTrial({"searcher.smaller_is_better": smaller}, metrics).do("T1 V " * len(metrics))
    numbers = [metric for metric in metrics if not math.isnan(metric)]
    if numbers:
        extreme = min(numbers) if smaller else max(numbers)
        best = trial.state.best
        assert (best.metric, best.steps_completed) == (extreme, metrics.index(extreme) + 1)
    else:
        assert trial.state.best is None


def test_a_metric_that_is_not_a_number_is_never_best():
    assert PaperTrial(metrics=["high", None, [1, 2]]).do("T1 V T1 V T1 V").state.best is None


def test_a_suspended_step_counts_its_batches_but_not_its_step():
    trial = PaperTrial().do("T5")
    step = trial.next("T10")
    trial.suspend(step, 3)
    assert (trial.state.step_id, trial.state.steps_completed) == (1, 8)
    trial.answer(step)
    assert (trial.state.step_id, trial.state.steps_completed) == (2, 15)
    assert trial.state.suspended is None


def test_an_answer_sets_last_ckpt_but_only_a_commit_can_be_restored():
    trial = PaperTrial().do("T5")
    answer = trial.answer(trial.next("C"), commit=False)
    assert (trial.state.last_ckpt, trial.state.saved) == (5, None)
    trial.commit(answer.response.uuid, trial.state.position)
    assert (trial.state.saved.uuid, trial.state.pending) == (answer.response.uuid, None)


def test_a_validation_after_a_checkpoint_leaves_the_trial_unsaved():
    trial = PaperTrial().do("T5 C")
    assert trial.state.saved
    assert not trial.do("V").state.saved


def test_a_stop_asked_in_the_runtimes_own_checkpoint_does_not_end_the_schedule():
    trial = PaperTrial().do("T5")
    trial.answer(trial.next("C", "runtime"), stop_requested=True)
    assert schedule.decide(trial.state, 10).kind is Kind.RUN_STEP


def test_the_earliest_divergence_is_kept():
    trial = PaperTrial().do("T9")
    for batch_idx in (5, 0, 7):
        trial.log(events.Diverged(batch_idx=batch_idx, metric="loss", logged=1, repeated=2))
    assert trial.state.diverged_at == 0


def test_a_fork_keeps_the_counters_and_forgets_how_its_parent_ended():
    trial = PaperTrial().do("T5 V C")
    trial.answer(trial.next("T1"), stop_requested=True)
    trial.log(events.WorkerLost(failure=failure("exit")))
    trial.log(events.TrialHalted(status="failed", failure=failure()))
    counters = trial.counters
    origin = {"parent": "../a", "overrides": {}, "steps_completed": 6}
    trial.log(events.TrialForked(trial_id="b", config=trial.events[0].config, code=CODE, **origin))
    state = trial.state
    assert trial.counters == counters
    assert (state.status, state.failure, state.restarts) == ("paused", None, 0)
    assert (state.revision.trial_id, state.checkpoints, state.stop_requested) == ("b", (), False)


def test_the_events_that_an_onlooker_passes_over_change_nothing():
    trial = PaperTrial().do("T3 V C")
    step = trial.next("T1")
    idle = events.WorkloadIssued(step), events.WorkloadRepeated(step, identical=False)
    assert tuple(map(type, idle)) == fold.IDLE
    assert all(fold.apply(trial.state, event) is trial.state for event in idle)
