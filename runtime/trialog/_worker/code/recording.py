"""Maps the paths that a trial's files came from to the recorded copies of those files."""

import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from trialog._errors import ConfigError
from trialog._store.code import ENTRYPOINT_FILE, SPECIAL_FILES, read_recorded
from trialog._store.disk import Disk
from trialog._store.sources.layout import stored_name


class Recording:
    """Tells which recorded file a path stands for, however the path is spelled.

    `location` is the part of the entrypoint before the colon, and `stored` the recording's folder.
    """

    def __init__(self, location: str, config_folder: Path, stored: Path) -> None:
        code = read_recorded(Disk(), stored)
        if code.digest != stored.name:
            raise ConfigError(
                f"The recorded code in {stored} was changed or lost. Put it back; or, to run the "
                "code that is beside the config now, remove that folder and use --current-code."
            )
        self.location = location
        self.config_folder = config_folder
        self.stored = stored
        self.files = code.files
        self.layout = code.layout
        self.folders = self._folders_to_root()
        self.root = self.folders[-1]
        self.included = {stored_name(each): self._locate(each) for each in self.layout.included}
        """Where each included file came from, by its recorded name."""
        self._names = self._names_by_path()
        self._file_names = {os.path.basename(path) for path in self._names}  # noqa: PTH119
        parents = {Path(path).parent for path in self._names if path.endswith(".py")}
        self._source_folders = {str(each) for p in parents for each in (p, *p.parents)}

    def name_of(self, path: str | os.PathLike[str]) -> str | None:
        """The name of the recorded file that stands for `path`, if one does."""
        if os.path.basename(path) not in self._file_names:  # noqa: PTH119
            return None
        folder, file = os.path.split(absolute(path))
        return self._names.get(f"{folder}/{file}") or self._names.get(f"{_real(folder)}/{file}")

    def has_source_in(self, folder: str) -> bool:
        """Whether a source file is recorded at any depth under an absolute path."""
        return folder in self._source_folders or _real(folder) in self._source_folders

    def entrypoint_file(self) -> Path:
        """The original path of the recorded file that the entrypoint names."""
        location = Path(self.location)
        places = [folder / location for folder in self.folders]
        if location.is_absolute():  # The project may have moved since the path was written.
            places += [self.root.joinpath(*location.parts[n:]) for n in range(len(location.parts))]
        for place in places:
            if self.name_of(place):
                return Path(absolute(place))
        raise ConfigError(
            f"The recorded code has no {location}. Correct the entrypoint, or use --current-code."
        )

    def _folders_to_root(self) -> list[Path]:
        """The config's folder and each one above it, up to the root of the code.

        If the config has moved within its project, the root is the folder under which the most
        recorded files still exist.
        """
        usual = self.layout.folders(self.config_folder)
        if usual[-1] / self.layout.config == self.config_folder:
            return usual
        above = [self.config_folder, *self.config_folder.parents]

        def files_under(folders: list[Path]) -> int:
            return sum(os.path.lexists(folders[-1] / name) for name in self.files)

        return max([usual, *(above[: n + 1] for n in range(len(above)))], key=files_under)

    def is_namespace(self, folder: Path) -> bool:
        """Whether an import could lead from a folder to a recorded source file under it."""
        under = (Path(path) for path in self._names if path.startswith(f"{folder}/"))
        ways = (path.relative_to(folder).with_suffix("") for path in under if path.suffix == ".py")
        return any(re.fullmatch(r"[\w/]+", str(way)) for way in ways)

    def shadowing_files(self) -> Iterator[tuple[str, str]]:
        """The path and name of each file that moved with the config onto another recorded one."""
        for name in self._beside_config():
            place = self._locate(name)
            other = os.path.relpath(place, self.root)
            if self.files.get(other, self.files[name]) != self.files[name]:
                yield place, name

    def _beside_config(self) -> list[str]:
        return [name for name in self.files if name.startswith(f"{self.layout.config}/")]

    def _locate(self, path: str) -> str:
        """The absolute path that a recorded path has today.

        A path under the config's folder follows that folder, which may have been renamed or moved.
        """
        if not Path(path).is_absolute() and Path(path).is_relative_to(self.layout.config):
            return absolute(self.config_folder / Path(path).relative_to(self.layout.config))
        return absolute(self.root / path)

    def _names_by_path(self) -> dict[str, str]:
        plain = [name for name in self.files if name not in SPECIAL_FILES]
        # Paths in the stored copy count too: the trial works there if the config's folder is gone.
        names = {f"{top}/{name}": name for top in (self.stored, self.root) for name in plain}
        if self.root / self.layout.config != self.config_folder:
            names |= {self._locate(name): name for name in plain}
            names |= {self._locate(name): name for name in self._beside_config()}
        names |= {place: name for name, place in self.included.items()}
        if ENTRYPOINT_FILE in self.files:
            names[absolute(self.config_folder / self.location)] = ENTRYPOINT_FILE
        behind_links = {os.path.realpath(place): name for name, place in self.included.items()}
        for path, name in names.items():
            folder, file = os.path.split(path)
            behind_links[f"{_real(folder)}/{file}"] = name
        return behind_links | names


def absolute(path: str | os.PathLike[str]) -> str:
    """The absolute path, without `..`. Links are not resolved, since they may no longer exist."""
    try:
        return os.path.abspath(path)  # noqa: PTH100
    except FileNotFoundError:  # The working folder has been removed.
        return os.path.normpath(path)


@functools.lru_cache(maxsize=4096)
def _real(folder: str) -> str:
    return os.path.realpath(folder) if os.path.isabs(folder) else folder  # noqa: PTH117
