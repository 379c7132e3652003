"""Tells the user when a script in a bucket writes a file that the bucket will not get."""

import builtins
import contextlib
import functools
import logging
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import safetensors
import torch

from trialog._worker.side_files.overlay import cache_folders
from trialog._worker.side_files.redirection import replace_everywhere

_NOTICE = (
    "The script writes %s, which stays on this machine and does not reach the bucket. To keep such "
    "files, write them under trialog.get_context().get_output_dir()."
)


class WriteWatch:
    """Gives one notice, for the first file outside the trial's folder, a cache or a temporary one.

    `projects` are folders that count even if they lie in the temporary folder.
    """

    def __init__(self, trial: Path, projects: Iterable[Path]) -> None:
        self._kept = _prefixes([trial, "/dev", "/proc", "/sys", *cache_folders()])
        self._temporary, self._projects = _prefixes([tempfile.gettempdir()]), _prefixes(projects)
        self._pid: int | None = os.getpid()
        savers = torch.save, torch.jit.save, safetensors.serialize_file
        watched = {each: functools.partial(self._save, each) for each in savers}
        replace_everywhere(watched | {builtins.open: functools.partial(self._open, builtins.open)})

    def _open(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        stream = function(*arguments, **options)
        mode = arguments[1] if arguments[1:] else options.get("mode", "r")
        if arguments and set(mode) & set("wax+") and not options.get("opener"):
            self._note(arguments[0])
        return stream

    def _save(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        self._note(arguments[1] if arguments[1:] else options.get("f", options.get("filename")))
        return function(*arguments, **options)

    def _note(self, path: object) -> None:
        if self._pid != os.getpid() or not isinstance(path, str | bytes | os.PathLike):
            return
        with contextlib.suppress(OSError, ValueError):
            place = os.path.abspath(os.fsdecode(path))
            real = os.path.realpath(place)
            is_temporary = real.startswith(self._temporary) and not real.startswith(self._projects)
            if not (is_temporary or real.startswith(self._kept) or place.startswith(self._kept)):
                self._pid = None
                logging.getLogger("trialog").warning(_NOTICE, place)


def _prefixes(folders: Iterable[str | Path]) -> tuple[str, ...]:
    return tuple(f"{os.path.realpath(each)}/" for each in folders)
