"""Formats and prints output. Control characters from a user or a log are always escaped."""

import datetime
import functools
import json
import math
import re
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import attrs

if TYPE_CHECKING:
    from rich.console import Console

    from trialog._core.progress import Progress

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_MOST_METRICS = 6


def escape_controls(text: str) -> str:
    """Escape what a terminal would act on or could not encode, except newlines and tabs."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: object) -> str:
    return escape_controls(str(text)).replace("\n", "\\n").replace("\t", "\\t")


@functools.cache
def console() -> "Console":
    """The console for stderr. rich is imported only when this is first called."""
    from rich.console import Console

    return Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def say(message: str, style: str | None = None) -> None:
    """Print a message to stderr."""
    console().print(escape_controls(message), style=style)


def show(line: str) -> None:
    """Print a result to stdout."""
    sys.stdout.write(f"{escape_controls(line)}\n")


def show_json(value: object) -> None:
    sys.stdout.write(json_text(value) + "\n")


def json_text(value: object) -> str:
    return json.dumps(jsonable(value), allow_nan=False, default=str)


def jsonable(value: Any) -> Any:
    """Convert attrs instances to dicts, and floats that are not finite to strings, at any depth."""
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if attrs.has(value.__class__):
        value = attrs.asdict(value, recurse=False)
    if isinstance(value, Mapping):
        return {key: jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    return value


def number(value: object) -> str:
    """A float to five significant digits, or any other value cut to 40 characters."""
    return f"{value:.5g}" if isinstance(value, float) else f"{one_line(value):.40}"


def counted(count: int, noun: str = "batch") -> str:
    """A count with its noun, such as `1 batch` or `2 batches`."""
    return f"{count} {noun}" + ("" if count == 1 else "es" if noun.endswith("ch") else "s")


def duration(seconds: float) -> str:
    if not 60 <= seconds < math.inf:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def pace(progress: "Progress") -> str:
    """A trial's rate and the time that it has left, as far as those are known."""
    if progress.rate is None:
        return ""
    left = "" if progress.seconds_left is None else f", {duration(progress.seconds_left)} left"
    return f"{progress.rate:.{1 if progress.rate >= 1 else 3}f}/s{left}"


def local_time(seconds: float) -> str:
    try:
        return f"{datetime.datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M:%S}"
    except (ValueError, OverflowError, OSError):
        return "????-??-?? ??:??:??"


def brief(value: object) -> str:
    """A config value or a metric with all its digits, on one line of up to 200 characters."""
    return f"{one_line(value if isinstance(value, str) and value else repr(value)):.200}"


def metrics_line(metrics: Mapping[str, object], most: int | None = _MOST_METRICS) -> str:
    pairs = [f"{one_line(name)}={number(value)}" for name, value in metrics.items()]
    return " ".join(pairs[:most]) + (" ..." if most and len(pairs) > most else "")
