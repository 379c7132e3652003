"""How an open trial is run, besides what its config says."""

from attrs import Factory, field, frozen

from trialog._core.additions import Additions
from trialog._core.faults import FaultPlan
from trialog_wire.messages import ProbeOptions


@frozen(kw_only=True)
class RunMode:
    """How a trial is run. It holds while the trial is open, and is not logged."""

    replaying: bool = False
    """The trial's work does not count, so its context says that it is replaying."""
    refuse_divergence: bool = False
    """The trial fails if catch-up gives other results than the log has."""
    single_attempt: bool = False
    """A failed worker is not replaced, as in a replay."""
    side_files: str | None = None
    """Where the files go that a replaying script writes, if they must outlast the open trial."""
    probe: ProbeOptions | None = None
    additions: Additions | None = None
    """Where the metrics go that repeated work gives and the log lacks, if those are allowed."""
    faults: FaultPlan = Factory(FaultPlan)
    priority: int = 0
    env: dict[str, str | None] = field(factory=dict, repr=False)
    """The changes to the runtime's environment for this trial's workers."""

    @property
    def sought_nan(self) -> int | None:
        """The batch whose non-finite loss a replay traces to its source, and so does not skip."""
        return self.probe.batch_idx if self.probe and self.probe.find_nan_from is not None else None
