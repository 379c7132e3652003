"""Imports the trial from its recorded code, as if that still lay in the config's folder.

So `__file__` and tracebacks name the user's own paths, and data beside the code is found.
"""

import functools
import importlib
import importlib.machinery
import importlib.util
import linecache
import os
import pickle
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType

from trialog._errors import ConfigError
from trialog._store.code import CLASS_FILE, ENTRYPOINT_FILE, read_recorded
from trialog._store.disk import Disk


class _RecordedLoader(importlib.machinery.SourceFileLoader):
    def __init__(self, name: str, path: Path, source: bytes) -> None:
        super().__init__(name, str(path))
        self._source = source

    def get_data(self, path: str) -> bytes:
        return self._source if path == self.path else super().get_data(path)

    def path_stats(self, path: str) -> dict[str, float]:
        raise OSError  # With no time stamp, no cached bytecode is read or written.

    def exec_module(self, module: ModuleType) -> None:
        lines = importlib.util.decode_source(self._source).splitlines(keepends=True)
        linecache.cache[self.path] = (len(self._source), None, lines, self.path)
        super().exec_module(module)


class _RecordedFinder:
    """Takes the place of the usual path finder, and defers to it for all that is not recorded."""

    def __init__(self, sources: dict[Path, bytes]) -> None:
        self._sources = sources
        self._folders = {folder for path in sources for folder in path.parents}

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        namespace = []
        for entry in sys.path if path is None else path:
            folder = Path(os.path.abspath(entry))  # noqa: PTH100
            if folder in self._folders:
                stem = folder / name.rpartition(".")[2]
                for file in (stem / "__init__.py", stem.with_name(f"{stem.name}.py")):
                    if file in self._sources:
                        return self.spec(name, file)
                if stem in self._folders:
                    namespace.append(str(stem))
            live = importlib.machinery.PathFinder.find_spec(name, [entry], target)
            if live is not None and live.loader is not None:
                return live
        if namespace and not importlib.machinery.PathFinder.find_spec(name, path):
            spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = namespace
            return spec
        return None

    def spec(self, name: str, file: Path) -> importlib.machinery.ModuleSpec | None:
        loader = _RecordedLoader(name, file, self._sources[file])
        return importlib.util.spec_from_file_location(name, file, loader=loader)


def load_entrypoint(entrypoint: str, root: Path, code: Path) -> object:
    files = _read_recorded(code)
    location, _, attribute = entrypoint.rpartition(":")
    file = Path(os.path.normpath(root / location))
    sources = {root / name: source for name, source in files.items() if not name.startswith(".")}
    if ENTRYPOINT_FILE in files:
        sources[file] = files[ENTRYPOINT_FILE]
    finder = _RecordedFinder(sources)
    sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), finder)
    sys.path.insert(0, str(root))
    os.chdir(root if root.is_dir() else code)
    if CLASS_FILE in files:
        return pickle.loads(files[CLASS_FILE])
    module = _import_file(finder, file) if location.endswith(".py") else _import(location, root)
    try:
        return functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        raise ConfigError(f"{location} defines no {attribute}. Correct the entrypoint.") from None


def _read_recorded(code: Path) -> Mapping[str, bytes]:
    recorded = read_recorded(Disk(), code)
    if recorded.digest != code.name:
        raise ConfigError(
            f"The recorded code in {code} was changed or lost. Put it back; or, to run the code "
            "that is beside the config now, remove that folder and use --current-code."
        )
    return recorded.files


def _import(name: str, root: Path) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise ConfigError(
            f"There is no module {name}, in {root} or installed. Correct the entrypoint."
        ) from None


def _import_file(finder: _RecordedFinder, file: Path) -> ModuleType:
    sys.path.insert(0, str(file.parent))
    name = file.stem if file.stem not in sys.modules else f"{file.stem}_trial"
    spec = finder.spec(name, file)
    assert spec and spec.loader, "the loader is ours"
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
