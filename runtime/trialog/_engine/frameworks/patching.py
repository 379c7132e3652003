"""Changes a library as the script imports it, and notes the names that its version lacks."""

import contextlib
import functools
import importlib
import importlib.util
import operator
import sys
from collections.abc import Callable, Iterator
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from typing import Any


class _Watcher(MetaPathFinder):
    def __init__(self, name: str, then: Callable[[Any], object]) -> None:
        self._name, self._then, self._is_finding = name, then, False

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        if name != self._name or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec and spec.loader:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                if module.__name__ == name:  # One loader may serve several modules.
                    self._then(module)

            loader.exec_module = execute_and_patch
        return spec


def when_imported(name: str, then: Callable[[Any], object]) -> None:
    """Call `then` with a module once it has been imported. This does not import it."""
    if name in sys.modules:
        then(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watcher(name, then))


class Patches:
    """The changes to one package. `missing` has each name that was needed and is not there."""

    def __init__(self, package: str) -> None:
        self.package = package
        self.missing: list[str] = []

    def find(self, name: str) -> Any:
        """The object at `module:attributes` within the package, or None."""
        module, _, attributes = name.partition(":")
        try:
            found = importlib.import_module(f"{self.package}.{module}".rstrip("."))
            return operator.attrgetter(attributes)(found) if attributes else found
        except (ImportError, AttributeError):
            self.missing.append(attributes or module)
            return None

    def wrap(self, name: str, wrapper: Callable[..., Any]) -> None:
        """Have `wrapper` called in place of a method, with that method and then its arguments."""
        owner, _, method = name.rpartition(".")
        if self.find(name):
            wrap(self.find(owner), method, wrapper)

    def require(self, obj: object, attributes: str) -> None:
        """Note which of these attributes an object of the library's lacks."""
        for each in attributes.split():
            try:
                operator.attrgetter(each)(obj)
            except AttributeError:
                self.missing.append(f"{type(obj).__name__}.{each}")


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def replacement(*arguments: Any, **options: Any) -> Any:
        return wrapper(original, *arguments, **options)

    setattr(owner, name, replacement)


@contextlib.contextmanager
def wrapped(obj: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """As `wrap`, for a method of one object and the length of a block."""
    own = {key: each for key, each in vars(obj).items() if key == name}
    wrap(obj, name, wrapper)
    try:
        yield
    finally:
        del vars(obj)[name]
        vars(obj).update(own)
