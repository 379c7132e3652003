"""The built-in schedule. It remembers nothing, so it resumes wherever the log ends."""

from trialog._core.config.lengths import in_batches, needs_loader
from trialog._core.config.settings import Length, is_script
from trialog._core.state import State
from trialog_wire.events import Halt
from trialog_wire.workloads import SCHEDULE, SCRIPT, Workload

Kind = Workload.Kind

NO_LIMIT = 1 << 62
"""The target of a script that has no `max_length`."""


def decide(state: State, target: int) -> Workload | None:
    """The next workload on the way to `target` batches, or None when there is no more to do.

    The trial's shape must be known.
    """
    if state.invalid_hp == "at once":
        return None
    if state.then == "validation":
        return wind_up(state)
    if step := state.suspended_until(target):
        return step
    settings, done = state.settings, state.steps_completed
    unsaved = state.last_asked_ckpt != done
    if state.stop_requested or state.invalid_hp or state.script_ended:
        return next_workload(state, Kind.CHECKPOINT_MODEL) if unsaved else None
    if workload := wind_up(state):
        return workload

    validates = state.shape is not None and state.shape.validates
    to_validation, to_checkpoint = _batches_until_due(state)
    first_is_due = settings.perform_initial_validation and done == 0 and state.validation is None

    if unsaved and _policy_saves(state):
        return next_workload(state, Kind.CHECKPOINT_MODEL)
    if to_validation <= 0 or (validates and first_is_due):
        return next_workload(state, Kind.COMPUTE_VALIDATION_METRICS)
    if to_checkpoint <= 0:
        return next_workload(state, Kind.CHECKPOINT_MODEL)
    if done < target:
        batches = min(settings.scheduling_unit, target - done, to_validation, to_checkpoint)
        return next_workload(state, Kind.RUN_STEP, int(batches))
    if unsaved:
        return next_workload(state, Kind.CHECKPOINT_MODEL)
    if validates and state.last_val != done:
        return next_workload(state, Kind.COMPUTE_VALIDATION_METRICS)
    return None


def steps_after(state: State, workload: Workload, target: int) -> int:
    """How many more steps of this size `decide` will give next, unless the trial stops.

    The worker may run those as one burst.
    """
    done = state.steps_completed
    is_whole_step = workload.num_batches == state.settings.scheduling_unit and not state.suspended
    # A worker that dies in a burst may lose its last answers, so steps go one at a time until the
    # trial is past the furthest failure.
    if not is_whole_step or done <= state.streak.furthest:
        return 0
    return max(int(min(target - done, *_batches_until_due(state))) // workload.num_batches - 1, 0)


def next_workload(
    state: State, kind: Kind, num_batches: int = 0, origin: str = SCHEDULE
) -> Workload:
    """Make the trial's next workload, of the given kind."""
    step_id = state.step_id + (kind is Kind.RUN_STEP)
    return Workload(kind, step_id, num_batches, state.steps_completed, origin)


def resolve(state: State, length: Length, after: int = 0) -> int | None:
    """`length` in batches, or None while that depends on a loader that no worker has measured."""
    if state.shape is None and needs_loader(length, state.settings):
        return None
    loader_length = state.shape.loader_length if state.shape else 0
    return in_batches(length, state.settings, loader_length, after)


def limit_of(state: State) -> int | None:
    """`max_length` as `resolve` gives it, or `NO_LIMIT` if there is none."""
    limit = resolve(state, state.settings.searcher.max_length)
    return NO_LIMIT if limit == 0 else limit


def end_of(state: State) -> int | None:
    """The batch count at which the trial is completed, or None while that is not known."""
    if is_script(state.settings.entrypoint):
        return state.steps_completed if state.script_ended else None
    return limit_of(state)


def wind_up(state: State) -> Workload | None:
    """What a script must do before another batch: report a validation, or run its last lines."""
    if state.then == "validation":
        return next_workload(state, Kind.COMPUTE_VALIDATION_METRICS, origin=SCRIPT)
    if not _is_at_last_lines(state):
        return None
    if state.last_asked_ckpt != state.steps_completed:  # They may fail, so training is saved first.
        return next_workload(state, Kind.CHECKPOINT_MODEL)
    return next_workload(state, Kind.TERMINATE, origin=SCRIPT)


def _is_at_last_lines(state: State) -> bool:
    """Whether a script has trained all its batches, and has yet to run to its end."""
    if not is_script(state.settings.entrypoint) or state.script_ended:
        return False
    return state.then == "end" or state.steps_completed >= (limit_of(state) or NO_LIMIT)


def status_at(state: State, batches: int) -> Halt:
    """The status of a trial that halts after `batches` batches."""
    end = end_of(state)
    return "completed" if end is not None and batches >= end else "paused"


def _batches_until_due(state: State) -> tuple[float, float]:
    """The batches until a validation is due, and until a checkpoint is."""
    settings, validates = state.settings, state.shape is not None and state.shape.validates
    return (
        _period_left(state, settings.min_validation_period, state.last_val if validates else None),
        _period_left(state, settings.min_checkpoint_period, state.last_asked_ckpt),
    )


def _period_left(state: State, period: Length, last: int | None) -> float:
    """The batches left in a period that began at `last`, or infinity if it does not apply."""
    batches = resolve(state, period, last or 0)
    if not batches or last is None:
        return float("inf")
    return last + batches - state.steps_completed


def _policy_saves(state: State) -> bool:
    """Whether `checkpoint_policy` wants a checkpoint for a validation at this batch count."""
    latest, policy = state.validation, state.settings.checkpoint_policy
    if latest is None or latest.steps_completed != state.steps_completed:
        return False
    return policy == "all" or (policy == "best" and latest.improved)
