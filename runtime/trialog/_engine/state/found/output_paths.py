"""Has saved paths under a trial's `output/` follow that folder, where it does not stay in place.

A trial in a bucket gets another folder on each machine, and a fork is made in a draft. A path that
was restored as it stood would lead to files that nobody keeps.
"""

from pathlib import Path, PosixPath

_folder = ""
_may_move = False


def begin(folder: Path, *, may_move: bool) -> None:
    """Name this worker's output folder."""
    global _folder, _may_move
    _folder, _may_move = str(folder), may_move


def reference_to(path: str | PosixPath) -> tuple[str, bool, str] | None:
    """What a pickle has in place of a path, or None if the path is saved as it is."""
    if _may_move and (text := str(path)).startswith(_folder):
        rest = text[len(_folder) :]
        return ("output", type(path) is str, rest) if rest[:1] in ("", "/") else None
    return None


def resolved(is_text: bool, rest: str) -> str | Path:
    return _folder + rest if is_text else Path(_folder + rest)


def without_folder(text: str) -> str:
    return text.replace(_folder, "")
