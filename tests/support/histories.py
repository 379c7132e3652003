"""Trial folders that hold only a log, written without running a worker."""

from attrs import evolve

from support.paper import PaperTrial
from trialog._store.disk import Disk
from trialog._store.log import create_log
from trialog_wire import events
from trialog_wire.codec import pack
from trialog_wire.workloads import Trained, Validated

HOSTILE = '<script>alert(1)</script><img src=x onerror="alert(2)">\x1b[2J\u202e$\\frac$ {{ 7 * 7 }}'


class Written(PaperTrial):
    def step(self, columns, averages=None):
        workload = self.next(f"T{len(next(iter(columns.values())))}")
        averages = averages or {name: column[-1] for name, column in columns.items()}
        return self._finish(workload, Trained(averages, pack(columns), 1))

    def validate(self, metrics):
        return self._finish(self.next("V"), Validated(metrics, 1))

    def save(self, folder, times=None, log_id=None):
        """Write the events to a log in `folder`. By default each event takes a second."""
        folder.mkdir(exist_ok=True)
        times = times or range(len(self.events))
        timed = (evolve(e, time=1e9 + time) for e, time in zip(self.events, times, strict=True))
        log_id = bytes.fromhex(log_id or self.events[0].trial_id)
        create_log(Disk(), folder / "events.log", log_id, timed)
        return folder

    def _finish(self, workload, response):
        self.issue(workload)
        self.log(events.WorkloadCompleted(workload=workload, response=response))
        return self


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
