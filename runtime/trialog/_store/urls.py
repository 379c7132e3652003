"""Tells a bucket's URL from a local path."""

import os
import re
from pathlib import Path, PosixPath
from typing import NoReturn, Self

from trialog._errors import ConfigError, TrialogError

SCHEMES = ("s3", "gs", "az")
_LONGEST_PREFIX = 800
"""Stores allow names of 1,024 bytes, and trialog's own take some of them."""

_SCHEME = re.compile(r"([a-zA-Z][\w+.-]*):/(/?)(.*)", re.DOTALL)


class Url(PosixPath):
    """A place in a bucket. It is a `Path`, so `/`, `name` and `parent` work as for a folder."""

    def __str__(self) -> str:
        return super().__str__().replace(":/", "://", 1)

    def resolve(self, strict: bool = False) -> Self:
        return self

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TrialogError(f"{self} is in a bucket, not on a disk. `trialog copy` gets its files.")

    exists = is_dir = is_file = stat = open = mkdir = touch = iterdir = glob = rglob = _refuse

    @property
    def scheme(self) -> str:
        return self.parts[0].removesuffix(":")

    @property
    def bucket(self) -> str:
        return self.parts[1]

    @property
    def prefix(self) -> str:
        """What the names of its objects begin with."""
        return "".join(f"{each}/" for each in self.parts[2:])


def locate(path: str | os.PathLike[str]) -> Path:
    """A `Url` if `path` names a place in a bucket, or else a plain path.

    One slash after the scheme is enough, since that is what `Path("s3://bucket") / "a"` leaves.
    """
    found = _SCHEME.fullmatch(os.fspath(path))
    if not found or not (found[2] or found[1].lower() in SCHEMES):
        return Path(path)
    scheme, rest = found[1].lower(), found[3]
    if scheme not in SCHEMES:
        raise ConfigError(
            f"trialog cannot use a {scheme:.20}:// URL. Give a folder, or a URL that begins with "
            "s3://, gs:// or az://."
        )
    # These messages leave the URL out, since it may hold a password or a signature.
    if not re.fullmatch(r"\w[\w.-]*", rest.partition("/")[0], re.ASCII) or "?" in rest:
        raise ConfigError(
            f"A bucket's URL has the form {scheme}://BUCKET/PATH, with no user, port or query. "
            "Give the credentials and the endpoint in the provider's environment variables."
        )
    if ".." in rest.split("/") or not rest.isprintable() or len(rest.encode()) > _LONGEST_PREFIX:
        raise ConfigError(
            f"The path in a bucket must be printable text of at most {_LONGEST_PREFIX} bytes, with "
            "no `..` in it. Choose another."
        )
    return Url(f"{scheme}:/{rest}")


def require_local(path: Path) -> None:
    """Refuse a URL for a file that can only be written to a disk."""
    if isinstance(url := locate(path), Url):
        raise ConfigError(f"Only a trial or a journal can be in a bucket. Give a path for {url}.")
