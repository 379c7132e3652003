"""A recording's `.layout.json`, which says where its config and its included files lie."""

import json
from pathlib import Path, PurePosixPath
from typing import Self

from attrs import frozen

from trialog._store.disk import Disk

LAYOUT_FILE = ".layout.json"


@frozen
class Layout:
    """Where the config's folder and the included files lie, seen from the root of the code."""

    config: str = "."
    included: tuple[str, ...] = ()

    @classmethod
    def decode(cls, data: bytes | None) -> Self:
        """Parse a layout file. Damage gives the default layout: the digest will reveal it."""
        try:
            values = json.loads(data or b"")
            return cls(str(values["config"]), tuple(map(str, values["included"])))
        except (ValueError, LookupError, TypeError, RecursionError):
            return cls()

    @classmethod
    def read(cls, disk: Disk, recording: Path) -> Self:
        """The layout of the recording in that folder."""
        file = recording / LAYOUT_FILE
        return cls.decode(disk.read(file) if disk.exists(file) else None)

    def as_files(self) -> dict[str, bytes]:
        """The layout file by its name. The default layout has no file, just as in format 1."""
        if self == Layout():
            return {}
        values = {"config": self.config, "included": sorted(self.included)}
        return {LAYOUT_FILE: json.dumps(values, indent=1).encode()}

    def folders(self, config_folder: Path) -> list[Path]:
        """The config's folder and each one above it, of which the last is the root."""
        return [config_folder, *config_folder.parents][: len(PurePosixPath(self.config).parts) + 1]


def stored_name(path: str) -> str:
    """The name of an included file in a recording, with `..` and `/` replaced to keep it inside."""
    special = {"/": ".absolute", "//": ".absolute", "..": ".up"}
    return "/".join(special.get(part, part) for part in PurePosixPath(path).parts)
