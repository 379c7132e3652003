"""Makes Python's import system find and load the recorded source files."""

import importlib.util
import linecache
import os
import sys
import zipimport
from collections.abc import Callable, Iterable, Sequence
from importlib.machinery import (
    ExtensionFileLoader,
    ModuleSpec,
    PathFinder,
    SourceFileLoader,
    SourcelessFileLoader,
)
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from trialog._store.sources.project import import_folders
from trialog._worker.code.recording import Recording, absolute


class _PathFinder:
    """Searches the import path for recorded modules, and defers to Python for all others."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._unrecorded: set[tuple[str, ...]] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        entries = sys.path if path is None else path
        # A library may look for an optional package in each batch, as Accelerate does.
        if (question := (name, absolute("."), *map(str, entries))) in self._unrecorded:
            return None
        if (spec := self._search(name, entries, target)) is None:
            self._unrecorded.add(question)
        if spec and spec.loader is None and PathFinder.find_spec(name, path):
            return None  # Python's own namespace package follows later changes of the path.
        return spec

    def _search(
        self, name: str, entries: Iterable[str], target: ModuleType | None
    ) -> ModuleSpec | None:
        namespace = []
        for entry in entries:
            live = PathFinder.find_spec(name, [entry], target)
            if self._recording.has_source_in(folder := absolute(entry)):
                stem = Path(folder, name.rpartition(".")[2])
                for file in (stem / "__init__.py", Path(f"{stem}.py")):
                    if self._recording.name_of(file) and not self._prefers_compiled(file, live):
                        return source_spec(name, file)
                if self._recording.has_source_in(str(stem)):
                    namespace.append(str(stem))
            if live is not None and live.loader is not None:
                return live
        if not namespace:
            return None
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = namespace
        return spec

    def _prefers_compiled(self, file: Path, live: ModuleSpec | None) -> bool:
        """Whether a compiled module is imported in place of this recorded source file.

        Python prefers the compiled one. Under the config's folder the source wins, because trials
        that earlier releases began ran the source there.
        """
        return (
            live is not None
            and isinstance(live.loader, ExtensionFileLoader)
            and not file.resolve().is_relative_to(self._recording.config_folder)
        )


class _ProjectFinder(_PathFinder):
    """Looks in the folders above the config. It is asked last, so that it shadows no module."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        folders = map(str, import_folders(self._recording.folders))
        spec = self._search(name, folders, target) if path is None else None
        if spec and spec.loader is None:
            # A folder of results, such as `wandb`, may hold copies of code and be no package.
            portions = map(Path, spec.submodule_search_locations or ())
            return spec if any(map(self._recording.is_namespace, portions)) else None
        return spec


class _HiddenModuleFinder(_ProjectFinder):
    """Finds a project's module that a folder with no code would hide.

    Python would take a folder of configs, such as `configs/model`, for the package `model`.
    """

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        live = PathFinder.find_spec(name) if path is None else None
        if live is None or live.loader is not None:
            return None
        portions = [Path(absolute(each)) for each in live.submodule_search_locations or ()]
        is_empty = all(
            each.is_relative_to(self._recording.root) and not self._recording.is_namespace(each)
            for each in portions
        )
        return super().find_spec(name, path, target) if is_empty else None


def source_spec(name: str, file: Path) -> ModuleSpec:
    """The spec of a module whose source is recorded, so that its file need not exist."""
    loader = SourceFileLoader(name, str(file))
    spec = importlib.util.spec_from_file_location(name, file, loader=loader)
    assert spec, "a spec with a loader can always be made"
    return spec


def add_finders(recording: Recording) -> None:
    """Find the recorded modules, whether or not their files are still there."""
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _PathFinder(recording))
    if recording.layout.config != ".":
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _HiddenModuleFinder(recording))
        sys.meta_path.append(_ProjectFinder(recording))


def patch_loaders(recording: Recording, on_unrecorded: Callable[[str, str], None]) -> None:
    """Load recorded files from the recording, and call `on_unrecorded(module, path)` for others.

    The loader classes themselves are patched, since an editable install's finder and
    `spec_from_file_location` create their own loaders.
    """
    get_code, get_data = SourceFileLoader.get_code, SourceFileLoader.get_data

    def recorded_data(loader: SourceFileLoader, path: str) -> bytes:
        name = recording.name_of(path)
        return recording.files[name] if name else get_data(loader, path)

    def recorded_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
        path = os.fspath(loader.path)
        if not (name := recording.name_of(path)):
            on_unrecorded(loader.name, path)
            return get_code(loader, fullname)
        source = recording.files[name]
        code = loader.source_to_code(source, path)
        lines = importlib.util.decode_source(source).splitlines(keepends=True)
        linecache.cache[path] = (len(source), None, lines, path)
        return code

    def report(kind: type, method: str, describe: Callable[[Any, Any], tuple[str, str]]) -> None:
        original = getattr(kind, method)

        def reporting(loader: object, argument: object) -> object:
            result = original(loader, argument)
            on_unrecorded(*describe(loader, argument))
            return result

        setattr(kind, method, reporting)

    SourceFileLoader.get_data = recorded_data  # type: ignore[method-assign, assignment]
    SourceFileLoader.get_code = recorded_code  # type: ignore[method-assign, assignment]
    report(ExtensionFileLoader, "create_module", lambda loader, _: (loader.name, loader.path))
    report(SourcelessFileLoader, "get_code", lambda loader, _: (loader.name, loader.path))
    report(zipimport.zipimporter, "get_code", lambda loader, name: (name, loader.archive))
