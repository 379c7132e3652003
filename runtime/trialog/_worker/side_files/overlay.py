"""A view of the file system in which all changes go to a scratch folder.

The copy of a path lies under `files/`, and `removed/` has a marker for each path that was removed.
All of it is on disk, so that forked processes and later workers see the same.
"""

import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import xxhash

_CACHES = ("XDG_CACHE_HOME", "HF_HOME", "TORCH_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
_MOST_LINKS = 40


class Overlay:
    """Maps the user's absolute paths, here called real, to the places that stand for them."""

    def __init__(
        self, scratch: Path, left_alone: Iterable[Path], output: Path | None = None
    ) -> None:
        """`output` is covered even if it lies in a cache, as that of a trial in a bucket does."""
        self._covered = (f"{os.path.realpath(output)}/",) if output else ()
        self._files, self._removed = (f"{scratch.resolve()}/{it}" for it in ("files", "removed"))
        self._left_alone: tuple[str, ...] = (
            f"{os.path.realpath(tempfile.gettempdir())}/torchinductor_",
        )
        for each in (str(scratch), *map(str, left_alone), *cache_folders()):
            self.leave_alone(each)

    def leave_alone(self, path: str) -> None:
        self._left_alone += (f"{os.path.realpath(path)}/",)

    def holds(self, place: str) -> bool:
        return f"{place}/".startswith(f"{self._files}/")

    def shown(self, place: str) -> str:
        """The real path that a place in the scratch folder stands for. Any other stays as it is."""
        return place.removeprefix(self._files) or "/" if self.holds(place) else place

    def real(self, path: Any, dir_fd: int | None = None, *, follows: bool = False) -> str | None:
        """The real path for an argument, or None if that is no path or is to be left alone."""
        if not isinstance(path, str | bytes | os.PathLike) or not os.fspath(path):
            return None
        base = os.getcwd() if dir_fd is None else os.readlink(f"/proc/self/fd/{dir_fd}")
        whole = os.path.join(self.shown(base), self.shown(os.fsdecode(path)))
        real = self._resolved(whole, follows=follows)
        is_left_alone = f"{real}/".startswith(self._left_alone)
        return None if is_left_alone and not f"{real}/".startswith(self._covered) else real

    def _resolved(self, path: str, *, follows: bool) -> str | None:
        """As `realpath`, with the links that the script sees. `follows` is for the last name."""
        real, names, links = "/", path.rstrip("/").split("/")[::-1], 0
        while names:
            real = os.path.normpath(os.path.join(real, names.pop()))
            if real in ("/proc", "/sys", "/dev/fd"):
                return None
            is_followed = (names or follows) and links < _MOST_LINKS
            if is_followed and os.path.islink(link := self.to_read(real)):
                target, links = self.shown(os.readlink(link)), links + 1
                real = "/" if os.path.isabs(target) else os.path.dirname(real)
                names += target.split("/")[::-1]
        return real

    def new_folders(self) -> list[str]:
        """The real paths of the folders that the script has made."""
        made = (self.shown(folder) for folder, _, _ in os.walk(self._files))
        return [each for each in made if not os.path.lexists(each)]

    def to_read(self, real: str) -> str:
        """The place of a path: its copy if it has one or was removed, or else itself."""
        copy = self._files + real
        is_removed = os.path.isdir(self._removed) and any(
            os.path.exists(self._marker(str(each))) for each in (real, *Path(real).parents)
        )
        return copy if is_removed or os.path.lexists(copy) else real

    def to_replace(self, real: str) -> str:
        """The place for a new file. Its folder is there only if the script sees that folder."""
        if os.path.exists(real) and not (os.path.isfile(real) or os.path.isdir(real)):
            return real  # A pipe or a device holds nothing to protect.
        if os.path.isdir(self.to_read(os.path.dirname(real))):
            os.makedirs(self._files + os.path.dirname(real), exist_ok=True)
        return self._files + real

    def to_change(self, real: str) -> str:
        """As `to_replace`, with a copy there of what the path holds now."""
        source, copy = self.to_read(real), self.to_replace(real)
        if source != copy and os.path.isdir(source) and not os.path.islink(source):
            os.makedirs(copy, exist_ok=True)
        elif source != copy and os.path.lexists(source):
            shutil.copy2(source, copy, follow_symlinks=False)
        return copy

    def to_move(self, real: str) -> str:
        """As `to_change`, with all that lies under a folder."""
        copy = self.to_change(real)
        for name in self.names(real) if os.path.isdir(copy) and not os.path.islink(copy) else ():
            self.to_move(os.path.join(real, name))
        return copy

    def names(self, real: str) -> list[str]:
        """What a folder holds. Raises `OSError` as `os.listdir` does."""
        names = {
            *os.listdir(self.to_read(real)),
            *(os.listdir(real) if os.path.isdir(real) else ()),
        }
        return sorted(it for it in names if os.path.lexists(self.to_read(os.path.join(real, it))))

    def remove(self, real: str, *, is_folder: bool) -> None:
        """Remove a file or an empty folder. Raises `OSError` as `os.remove` and `os.rmdir` do."""
        if stat.S_ISDIR(os.lstat(self.to_read(real)).st_mode) != is_folder:
            raise error_for(errno.ENOTDIR if is_folder else errno.EISDIR, real)
        if is_folder and self.names(real):
            raise error_for(errno.ENOTEMPTY, real)
        if os.path.lexists(copy := self._files + real):
            (os.rmdir if is_folder else os.remove)(copy)
        self.hide(real)

    def hide(self, real: str) -> None:
        """Keep the script from seeing what the user has at a path."""
        if os.path.lexists(real):
            os.makedirs(self._files + os.path.dirname(real), exist_ok=True)
            os.makedirs(self._marker(real), exist_ok=True)

    def _marker(self, real: str) -> str:
        return f"{self._removed}/{xxhash.xxh3_64_hexdigest(os.fsencode(real))}"


def cache_folders() -> list[str]:
    """The caches of compilers and downloaders, which use them from compiled code too."""
    usual = [os.path.expanduser(f"~/{name}") for name in (".cache", ".triton")]
    return [*usual, *filter(None, map(os.getenv, _CACHES))]


def error_for(code: int, path: object) -> OSError:
    return OSError(code, os.strerror(code), path)
