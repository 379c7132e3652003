"""Runs a script as `__main__`, and lets its driver serve the worker's commands from inside it."""

import builtins
import contextlib
import os
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, NoReturn

from trialog._core.config.settings import Settings
from trialog._engine.frameworks import installing
from trialog._engine.script.driver import ScriptDriver
from trialog._engine.script.unmarked import MAY_MARK
from trialog._errors import ConfigError
from trialog._worker.code.imports import install_recording
from trialog._worker.side_files.overlay import Overlay
from trialog._worker.side_files.redirection import Redirection
from trialog._worker.side_files.watching import WriteWatch
from trialog_wire import messages
from trialog_wire.workloads import Workload

if TYPE_CHECKING:
    from trialog._worker.loop import Worker


class ScriptHost:
    """The `Host` of a script's driver."""

    def __init__(self, worker: "Worker", start: messages.Start) -> None:
        self._worker, self._start = worker, start
        self._files: Redirection | None = None
        self.tick, self.should_suspend = worker.tick, worker.should_suspend
        self.leave_batch, self.report_other_data = worker.leave_batch, worker.report_other_data
        self.ask_for_save = worker.ask_for_save

    def run(self, driver: ScriptDriver, settings: Settings) -> NoReturn:
        """Run the script, with the surroundings that `python` would give it."""
        start = self._start
        recording = install_recording(settings.entrypoint, Path(start.root), Path(start.code))
        file = recording.entrypoint_file()
        _change_folder(settings.workdir, Path(start.root))
        sys.path.insert(0, str(file.parent.resolve()))
        sys.argv = [os.path.relpath(file), *settings.args]
        main = sys.modules["__main__"] = ModuleType("__main__")
        loader = SourceFileLoader("__main__", str(file))
        vars(main).update(
            __file__=str(file), __loader__=loader, __builtins__=builtins, __cached__=None
        )
        if start.side_files or start.checkpoint:
            scratch = start.side_files or Path(start.rendezvous).with_name("files")
            # A side run has a trial folder of its own, but a resume has the real `output/`.
            trial = Path(start.output_dir).parent
            ours = [trial] if start.side_files else [trial / "checkpoints", Path(start.code)]
            ours += [Path(start.probe.notes)] if start.probe else []
            output = None if start.side_files else Path(start.output_dir)
            self._files = Redirection(Overlay(Path(scratch), ours, output))
            self._files.is_on = bool(start.side_files)
        if start.bucket and not start.side_files:
            WriteWatch(Path(start.output_dir).parent, [recording.root, Path.cwd()])
        installing.install(driver, Path(start.output_dir))
        code = loader.get_code("__main__")
        assert code, "a source file has code"
        may_mark = any(map(MAY_MARK.search, recording.files.values()))
        driver.run(vars(main), lambda: exec(code, vars(main)), may_mark)

    def answer(self, result: messages.Result) -> messages.Execute:
        self._worker.answer(result)
        while not isinstance(command := self._worker.next_command(), messages.Execute):
            self._worker.answer(self._worker.attempt(command))
        if command.workload.kind is not Workload.Kind.RUN_STEP:
            try:
                self._worker.wait_if_trapped(None)
            except Exception as error:
                self.fail(error)
        return command

    def fail(self, error: BaseException) -> NoReturn:
        self._worker.answer(self._worker.failure_of(error))
        self._worker.serve_commands()

    def reject_checkpoint(self, reason: str) -> NoReturn:
        self._worker.answer(messages.Damaged(reason, is_intact=True))
        self._worker.serve_commands()

    def protecting_files(self) -> contextlib.AbstractContextManager[None]:
        is_needed = self._files and not self._files.is_on
        return self._files.for_a_while() if self._files and is_needed else contextlib.nullcontext()


def _change_folder(workdir: str, root: Path) -> None:
    try:
        os.chdir(workdir)
    except OSError as error:
        raise ConfigError(
            f"The script's working folder {os.path.normpath(root / workdir)} cannot be used: "
            f"{error.strerror}. Make that folder, or correct workdir."
        ) from None
