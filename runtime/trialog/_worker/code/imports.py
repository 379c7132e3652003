"""Imports the trial from its recorded code, as if the files were still at their original paths.

That way `__file__` and tracebacks name the user's own paths, and data beside the code is found.
"""

import atexit
import contextlib
import functools
import importlib
import importlib.util
import itertools
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from trialog._errors import ConfigError
from trialog._left_out import SubmoduleExplainer
from trialog._store.code import CLASS_FILE
from trialog._store.disk import Disk
from trialog._store.sources.imported import OWN_PACKAGES
from trialog._worker.code import children, finders
from trialog._worker.code.included import IncludedFiles
from trialog._worker.code.pickled import load_class
from trialog._worker.code.recording import Recording
from trialog._worker.code.relay import WarningRelay
from trialog._worker.code.unrecorded import ImportWatch


class _Overlay:
    """Redirects this process's imports and reads to a recording.

    Unpickling an overlay in a child process installs it there too.
    """

    current: "_Overlay | None" = None

    def __init__(self, recording: Recording, relay: WarningRelay, entry_module: str | None) -> None:
        self.recording = recording
        self.relay = relay
        self.included = IncludedFiles(recording, relay)
        self._entry_module = entry_module

    def install(self) -> None:
        _Overlay.current = self
        sys.meta_path.insert(0, self)
        sys.meta_path.append(SubmoduleExplainer())
        finders.add_finders(self.recording)
        finders.patch_loaders(self.recording, ImportWatch(self.recording, self.relay).loaded)
        self.included.redirect()
        for place, name in itertools.islice(self.recording.shadowing_files(), 1):
            self.relay.warn(
                "moved config",
                f"The config has moved, so {place} now stands for the recorded {name}, and not for "
                "the file that was recorded there. If the trial needs both, move the config back.",
            )
        children.send_to_new_processes(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Find the entrypoint's file, whose module may have a name that no search would give."""
        if name != self._entry_module:
            return None
        return finders.source_spec(name, self.recording.entrypoint_file())

    def __reduce__(self) -> tuple[Any, ...]:
        recording = self.recording
        place = recording.location, recording.config_folder, recording.stored
        return _install_in_child, (place, self.relay, self._entry_module)


def load_entrypoint(entrypoint: str, root: Path, code: Path) -> object:
    """Import the trial's class from the recording in `code`, for a config in the folder `root`.

    This also redirects the process's later imports and reads, and changes its working folder.
    """
    location, _, attribute = entrypoint.rpartition(":")
    recording = Recording(location, root, code)
    is_pickled = CLASS_FILE in recording.files
    file = recording.entrypoint_file() if location.endswith(".py") and not is_pickled else None
    name = _module_name(file) if file else None
    _install(recording, name)
    sys.path.insert(0, str(root))
    if is_pickled:
        return load_class(recording.files[CLASS_FILE])
    module = _import_file(name, file) if name and file else _import(location, recording.root)
    try:
        return functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        raise ConfigError(f"{location} defines no {attribute}. Correct the entrypoint.") from None


def install_recording(script: str, root: Path, code: Path) -> Recording:
    """As `load_entrypoint`, for a script, which is not imported."""
    _install(recording := Recording(script, root, code), None)
    return recording


def _install(recording: Recording, entry_module: str | None) -> None:
    overlay = _Overlay(recording, WarningRelay(), entry_module)
    overlay.install()
    overlay.included.warn_of_changes()
    atexit.register(overlay.included.warn_of_changes)
    atexit.register(deliver_warnings)
    os.chdir(_working_folder(recording))


def is_recorded(path: str) -> bool:
    """Whether the file at `path` stands for one of the recorded code."""
    return bool(_Overlay.current and _Overlay.current.recording.name_of(path))


def deliver_warnings() -> None:
    """On the main thread, pass on what the trial's other threads and processes have warned of."""
    if _Overlay.current:
        _Overlay.current.relay.deliver()


def _install_in_child(
    place: tuple[str, Path, Path], relay: WarningRelay, entry_module: str | None
) -> _Overlay:
    if _Overlay.current:
        return _Overlay.current
    recording = Recording(*place)
    # multiprocessing's forkserver may have preloaded modules from the current, unrecorded files.
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if file and recording.name_of(file) and name.partition(".")[0] not in OWN_PACKAGES:
            del sys.modules[name]
    overlay = _Overlay(recording, relay, entry_module)
    overlay.install()
    return overlay


def _working_folder(recording: Recording) -> Path:
    """The config's folder, or if that is gone its counterpart in the recording."""
    if Disk().exists(recording.config_folder):
        return recording.config_folder
    counterpart = recording.stored / recording.layout.config
    with contextlib.suppress(OSError):
        counterpart.mkdir(parents=True, exist_ok=True)
        return counterpart
    return recording.stored


def _import(name: str, root: Path) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise ConfigError(
            f"There is no module {name}, in {root} or installed. Correct the entrypoint, "
            "or set code.root to a folder that holds the module."
        ) from None


def _module_name(file: Path) -> str:
    return file.stem if file.stem not in sys.modules else f"{file.stem}_trial"


def _import_file(name: str, file: Path) -> ModuleType:
    sys.path.insert(0, str(file.parent))
    spec = finders.source_spec(name, file)
    assert spec.loader, "the loader is ours"
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
