"""Keeps one Weights & Biases run, whose id is the trial's."""

import os
import re
import shutil
import time
from pathlib import Path

import wandb

from trialog._errors import TrialogError
from trialog._inspect.scalars import ScalarRow
from trialog._tracking.backend import FAILURES, Description, Run

_AXIS = "steps_completed"
_RECEIPT_SECONDS = 10.0
_OF_OTHER_RUNS = ("SERVICE", "RUN_ID", "RESUME", "RESUME_FROM", "FORK_FROM", "SWEEP_ID")
"""The variables that would tie this run to one of the program that started the trial."""


class WandbBackend:
    """W&B's own step is the row's number, so a resumed run's next step says how many rows it has.

    The batch count cannot serve, since W&B takes each step once, and a validation shares its
    count with the step before it.
    """

    def __init__(self, run: Run) -> None:
        for name in _OF_OTHER_RUNS:
            os.environ.pop(f"WANDB_{name}", None)
        settings = wandb.setup().settings
        self._is_online = settings.mode in ("online", "shared")  # A shared run has no steps.
        self._run = wandb.init(
            mode="online" if self._is_online else settings.mode,
            id=run.trial_id,
            name=settings.run_name or run.name.encode(errors="backslashreplace").decode(),
            resume="allow" if self._is_online else None,
            # These would describe the sender, and not the training.
            settings=wandb.Settings(console="off", x_disable_stats=True, x_disable_meta=True),
        )
        self._run.define_metric("*", step_metric=_AXIS)
        self._remove_earlier_copies()
        self._held, self._given = self._run.step if self._run.resumed else 0, 0
        self._description: Description | None = None
        self._has_failed = False

    def add(self, row: ScalarRow) -> None:
        if self._given >= self._held:
            values = {**row.values, _AXIS: row.step, "_timestamp": row.time}
            self._run.log(values, step=self._given, commit=True)
        self._given += 1

    def describe(self, description: Description) -> None:
        self._description = description

    def flush(self) -> None:
        if description := self._description:
            self._run.config.update(description.config, allow_val_change=True)
            self._run.summary["status"] = description.status
            self._description, self._has_failed = None, description.status in FAILURES

    def finish(self) -> None:
        path = self._run.path
        self._run.finish(exit_code=int(self._has_failed))
        if self._is_online and self._given > self._held:
            self._require_receipt(path)
        wandb.teardown()

    def _require_receipt(self, path: str) -> None:
        """The client finishes with no error even if the server has refused its rows."""
        stored, deadline = wandb.Api().run(path), time.monotonic() + _RECEIPT_SECONDS
        while (count := stored.lastHistoryStep + 1) < self._given:
            if time.monotonic() > deadline:
                raise TrialogError(f"Its server shows only {count} of {self._given} rows so far.")
            time.sleep(1)

    def _remove_earlier_copies(self) -> None:
        """An offline run cannot be resumed. So each sender writes all of it, in a new folder."""
        if self._run.settings.mode in ("offline", "dryrun"):
            own = Path(self._run.settings.sync_dir)
            copy = re.compile(rf"offline-run-\d+_\d+-{self._run.id}(-\d+)?")
            for folder in own.parent.iterdir():
                if folder != own and copy.fullmatch(folder.name):
                    shutil.rmtree(folder)
