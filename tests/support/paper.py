"""A trial on paper: the fold and the schedule, answered by a script instead of a worker."""

import itertools

from attrs import evolve

from trialog._core import fold, schedule
from trialog._core.config.parsing import override, parse, unparse
from trialog_wire import events
from trialog_wire.codec import pack
from trialog_wire.workloads import (
    CALL,
    RUNTIME,
    Failure,
    Saved,
    Shape,
    Suspended,
    Trained,
    Validated,
    Workload,
)

Kind = Workload.Kind
CODE = "c0de" * 4
MINIMAL = {
    "entrypoint": "model:Trial",
    "hyperparameters": {"global_batch_size": 4},
    "searcher": {"metric": "m", "max_length": 1000},
}


def settings(overrides=None):
    return parse(override(MINIMAL, overrides or {}))[0]


def failure(kind="exception", batch_idx=None, type="ValueError", message="no"):
    return Failure(kind=kind, type=type, message=message, batch_idx=batch_idx)


def losses(values):
    return pack({"loss": list(values)})


def trained(values=(), **fields):
    return Trained(**{"avg_metrics": {}, "batch_metrics": losses(values), "num_inputs": 0} | fields)


def spell(workloads):
    """Write workloads in short: `T5 V C` is a step of 5 batches, a validation and a checkpoint."""
    letters = {Kind.COMPUTE_VALIDATION_METRICS: "V", Kind.CHECKPOINT_MODEL: "C"}
    return " ".join(letters.get(each.kind) or f"T{each.num_batches}" for each in workloads)


class PaperTrial:
    """A trial's events and state, with made-up answers in place of a worker's.

    Its validations report `metrics` in turn. When those run out, each reports a new lowest value.
    """

    def __init__(self, overrides=None, metrics=(), loader_length=10, validates=True):
        self.events = [
            events.TrialCreated(trial_id="ab" * 16, config=unparse(settings(overrides)), code=CODE)
        ]
        self.state = fold.begin(self.events[0])
        self.issued = []
        self._metrics = itertools.chain(metrics, itertools.count(-1000, -1))
        self._shape = Shape(loader_length=loader_length, validates=validates)
        self.start_worker()

    def log(self, event):
        self.events.append(evolve(event, seq=len(self.events)))
        self.state = fold.apply(self.state, self.events[-1])
        return self.events[-1]

    def start_worker(self):
        revision = len(self.state.revisions) - 1
        worker = {"pid": 1, "checkpoint": None, "threads": 1, "environment": {}}
        self.log(events.WorkerStarted(revision=revision, shape=self._shape, **worker))

    def amend(self, overrides=None, code=CODE):
        values = override(unparse(self.state.settings), overrides or {})
        self.log(events.TrialAmended(config=unparse(parse(values)[0]), code=code))

    def issue(self, workload):
        self.issued.append(workload)
        self.log(events.WorkloadIssued(workload=workload))

    def answer(self, workload, commit=True, **fields):
        self.issue(workload)
        if workload.kind is Kind.RUN_STEP:
            response = trained([0.5] * workload.num_batches, **fields)
        elif workload.kind is Kind.COMPUTE_VALIDATION_METRICS:
            metrics = {"m": next(self._metrics)}
            response = Validated(validation_metrics=metrics, num_inputs=1, **fields)
        else:
            response = Saved(uuid=f"{len(self.events):032x}", **fields)
        answer = self.log(events.WorkloadCompleted(workload=workload, response=response))
        if commit and workload.kind is Kind.CHECKPOINT_MODEL:
            self.commit(response.uuid, self.state.position)
        return answer

    def commit(self, uuid, position):
        self.log(events.CheckpointCommitted(uuid=uuid, position=position, digest="d", files={}))

    def fail(self, workload, cause):
        self.issue(workload)
        self.log(events.WorkloadFailed(workload=workload, failure=cause))

    def suspend(self, workload, batches_done):
        self.issue(workload)
        response = Suspended(batches_done=batches_done, batch_metrics=losses([0.5] * batches_done))
        return self.log(events.WorkloadSuspended(workload=workload, response=response))

    def next(self, word, origin=CALL):
        kinds = {"T": Kind.RUN_STEP, "V": Kind.COMPUTE_VALIDATION_METRICS}
        kind = kinds.get(word[0], Kind.CHECKPOINT_MODEL)
        return schedule.next_workload(self.state, kind, int(word[1:] or 0), origin)

    def do(self, words):
        """Answer a caller's workloads, as `spell` writes them. `R` is the runtime's checkpoint."""
        for word in words.split():
            self.answer(self.next(word, RUNTIME if word == "R" else CALL))
        return self

    def run(self, target, fault=None, at=0):
        """Follow the schedule, and say whether it got to its end.

        `fault` strikes the workload numbered `at`, counting from 1 over the trial's life.
        """
        while workload := schedule.decide(self.state, target):
            number = len(self.issued) + 1
            assert number < 2000, "the schedule goes round in circles"
            if fault == "invalid_hp" and number == at:
                self.fail(workload, failure("invalid_hp"))
            else:
                self.answer(workload, stop_requested=fault == "stop_requested" and number >= at)
            if fault == "preempt" and number == at:
                if self.state.last_ckpt != self.state.steps_completed:
                    self.do("R")
                return False
        return not (self.state.stop_requested or self.state.invalid_hp)

    @property
    def counters(self):
        names = ("step_id", "steps_completed", "last_ckpt", "last_val")
        return {name: getattr(self.state, name) for name in names}
