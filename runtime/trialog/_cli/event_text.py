"""One-line descriptions of events, for `trialog log`, the progress display and reports."""

from typing import assert_never

from trialog._cli.text import brief, counted, metrics_line, number, one_line
from trialog._core.config.amendments import changes
from trialog._core.state import State
from trialog_wire import events
from trialog_wire.workloads import Ended, Failure, Saved, Trained, Workload


def describe_event(event: events.Event) -> str | None:
    """Describe an event in one line, or return None if it is not worth showing."""
    match event:
        case events.TrialCreated(_, config):
            return f"created {one_line(config.get('name'))}"
        case events.TrialOpened():
            return "opened"
        case events.TrialAmended():
            return "config or code amended"
        case events.TrialForked():
            return f"forked from {one_line(event.parent)} after {counted(event.steps_completed)}"
        case events.TrialHalted(status):
            return status.replace("_", " ")
        case events.TargetReached(batches):
            return f"reached its target of {counted(batches)}"
        case events.WorkerStarted():
            saved = event.checkpoint
            source = f"from checkpoint {one_line(saved):.8}" if saved else "afresh"
            return f"worker started {source} on {one_line(event.environment.get('device'))}"
        case events.WorkerLost(failure):
            return f"worker lost{_cause(failure)}"
        case events.WorkloadSuspended(workload, response):
            batches = workload.total_batches_processed + response.batches_done
            return f"step {workload.step_id} suspended after {counted(batches)}"
        case events.WorkloadCompleted():
            return _completion(event)
        case events.WorkloadFailed(workload, failure):
            if workload and workload.num_batches and failure.batch_idx is not None:
                return f"step {workload.step_id} failed{_cause(failure)}"
            return f"{_name(workload) if workload else 'the trial'} failed{_cause(failure)}"
        case events.WorkloadRepeated(workload, identical):
            return f"{_name(workload)} repeated: {'the same metrics' if identical else 'DIFFERENT'}"
        case events.Diverged(batch_idx, metric, logged, repeated):
            values = f"{one_line(metric)} was {number(logged)}, now {number(repeated)}"
            return f"diverged at batch {batch_idx}: {values}"
        case events.BatchSkipped(batch_idx):
            return f"batch {batch_idx} skipped: its loss was not finite"
        case events.WitnessTaken(position):
            return f"batch {position.batches} hashed, for the next worker to compare"
        case events.CheckpointCommitted(uuid, position):
            return f"checkpoint {one_line(uuid):.8} committed after {counted(position.batches)}"
        case events.CheckpointFailed(uuid, failure):
            return f"checkpoint {one_line(uuid):.8} failed{_cause(failure)}"
        case events.CheckpointDropped(uuid, damage):
            fate = f"dropped: {one_line(damage):.300}" if damage else "pruned"
            return f"checkpoint {one_line(uuid):.8} {fate}"
        case events.FaultInjected(fault):
            return f"fault injected: {one_line(fault)}"
        case events.WorkloadIssued() | events.TrialResumed() | events.Recorded():
            return None
        case _:
            assert_never(event)


def describe_transition(event: events.Event, before: State | None, after: State) -> str | None:
    """As `describe_event`, with details from the states before and after the event."""
    if before is None:
        return describe_event(event)
    done = counted(after.steps_completed)
    match event:
        case events.TrialOpened() if before.status == "running":
            return f"opened again after {done}; the last coordinator had died"
        case events.TrialOpened() if before.starts:
            return f"opened again after {done}"
        case events.CheckpointCommitted(uuid) if len(after.missing) < len(before.missing):
            return f"checkpoint {one_line(uuid):.8} has turned up"
        case events.TrialAmended():
            return f"amended: {_amendments(before, after)}"
        case events.TrialForked():
            return f"{describe_event(event)}: {_amendments(before, after)}"
        case events.TrialHalted("paused") if before.has_ended:
            return "to be tried again"
        case events.TrialHalted(status, failure) if status != "completed":
            return f"{describe_event(event)}{_cause(failure) if failure else f' after {done}'}"
        case events.WorkloadCompleted() if after.best is not before.best:
            return f"{describe_event(event)} (best so far)"
        case events.WorkerStarted() if before.steps_completed:
            saved = {each.uuid: each.position.batches for each in before.checkpoints}
            behind = before.steps_completed - saved.get(event.checkpoint or "", 0)
            if behind:
                return f"{describe_event(event)}, with {counted(behind)} to repeat"
    return describe_event(event)


def _amendments(before: State, after: State) -> str:
    changed = [
        f"{one_line(key)} from {brief(old)} to {brief(new)}"
        for key, (old, new) in changes(before.settings, after.settings).items()
    ]
    changed += ["new code"] * (before.revision.code != after.revision.code)
    return "; ".join(changed) or "nothing changed"


def _completion(event: events.WorkloadCompleted) -> str | None:
    workload, response = event.workload, event.response
    if isinstance(response, Saved):
        return None
    if isinstance(response, Ended):
        return "the script ended"
    metrics = response.avg_metrics if isinstance(response, Trained) else response.validation_metrics
    stop = " (the trial asks to stop)" if response.stop_requested else ""
    first_nan = response.first_nan if isinstance(response, Trained) else None
    nan = "" if first_nan is None else f" (the loss of batch {first_nan} is not finite)"
    return f"{_name(workload)}: {metrics_line(metrics) or 'no metrics'}{nan}{stop}"


def _name(workload: Workload) -> str:
    done = workload.total_batches_processed
    if workload.kind is Workload.Kind.RUN_STEP:
        last = done + workload.num_batches - 1
        batches = f"batch {done}" if last == done else f"batches {done}-{last}"
        return f"step {workload.step_id}, {batches}"
    if workload.kind is Workload.Kind.COMPUTE_VALIDATION_METRICS:
        return f"validation after {counted(done)}"
    if workload.kind is Workload.Kind.TERMINATE:
        return "the script's last lines"
    return f"checkpoint after {counted(done)}"


def _cause(failure: Failure) -> str:
    where = "" if failure.batch_idx is None else f" at batch {failure.batch_idx}"
    kind = "" if failure.kind in ("exit", "hang") else f"{failure.type}: "
    return f"{where}: {one_line(kind + failure.message):.300}"
