"""Writes the packs of a checkpoint, and links those that the previous checkpoint has already."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from trialog._store.checkpoints import damage
from trialog._store.disk import Disk

Pack = tuple[str, str, list[memoryview]]
"""A file's name, the hash of its content, and that content in pieces."""


class PackWriter:
    """Writes the packs of one worker's checkpoints."""

    def __init__(self) -> None:
        self._intact: dict[str, tuple[int, int, int]] = {}
        """The `_signature` of each pack as of when it was written or checked."""

    def write(
        self, packs: Iterable[Pack], folder: Path, previous: Path | None
    ) -> tuple[dict[str, str], list[str]]:
        """Write or link each pack. The caller syncs the folder.

        Returns their hashes by name, and the names of those that no other rank is seeing to.
        """
        files, written, own = {}, [], []
        for name, digest, pieces in packs:
            files[name] = digest
            folder.mkdir(exist_ok=True)
            # If the file exists, another rank has the same tensors and is seeing to them.
            with contextlib.suppress(FileExistsError):
                if not (previous and self._link(previous / name, folder / name, digest)):
                    with (folder / name).open("xb") as file:
                        file.writelines(pieces)
                    written.append(folder / name)
                own.append(name)
        for path in written:
            with contextlib.closing(Disk().open(path)) as synced:
                synced.sync()
            self._intact[path.name] = _signature(path)
        self._intact = {name: self._intact[name] for name in files if name in self._intact}
        return files, own

    def _link(self, source: Path, target: Path, digest: str) -> bool:
        """Link a pack only if it is intact, so that later checkpoints do not inherit damage."""
        try:
            signature = _signature(source)
            is_known = self._intact.get(source.name) == signature
            if not is_known and damage(Disk(), source.parent, {source.name: digest}):
                return False
            self._intact[source.name] = signature
            target.hardlink_to(source.resolve())
        except FileExistsError:
            raise
        except OSError:
            return False
        return True


def _signature(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
