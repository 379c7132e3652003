"""Replaces the functions that take a path, so that they act on an `Overlay`."""

import builtins
import contextlib
import errno
import fcntl
import functools
import io
import os
import pkgutil
import shutil
import sqlite3
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import safetensors
import torch

from trialog._engine.frameworks.patching import when_imported
from trialog._worker.side_files.listing import Entries, Entry
from trialog._worker.side_files.overlay import Overlay, error_for

_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_SUPPORT_SETS = (
    os.supports_dir_fd,
    os.supports_fd,
    os.supports_follow_symlinks,
    os.supports_effective_ids,
)
_PATH_KEYWORDS = ("path", "file", "f", "filename", "folder")

Choose = Callable[[str], str]


class Redirection:
    """Making one replaces the functions for good. They act as ever while `is_on` is false."""

    def __init__(self, overlay: Overlay) -> None:
        self.is_on = self._is_repeating = False
        self._overlay = overlay
        self._inside = threading.local()
        self._streams: weakref.WeakSet[Any] = weakref.WeakSet()
        handlers = self._handlers().items()
        replace_everywhere({it: self._guarded(handler, it) for it, handler in handlers})
        scripted: Any = vars(torch.jit)["RecursiveScriptModule"]
        scripted.save = self._guarded(
            functools.partial(self._at, 1, overlay.to_replace), scripted.save
        )
        when_imported("tokenizers", self._cover_tokenizers)

    def _cover_tokenizers(self, package: Any) -> None:
        """transformers saves a tokenizer with each checkpoint, from compiled code."""
        kind, overlay = package.Tokenizer, self._overlay
        kind.save = self._guarded(functools.partial(self._at, 1, overlay.to_replace), kind.save)
        read = self._guarded(functools.partial(self._at, 0, overlay.to_read), kind.from_file)
        kind.from_file = staticmethod(read)

        def save_vocabulary(*arguments: Any, **options: Any) -> list[str]:
            return list(map(overlay.shown, self._at(1, overlay.to_change, *arguments, **options)))

        package.models.Model.save = self._guarded(save_vocabulary, package.models.Model.save)

    @contextlib.contextmanager
    def for_a_while(self) -> Iterator[None]:
        """Discard what is written in a block. New folders stay, and so do files that are open."""
        self.is_on = self._is_repeating = True
        try:
            yield
        finally:
            for stream in self._streams:
                with contextlib.suppress(OSError, ValueError):
                    stream.flush()
            self.is_on = self._is_repeating = False
            self._return_to_real_files()

    def _handlers(self) -> dict[Any, Callable[..., Any]]:
        """For each function, the one that is called with it and its arguments."""
        overlay = self._overlay

        def of_os(names: str) -> list[Any]:
            return [getattr(os, name) for name in names.split() if hasattr(os, name)]

        def at(place: int, choose: Choose, functions: list[Any]) -> dict[Any, Any]:
            return dict.fromkeys(functions, functools.partial(self._at, place, choose))

        readers = [torch.load, torch.jit.load, safetensors.safe_open]
        return {
            **at(
                0, overlay.to_read, of_os("stat lstat access readlink listxattr getxattr") + readers
            ),
            **at(0, overlay.to_change, of_os("chmod chown utime truncate setxattr")),
            **at(1, overlay.to_replace, [torch.save, torch.jit.save, safetensors.serialize_file]),
            **dict.fromkeys([builtins.open, sys.modules["numpy.lib._datasource"].open], self._open),
            **dict.fromkeys(of_os("remove unlink rmdir"), self._remove),
            **dict.fromkeys(of_os("rename replace"), self._rename),
            **dict.fromkeys(of_os("link symlink"), self._link),
            **dict.fromkeys([tempfile.mkdtemp, vars(tempfile)["_mkstemp_inner"]], self._temporary),
            sqlite3.connect: self._connect,
            os.open: self._os_open,
            os.listdir: self._listdir,
            os.scandir: self._scandir,
            os.mkdir: self._mkdir,
            os.chdir: self._chdir,
            os.getcwd: lambda getcwd: overlay.shown(getcwd()),
        }

    def _guarded(self, handler: Callable[..., Any], original: Any) -> Callable[..., Any]:
        """Call the handler, whose own calls then go to the originals."""

        def call(*arguments: Any, **options: Any) -> Any:
            if not self.is_on or getattr(self._inside, "is_set", False):
                return original(*arguments, **options)
            self._inside.is_set = True
            try:
                return handler(original, *arguments, **options)
            except OSError as error:
                if isinstance(error.filename, str):
                    error.filename = self._overlay.shown(error.filename)
                raise
            finally:
                self._inside.is_set = False

        return call

    def _at(self, place: int, choose: Choose, function: Any, /, *given: Any, **options: Any) -> Any:
        """Call a function, with the path that is its argument number `place` chosen anew."""
        key = next((each for each in _PATH_KEYWORDS if each in options), "")
        path = given[place] if len(given) > place else options.get(key)
        follows = options.get("follow_symlinks", function.__name__ not in ("lstat", "readlink"))
        if real := self._overlay.real(path, options.get("dir_fd"), follows=follows):
            if len(given) > place:
                given = (*given[:place], choose(real), *given[place + 1 :])
            else:
                options[key] = choose(real)
        return function(*given, **options)

    def _open(self, function: Any, /, *arguments: Any, **options: Any) -> Any:
        if options.get("opener"):  # It chooses the file itself, through `os.open`.
            self._inside.is_set = False
            return function(*arguments, **options)
        overlay, mode = self._overlay, arguments[1] if arguments[1:] else options.get("mode", "r")
        choose = overlay.to_change if set(mode) & set("ax+") else overlay.to_read
        stream = self._at(
            0, overlay.to_replace if "w" in mode else choose, function, *arguments, **options
        )
        raw = getattr(getattr(stream, "buffer", stream), "raw", stream)
        if isinstance(raw, io.FileIO) and arguments and isinstance(raw.name, str):
            raw.name = os.fspath(arguments[0])
            self._streams.add(stream)
        return stream

    def _os_open(self, function: Any, path: Any, flags: int, *rest: Any, **options: Any) -> Any:
        choose = self._overlay.to_change if flags & _WRITING_FLAGS else self._overlay.to_read
        return self._at(0, choose, function, path, flags, *rest, **options)

    def _connect(self, function: Any, database: Any, *rest: Any, **options: Any) -> Any:
        if database == ":memory:" or options.get("uri"):
            return function(database, *rest, **options)
        return self._at(0, self._overlay.to_change, function, database, *rest, **options)

    def _names(self, path: Any) -> list[str] | None:
        """What a folder holds for the script, or None if the original function can tell."""
        overlay = self._overlay
        real = (
            overlay.real(".", path)
            if type(path) is int
            else overlay.real(path or ".", follows=True)
        )
        is_as_ever = real is None or (
            overlay.to_read(real) == real and not overlay.holds(os.getcwd())
        )
        return None if is_as_ever or real is None else overlay.names(real)

    def _listdir(self, function: Any, path: Any = None) -> Any:
        if (names := self._names(path)) is None:
            return function(path)
        return list(map(os.fsencode, names)) if isinstance(path, bytes) else names

    def _scandir(self, function: Any, path: Any = None) -> Any:
        if (names := self._names(path)) is None:
            return function(path)
        if type(path) is int:
            return Entries(Entry(name, name, path) for name in names)
        return Entries(Entry(it, os.path.join(os.fsdecode(path or "."), it), None) for it in names)

    def _mkdir(self, function: Any, path: Any, *rest: Any, **options: Any) -> Any:
        real = self._overlay.real(path, options.get("dir_fd"))
        place = self._overlay.to_read(real) if real else ""
        # A folder that is there already may be from the first run of this very line.
        is_made_again = self._is_repeating and place == real and os.path.isdir(place)
        if os.path.lexists(place) and not is_made_again:
            raise error_for(errno.EEXIST, path)
        return function(self._overlay.to_replace(real) if real else path, *rest, **options)

    def _chdir(self, function: Any, path: Any) -> Any:
        real = self._overlay.real(path, follows=True)
        return function(
            real if real and os.path.isdir(real) else self._overlay.to_read(real) if real else path
        )

    def _remove(self, function: Any, path: Any, **options: Any) -> Any:
        if real := self._overlay.real(path, options.get("dir_fd")):
            return self._overlay.remove(real, is_folder=function.__name__ == "rmdir")
        return function(path, **options)

    def _rename(self, function: Any, src: Any, dst: Any, **options: Any) -> Any:
        overlay = self._overlay
        source, target = (
            overlay.real(src, options.get("src_dir_fd")),
            overlay.real(dst, options.get("dst_dir_fd")),
        )
        src, dst = (
            overlay.to_move(source) if source else src,
            overlay.to_replace(target) if target else dst,
        )
        try:
            function(src, dst, **options)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            shutil.move(src, dst)  # The scratch folder may be on another disk than the original.
        return overlay.hide(source) if source and source != target else None

    def _link(self, function: Any, src: Any, dst: Any, *rest: Any, **options: Any) -> Any:
        overlay = self._overlay
        if function.__name__ == "link" and (source := overlay.real(src, options.get("src_dir_fd"))):
            src = overlay.to_change(source)
        target = overlay.real(dst, options.get("dir_fd", options.get("dst_dir_fd")))
        return function(src, overlay.to_change(target) if target else dst, *rest, **options)

    def _temporary(self, function: Any, /, *arguments: Any, **options: Any) -> Any:
        """Make a file in the temporary folder for real, since compiled code may want it too."""
        is_folder = function.__name__ == "mkdtemp"
        places = [options.get("dir"), *arguments[2:3]] if is_folder else arguments[:1]
        if any(each not in (None, tempfile.gettempdir()) for each in places):
            self._inside.is_set = False
            return function(*arguments, **options)
        made = function(*arguments, **options)
        self._overlay.leave_alone(os.fsdecode(made if is_folder else made[1]))
        return made

    def _return_to_real_files(self) -> None:
        overlay = self._overlay
        for each in overlay.new_folders():
            os.makedirs(each, exist_ok=True)
        if overlay.holds(folder := os.getcwd()):
            os.chdir(overlay.shown(folder))
        reopened = set()
        for descriptor in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):
                if overlay.holds(place := os.readlink(f"/dev/fd/{descriptor}")):
                    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
                    if flags & _WRITING_FLAGS:
                        real = os.open(overlay.shown(place), flags | os.O_CREAT, 0o666)
                        os.dup2(real, descriptor, inheritable=False)
                        os.close(real)
                        os.lseek(descriptor, 0, os.SEEK_END)
                        reopened.add(descriptor)
        for stream in self._streams:
            if not stream.closed and stream.fileno() in reopened:
                stream.seek(0, os.SEEK_END)  # A buffered file keeps its own count of its place.


def replace_everywhere(calls: Mapping[Any, Callable[..., Any]]) -> None:
    """Replace each function by its call, under every name that a module has for it."""
    by_id = {id(it): _Replacement(it, call) for it, call in calls.items()}
    for supported in _SUPPORT_SETS:  # `shutil` looks here for what a function can do.
        supported.update([by_id[id(each)] for each in supported if id(each) in by_id])
    for name, module in list(sys.modules.items()):
        names = vars(module) if type(module) is type(sys) and name not in ("posix", "_io") else {}
        if not by_id.keys().isdisjoint(map(id, names.values())):
            names.update({key: by_id[id(it)] for key, it in names.items() if id(it) in by_id})
    for method in vars(vars(tempfile)["_TemporaryFileCloser"]).values():
        if defaults := getattr(method, "__defaults__", None):  # They hold `os.unlink`.
            method.__defaults__ = tuple(by_id.get(id(each), each) for each in defaults)


class _Replacement:
    """Stands for a function. It is a class so that, like a builtin, it never binds as a method."""

    def __init__(self, original: Any, call: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original, updated=())
        self._call, self._name = call, f"{original.__module__}:{original.__name__}"

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        return self._call(*arguments, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._name,)
