"""What workers print."""

import codecs
import contextlib
from collections.abc import Iterator
from pathlib import Path


class OutputTail:
    """Follows the workers' log file from where it ends now."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = path.stat().st_size if path.exists() else 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished = ""

    def new_lines(self, *, last: bool = False) -> Iterator[str]:
        """Yield blocks of whole lines. Of a line that is being redrawn, only the latest is held."""
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._offset)
            while data := file.read(1 << 20):
                self._offset += len(data)
                lines, end, rest = (self._unfinished + self._decoder.decode(data)).rpartition("\n")
                self._unfinished = rest[rest.rfind("\r", 0, -1) + 1 :]
                if end:
                    yield lines + end
        if last and self._unfinished:
            yield f"{self._unfinished}\n"
