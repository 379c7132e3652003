"""What `os.scandir` gives for a folder that lies partly in the scratch copy."""

import contextlib
import os
import stat
from collections.abc import Callable, Iterator
from typing import Self


class Entry:
    """Stands for an `os.DirEntry`, which Python cannot make."""

    def __init__(self, name: str, path: str, dir_fd: int | None) -> None:
        self.name, self.path, self._dir_fd = name, path, dir_fd

    def __fspath__(self) -> str:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, dir_fd=self._dir_fd, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISREG, follow_symlinks)

    def is_symlink(self) -> bool:
        return self._is(stat.S_ISLNK, False)

    def is_junction(self) -> bool:
        return False

    def _is(self, test: Callable[[int], bool], follow_symlinks: bool) -> bool:
        with contextlib.suppress(OSError):
            return test(self.stat(follow_symlinks=follow_symlinks).st_mode)
        return False


class Entries(contextlib.AbstractContextManager["Entries"]):
    """Stands for the iterator of `os.scandir`."""

    def __init__(self, entries: Iterator[Entry]) -> None:
        self._entries = entries

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Entry:
        return next(self._entries)

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
