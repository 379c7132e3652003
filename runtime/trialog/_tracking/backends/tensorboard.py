"""Keeps one TensorBoard event file under the trial's `output/`."""

import contextlib
import json

from trialog._inspect.scalars import ScalarRow
from trialog._inspect.tensorboard import open_event_file, remove_other_trials
from trialog._tracking.backend import Description, Run


class TensorBoardBackend:
    """The file's bytes follow from the log alone, so each sender goes on where the file ends."""

    def __init__(self, run: Run) -> None:
        assert run.local, "a trial in a bucket is refused unless its coordinator asks"
        folder, trial_id = (
            run.local / "output" / "tensorboard" / "trialog",
            bytes.fromhex(run.trial_id),
        )
        remove_other_trials(folder, trial_id)  # A fork may have a copy of its parent's file.
        self._stack = contextlib.ExitStack()
        self._file = self._stack.enter_context(open_event_file(folder, trial_id))
        self._texts: dict[str, str] = {}

    def add(self, row: ScalarRow) -> None:
        self._file.add(row)

    def describe(self, description: Description) -> None:
        if description.status == "interrupted":
            return  # That is in no event, so the next sender would cut the file under its readers.
        texts = {"config": json.dumps(description.config, indent=2), "status": description.status}
        for tag, text in texts.items():
            if text != self._texts.get(tag):
                self._file.add_text(tag, text, description.step, description.time)
        self._texts = texts

    def flush(self) -> None:
        self._file.flush()

    def finish(self) -> None:
        self._stack.close()
