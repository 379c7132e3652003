"""Events as sentences."""

from typing import assert_never

from trialog._cli.text import metrics_line, number, one_line
from trialog_wire import events
from trialog_wire.workloads import Failure, Saved, Trained, Workload


def tell(event: events.Event) -> str | None:
    """None for an event that adds nothing to the story."""
    match event:
        case events.TrialCreated(_, config):
            return f"created {one_line(config.get('name'))}"
        case events.TrialOpened():
            return "opened"
        case events.TrialAmended():
            return "config or code amended"
        case events.TrialForked():
            return f"forked from {one_line(event.parent)} after {event.steps_completed} batches"
        case events.TrialHalted(status):
            return status.replace("_", " ")
        case events.TargetReached(batches):
            return f"reached its target of {batches} batches"
        case events.WorkerStarted():
            source = f"from checkpoint {event.checkpoint:.8}" if event.checkpoint else "afresh"
            return f"worker started {source} on {one_line(event.environment.get('device'))}"
        case events.WorkerLost(failure):
            return f"worker lost{_cause(failure)}"
        case events.WorkloadSuspended(workload, response):
            batches = workload.total_batches_processed + response.batches_done
            return f"step {workload.step_id} suspended after {batches} batches"
        case events.WorkloadCompleted():
            return _completion(event)
        case events.WorkloadFailed(workload, failure):
            return f"{_name(workload) if workload else 'the trial'} failed{_cause(failure)}"
        case events.WorkloadRepeated(workload, identical):
            return f"{_name(workload)} repeated: {'the same metrics' if identical else 'DIFFERENT'}"
        case events.Diverged(batch_idx, metric, logged, repeated):
            values = f"{one_line(metric)} was {number(logged)}, now {number(repeated)}"
            return f"diverged at batch {batch_idx}: {values}"
        case events.CheckpointCommitted(uuid, position):
            return f"checkpoint {uuid:.8} committed after {position.batches} batches"
        case events.CheckpointFailed(uuid, failure):
            return f"checkpoint {uuid:.8} failed{_cause(failure)}"
        case events.CheckpointDropped(uuid, damage):
            return f"checkpoint {uuid:.8} " + (f"dropped: {damage}" if damage else "pruned")
        case events.FaultInjected(fault):
            return f"fault injected: {one_line(fault)}"
        case events.WorkloadIssued() | events.TrialResumed() | events.Recorded():
            return None
        case _:
            assert_never(event)


def _completion(event: events.WorkloadCompleted) -> str | None:
    workload, response = event.workload, event.response
    if isinstance(response, Saved):
        return None
    metrics = response.avg_metrics if isinstance(response, Trained) else response.validation_metrics
    stop = " (the trial asks to stop)" if response.stop_requested else ""
    return f"{_name(workload)}: {metrics_line(metrics)}{stop}"


def _name(workload: Workload) -> str:
    done = workload.total_batches_processed
    if workload.kind is Workload.Kind.RUN_STEP:
        return f"step {workload.step_id}, batches {done}-{done + workload.num_batches - 1}"
    if workload.kind is Workload.Kind.COMPUTE_VALIDATION_METRICS:
        return f"validation after {done} batches"
    return f"checkpoint after {done} batches"


def _cause(failure: Failure) -> str:
    where = "" if failure.batch_idx is None else f" at batch {failure.batch_idx}"
    kind = "" if failure.kind in ("exit", "hang") else f"{failure.type}: "
    return f"{where}: {one_line(kind + failure.message):.300}"
