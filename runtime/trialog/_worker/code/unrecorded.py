"""Warns of modules that can change under a trial, since they are neither recorded nor installed."""

import contextlib
import json
import os
import sys
import tempfile
import time
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

from trialog._store.sources.imported import OWN_PACKAGES, is_library
from trialog._store.sources.project import marked_top
from trialog._worker.code.recording import Recording, absolute
from trialog._worker.code.relay import WarningRelay

_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR")
_CACHE_FOLDERS = ("torchinductor_", "torch_extensions", ".triton")


class ImportWatch:
    """Checks each module that is loaded from a file outside the recording."""

    def __init__(self, recording: Recording, relay: WarningRelay) -> None:
        self._recording = recording
        self._relay = relay
        self._began = time.time()
        self._project = marked_top(recording.root) or recording.root
        self._settled = set(OWN_PACKAGES)
        """The top-level packages that need no warning, or have had theirs."""
        self._installed: set[tuple[str, Path]] = set()

    def loaded(self, module: str, path: str) -> None:
        """Warn of the module's package, unless it is installed or a library has generated it."""
        package, file = module.partition(".")[0], Path(absolute(path))
        if package in self._settled or is_library(file) or self._recording.name_of(file):
            return
        if is_library(file.resolve()) or _is_in_cache(file):
            return
        folder = _search_folder(module, file)
        if not self._belongs_to_project(file, folder):
            if (package, folder) in self._installed or _is_installed(file, folder):
                self._installed.add((package, folder))
                return
            if self._is_temporary(file):
                return
        self._settled.add(package)
        self._relay.warn(
            f"module {package}",
            f"The trial imports {module} from {file}, which is neither recorded nor installed, so "
            f"a change there changes the trial. {self._advice(file)}",
        )

    def _belongs_to_project(self, file: Path, search_folder: Path) -> bool:
        """Whether a file is in the trial's project, or is a recorded file in another checkout."""
        tails = ("/".join(file.parts[start:]) for start in range(1, len(search_folder.parts) + 1))
        return file.is_relative_to(self._project) or any(
            tail in self._recording.files for tail in tails
        )

    def _is_temporary(self, file: Path) -> bool:
        """Whether a file is new, and lies where `tempfile` would put it, outside the project."""
        folder, temporary = file.parent, Path(tempfile.gettempdir())
        is_own_folder = (
            folder.parent == temporary
            and folder.name.startswith(tempfile.gettempprefix())
            and not self._recording.root.is_relative_to(folder)
        )
        try:
            return (folder == temporary or is_own_folder) and file.stat().st_mtime > self._began
        except OSError:
            return False

    def _advice(self, file: Path) -> str:
        if file.suffix != ".py":
            return "Install it, or name it in code.include to be told when it changes."
        if file.is_relative_to(self._recording.root):
            return "To record it, name it in code.include and use --current-code."
        if file.is_relative_to(self._project):
            return "To record it, set code.root to a folder that holds it."
        return "Install it, or set code.root to a folder that holds it."


def _is_in_cache(file: Path) -> bool:
    """Whether a file is in a cache of what torch compiles from recorded or installed code."""
    caches = filter(None, map(os.environ.get, _CACHE_VARIABLES))
    return any(part.startswith(_CACHE_FOLDERS) for part in file.parent.parts) or any(
        file.is_relative_to(absolute(cache)) for cache in caches
    )


def _search_folder(module: str, file: Path) -> Path:
    """The entry of `sys.path` under which the file has that module name."""
    depth = module.count(".") + file.name.startswith("__init__.")
    return file.parents[min(depth, len(file.parents) - 1)]


def _is_installed(file: Path, search_folder: Path) -> bool:
    """Whether a file outside `site-packages` is installed, as editable or by `pip --target`."""
    name = file.relative_to(search_folder).as_posix()
    if any(line.startswith(f"{name},") for line in _lines(search_folder, "*.dist-info/RECORD")):
        return True
    path = [Path(absolute(entry)) for entry in sys.path]
    # Only site folders are searched, since elsewhere a `*.pth` file holds a model's weights.
    sites = [each for each in path if is_library(each) or any(each.glob("*.dist-info"))]
    if search_folder in path:
        return any(
            Path(absolute(site / line)) == search_folder
            for site in sites
            for line in _lines(site, "*.pth")
            if line
        )
    # The folder is not on the path, so an import hook, such as that of setuptools, found the file.
    return any(file.is_relative_to(each) for site in sites for each in _editable_projects(site))


def _lines(folder: Path, glob: str) -> Iterator[str]:
    for file in folder.glob(glob):
        with contextlib.suppress(OSError):
            yield from map(str.strip, file.read_text(errors="replace").splitlines())


def _editable_projects(site: Path) -> Iterator[Path]:
    for file in site.glob("*.dist-info/direct_url.json"):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            origin = json.loads(file.read_bytes())
            if origin["dir_info"]["editable"]:
                yield Path(urllib.parse.unquote(urllib.parse.urlsplit(origin["url"]).path))
