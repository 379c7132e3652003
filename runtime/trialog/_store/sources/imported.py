"""Which modules some code imports, judged from its text, and which modules are installed."""

import contextlib
import itertools
import os
import pickletools
import re
import sysconfig
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import trialog_wire

OWN_PACKAGES = {
    "trialog": Path(__file__).resolve().parents[2],
    "trialog_wire": Path(trialog_wire.__file__).resolve().parent,
}
"""trialog's own packages. They are never recorded: a trial runs under the trialog that opens it."""

_SITE_FOLDERS = frozenset({"site-packages", "dist-packages"})
_STANDARD_LIBRARY = (Path(os.__file__).parent, Path(sysconfig.get_path("platstdlib")))
_STATEMENT = re.compile(
    r"(?:^|[;:])[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import\b[ \t]*(\([^()]*\)|[^\n;#]*)", re.M
)
_CALL = re.compile(r"""(?:import_module|__import__)\(\s*f?["']\.*([\w.]+)""")
_FIRST_OF_ITEM = re.compile(r"(?:^|[(,\n])\s*([\w.]+)")
_DOTTED = re.compile(r"[\w.]+")


def imported_by(source: bytes) -> Iterator[str]:
    """Yield the dotted names in a file's imports, each of which may be a module.

    It uses patterns, which are far quicker than a parser and cope with syntax errors.
    """
    text = source.decode("utf-8-sig", errors="replace").replace("\\\n", " ")
    for parent, items in _STATEMENT.findall(text):
        for item in _FIRST_OF_ITEM.findall(items):
            yield f"{parent}.{item}".lstrip(".")
        if module := parent.lstrip("."):
            yield module
    yield from _CALL.findall(text)


def reached_from(modules: Iterable[str], files: Mapping[str, bytes]) -> dict[str, bytes]:
    """The files that these modules may import, directly or not, whatever `sys.path` holds."""
    by_module = defaultdict(list)
    for name in files:
        parts = name.removesuffix(".py").removesuffix("/__init__").split("/")
        for start in range(len(parts) if name.endswith(".py") else 0):
            by_module[".".join(parts[start:])].append(name)
    reached: dict[str, bytes] = {}
    waiting = list(modules)
    while waiting:
        for module in itertools.accumulate(waiting.pop().split("."), "{}.{}".format):
            for name in by_module.pop(module, ()):
                if name not in reached:
                    reached[name] = files[name]
                    waiting += imported_by(files[name])
    return reached


def named_in_pickle(pickled: bytes) -> Iterator[str]:
    """The dotted names in a pickle, among which are the modules that it imports."""
    with contextlib.suppress(ValueError):
        for _, argument, _ in pickletools.genops(pickled):
            if isinstance(argument, str) and _DOTTED.fullmatch(argument):
                yield argument


def is_library(path: Path) -> bool:
    """Whether a path lies in the standard library or in a `site-packages` folder."""
    return not _SITE_FOLDERS.isdisjoint(path.parts) or any(
        map(path.is_relative_to, _STANDARD_LIBRARY)
    )
