"""Keeps trialog from warning of faults that were injected on purpose."""

import contextlib
import logging
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def without_warnings(is_noise: Callable[[logging.LogRecord], bool]) -> Iterator[None]:
    """Drop the records for which `is_noise` is true."""
    logger = logging.getLogger("trialog")
    logger.addFilter(passes := lambda record: not is_noise(record))
    try:
        yield
    finally:
        logger.removeFilter(passes)
