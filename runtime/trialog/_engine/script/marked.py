"""What `batches` and `epochs` return in a trial."""

from collections.abc import Callable, Iterator
from typing import Any


class Marked:
    """Opens a loop when it is iterated. Other uses go to the iterable, which may be a bar."""

    def __init__(self, iterable: Any, begin: Callable[[], Iterator[Any]]) -> None:
        self._iterable, self._begin = iterable, begin

    def __iter__(self) -> Iterator[Any]:
        return self._begin()

    def __next__(self) -> Any:
        return self._begin()  # This refuses the call.

    def __len__(self) -> int:
        return len(self._iterable)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterable, name)
