"""Reads a trial's config from a YAML or JSON file, or from a dict."""

import contextlib
import json
import logging
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import attrs
from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.events import AliasEvent
from ruamel.yaml.nodes import ScalarNode

from trialog._core.config.parsing import override, parse, to_plain, unparse
from trialog._core.config.settings import Recovery, Settings, is_script
from trialog._errors import ConfigError
from trialog_wire.values import MAX_DEPTH, MAX_ITEMS

MAX_FILE_BYTES = 1 << 20
_LONG_TEXT = 10_000
"""YAML that is longer than this has its values counted by `refuse_too_many` before it is parsed."""

_log = logging.getLogger("trialog")

StrPath = str | os.PathLike[str]


@attrs.frozen(kw_only=True)
class Config(Settings):
    """The checked settings of one trial. Make one with `load` or `from_dict`."""

    root: Path
    """The config's folder, which is also the worker's working folder."""
    _pickled_class: bytes | None = attrs.field(default=None, repr=False, eq=False)
    _sets_interval: bool = attrs.field(default=False, repr=False, eq=False)

    @classmethod
    def load(cls, path: StrPath, overrides: Mapping[str, Any] | None = None) -> Self:
        """Read and check a config from a YAML or JSON file, or make one for a `.py` script.

        `overrides` maps dotted keys, such as `"searcher.max_length"`, to values, and is applied
        before any check. `name` defaults to the file's name without its suffix. Raises
        `ConfigError` if the file cannot be read or the config is not valid.
        """
        path = Path(path)
        values = _read(path)
        if values.get("name") is None:
            values["name"] = path.stem
        try:
            return cls.from_dict(values, root=path.parent, overrides=overrides)
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from None

    @classmethod
    def from_dict(
        cls,
        values: Mapping[str, Any],
        root: StrPath | None = None,
        overrides: Mapping[str, Any] | None = None,
    ) -> Self:
        """Check a config that is given as a dict. Its `entrypoint` may be the trial class itself.

        `root` stands for the config's folder, and defaults to the working folder. `overrides` is as
        in `load`. Raises `ConfigError` if the config is not valid.
        """
        if not isinstance(values, Mapping):
            raise ConfigError(f"A config must be a dict, not {type(values).__name__}.")
        folder = Path(root or ".").resolve()
        values, overrides, pickled = dict(values), _copy_overrides(overrides), None
        entrypoint = overrides.pop("entrypoint", values.get("entrypoint"))
        if isinstance(entrypoint, type):
            entrypoint, pickled = _describe_class(entrypoint, folder)
        values["entrypoint"] = entrypoint
        for dotted in overrides:
            values = _without_unstorable(values, str(dotted).split("."))
        values = override(values, overrides)
        settings, ignored = parse(values)
        if ignored:
            _log.warning("Ignoring keys that only a cluster uses: %s.", ", ".join(ignored))
        return cls(
            **attrs.asdict(settings, recurse=False),
            root=folder,
            pickled_class=pickled,
            sets_interval=(values.get("recovery") or {}).get("checkpoint_interval") is not None,
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the config as a dict of plain values, with every default filled in."""
        return unparse(self)


ConfigLike = Config | Mapping[str, Any] | StrPath


def pickled_class(config: Config) -> bytes | None:
    """The pickled trial class, if no worker could import it. A function, to keep it private."""
    return config._pickled_class


def sets_interval(config: Config) -> bool:
    """Whether `recovery.checkpoint_interval` was given a value, and is not just the default."""
    return config._sets_interval


def as_config(config: ConfigLike, overrides: Mapping[str, Any] | None = None) -> Config:
    """Apply `overrides` to a file, a dict or a `Config`, and only then check the result."""
    if isinstance(config, str | os.PathLike):
        return Config.load(config, overrides)
    if not isinstance(config, Config):
        return Config.from_dict(config, overrides=overrides)
    if not (overrides := _copy_overrides(overrides)):
        return config
    changed = Config.from_dict(unchecked_values(config), config.root, overrides)
    if changed._pickled_class is None and changed.entrypoint == config.entrypoint:
        return attrs.evolve(changed, pickled_class=config._pickled_class)
    return changed


def unchecked_values(config: ConfigLike) -> Mapping[str, Any]:
    """The values that a file or a dict holds, or those that would make a `Config` again."""
    if isinstance(config, str | os.PathLike):
        return _read(Path(config))
    if not isinstance(config, Config):
        return config
    values = config.to_dict()
    is_default = config.recovery.checkpoint_interval == Recovery().checkpoint_interval
    if is_default and not config._sets_interval:
        del values["recovery"]["checkpoint_interval"]
    return values


def refuse_too_many(texts: Sequence[bytes | str], source: str) -> None:
    """Raise `ConfigError` if these YAML texts together pass the limit on values.

    ruamel.yaml takes seconds to read that far, and libyaml counts them 50 times as fast. libyaml
    follows YAML 1.1, so it only counts, and what it cannot read is left for ruamel.yaml to judge.
    """
    if sum(map(len, texts)) > _LONG_TEXT and sum(map(_count_values, texts)) > MAX_ITEMS:
        raise _too_many(source)


def _copy_overrides(overrides: object) -> dict[str, Any]:
    if overrides and not isinstance(overrides, Mapping):
        raise ConfigError(f"overrides is {overrides!r:.60}. Give a dict of dotted keys.")
    return dict(overrides) if isinstance(overrides, Mapping) else {}


def _without_unstorable(values: Any, keys: Sequence[str]) -> Any:
    """Replace the value that `keys` lead to with None, if that value cannot be stored.

    An override is about to replace the value, so it must not cause an error first.
    """
    if not keys:
        try:
            to_plain({"": values})
        except ConfigError:
            return None
    elif isinstance(values, Mapping) and keys[0] in values:
        inner = _without_unstorable(values[keys[0]], keys[1:])
        if inner is not values[keys[0]]:
            return {**values, keys[0]: inner}
    return values


def _describe_class(trial_class: type, root: Path) -> tuple[str, bytes | None]:
    """Return the entrypoint that names a class, and its pickle if no worker could import it."""
    module, name = trial_class.__module__, trial_class.__qualname__
    file = getattr(sys.modules.get(module), "__file__", None)
    if module == "__main__" or "<locals>" in name or file is None:
        import cloudpickle

        # The class is pickled by value, so that a worker need not run the script that defined it.
        try:
            return f"{module}:{name}", cloudpickle.dumps(trial_class)
        except Exception as error:
            raise ConfigError(
                f"The class {name} cannot be sent to a worker: {error}. Move what it uses from "
                "the script's globals into its methods, or define it in a module."
            ) from None
    if "." in module or Path(file).name != f"{module}.py":
        return f"{module}:{name}", None
    path = Path(file).resolve()
    return f"{path.relative_to(root) if path.is_relative_to(root) else path}:{name}", None


def _of_script(path: Path) -> dict[str, Any]:
    """The config that runs a script as `python` would, in the working folder."""
    if not path.is_file():
        raise ConfigError(f"There is no script {path}. Correct its path.")
    return {"entrypoint": path.name, "workdir": os.path.relpath(Path.cwd(), path.parent.resolve())}


def _read(path: Path) -> dict[str, Any]:
    if is_script(path.name):
        return _of_script(path)
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read the config {path}: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"{path} is over 1 MiB. Keep data of that size in a file of its own.")
    values = (_parse_json if path.suffix.lower() == ".json" else parse_value)(data, str(path))
    if not isinstance(values, dict):
        found = "is empty" if values is None else "is not a mapping of keys to values"
        raise ConfigError(f"{path} {found}. A config needs entrypoint and searcher.max_length.")
    return values


def _parse_json(data: bytes, source: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in pairs:
            if key in values:
                raise ValueError(f"the key {key!r:.60} is given twice; keep one")
            values[key] = value
        return values

    try:
        return json.loads(data, object_pairs_hook=unique) if data.strip() else None
    except ValueError as error:
        raise ConfigError(f"{source} is not valid JSON: {error}.") from None
    except RecursionError:
        raise _too_deep(source) from None


class _Constructor(SafeConstructor):
    """Keeps `2024-01-31` and `=` as text, since YAML 1.2 has no dates and no default key."""


for _tag in ("timestamp", "value"):
    _Constructor.add_constructor(f"tag:yaml.org,2002:{_tag}", SafeConstructor.construct_yaml_str)


def _count_values(text: bytes | str) -> int:
    """Count values as `_Composer` does, until the YAML has a mistake or passes a limit."""
    import yaml

    count, sizes = 0, dict[str | None, int]()
    unfinished: list[tuple[str | None, int]] = []
    with contextlib.suppress(yaml.YAMLError, UnicodeError):
        for event in yaml.parse(text, yaml.CBaseLoader):
            if isinstance(event, yaml.ScalarEvent):
                count += 1
                sizes[event.anchor] = 1
            elif isinstance(event, yaml.AliasEvent):
                count += sizes.get(event.anchor, 0)
            elif isinstance(event, yaml.CollectionStartEvent):
                unfinished.append((event.anchor, count))
                count += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, before = unfinished.pop()
                sizes[anchor] = count - before
            if count > MAX_ITEMS or len(unfinished) > MAX_DEPTH:
                break
    return count


class _TooManyNodes(Exception):
    pass


class _Composer(Composer):
    """Counts values with aliases expanded, and stops reading as soon as a limit is passed."""

    def __init__(self, loader: YAML) -> None:
        super().__init__(loader)
        self.warn_double_anchors = False
        self._nesting = 0
        self._count = 0
        self._sizes: dict[int, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self._nesting > MAX_DEPTH:
            raise RecursionError
        before, is_alias = self._count, self.parser.check_event(AliasEvent)
        self._nesting += 1
        node = super().compose_node(parent, index)
        self._nesting -= 1
        if is_alias and id(node) not in self._sizes:  # The alias is inside its own anchor.
            raise RecursionError
        self._count += self._sizes[id(node)] if is_alias else 1
        self._sizes[id(node)] = self._count - before
        if self._count > MAX_ITEMS:
            raise _TooManyNodes
        return node

    def compose_mapping_node(self, anchor: Any) -> Any:
        # ruamel.yaml does not check for duplicate keys in a mapping that merges another with `<<`.
        node, seen = super().compose_mapping_node(anchor), set()
        for key in (key for key, _ in node.value if isinstance(key, ScalarNode)):
            if (key.tag, key.value) in seen:
                problem = f"the key {key.value!r:.60} is given twice"
                raise DuplicateKeyError(problem=problem, problem_mark=key.start_mark)
            seen.add((key.tag, key.value))
        return node


def parse_value(data: bytes | str, source: str) -> Any:
    """Parse YAML, a whole config or one value of it. `source` names it in errors."""
    refuse_too_many([data], source)
    yaml = YAML(typ="safe", pure=True)
    yaml.Composer = _Composer  # type: ignore[assignment]
    yaml.Constructor = _Constructor
    try:
        return yaml.load(data)
    except DuplicateKeyError as error:
        raise ConfigError(f"{source}{_line(error)}: {error.problem:.200}. Keep one.") from None
    except MarkedYAMLError as error:
        cause = ", ".join(filter(None, (error.context, error.problem)))
        if error.context_mark:
            cause += f" (from line {error.context_mark.line + 1} on)"
        raise ConfigError(f"{source}{_line(error)}: {cause:.200}. Correct the YAML.") from None
    except (YAMLError, ValueError, TypeError, LookupError, OverflowError, AssertionError) as error:
        cause = str(error).partition("\n")[0]
        raise ConfigError(f"{source} is not valid YAML in UTF-8: {cause:.200}.") from None
    except RecursionError:
        raise _too_deep(source) from None
    except _TooManyNodes:
        raise _too_many(source) from None


def _line(error: MarkedYAMLError) -> str:
    return f", line {error.problem_mark.line + 1}" if error.problem_mark else ""


def _too_many(source: str) -> ConfigError:
    return ConfigError(
        f"{source} holds over {MAX_ITEMS:,} values once its aliases are expanded. "
        "Keep data of that size in a file of its own."
    )


def _too_deep(source: str) -> ConfigError:
    return ConfigError(f"{source} nests over {MAX_DEPTH} levels deep. Flatten it.")
