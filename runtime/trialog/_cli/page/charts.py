"""Draws curves as SVG.

The SVG is not escaped, so it gets only numbers. Names go in the page around it.
"""

import io
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import matplotlib
from markupsafe import Markup
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from trialog._inspect.curve import Curve

COLOURS = ("#3b7dd8", "#e8912d", "#2fa37c", "#a263d4", "#d9639b", "#22a7c4", "#a08a2c", "#8d6e63")
GREY = "#9aa3af"
_INK, _ALARM = "#7b8594", "#e5484d"
_LARGEST = 1e100  # matplotlib's tick arithmetic overflows well below the largest float.
_MOST_DOTS = 60
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "trialog",
    "font.size": 9,
    "path.simplify": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.edgecolor": _INK,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": _INK,
    "grid.alpha": 0.2,
    "xtick.color": _INK,
    "ytick.color": _INK,
    "ytick.major.size": 0,
    "ytick.minor.size": 0,
}


class Line(NamedTuple):
    curve: Curve
    colour: str


class Drawing(NamedTuple):
    svg: Markup
    is_logarithmic: bool


def draw(lines: Sequence[Line], batches: int, best: tuple[int, float] | None = None) -> Drawing:
    """Draw one chart from 0 to `batches`, with the first line on top and a ring at `best`."""
    with matplotlib.rc_context():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)  # type: ignore[arg-type]
        figure = Figure(figsize=(5.6, 2.7))
        axes = figure.add_axes((0.105, 0.1, 0.86, 0.85))
        is_logarithmic = _scale(axes, [line.curve for line in lines], batches)
        for line in reversed(lines):
            _plot(axes, line, len(lines))
        if best and math.isfinite(best[1]):
            axes.plot(best[0], _bounded(best[1]), "o", ms=9, mfc="none", mec=COLOURS[2], mew=1.6)
        text = io.StringIO()
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text, format="svg", transparent=True, metadata=metadata)
    svg = text.getvalue()
    return Drawing(Markup(svg[svg.index("<svg") :]), is_logarithmic)


def _scale(axes: Axes, curves: Sequence[Curve], batches: int) -> bool:
    """Set the axes' limits and ticks, and return whether the y axis is logarithmic."""
    axes.set_xlim(-0.015 * max(batches, 1), 1.015 * max(batches, 1))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    finite = [found for curve in curves if (found := [b for b in curve.buckets if b.count])]
    if not finite:
        axes.set_yticks([])
        return False
    low = _bounded(min(bucket.low for each in finite for bucket in each))
    highs = [_bounded(max(bucket.high for bucket in each)) for each in finite]
    is_logarithmic = low > 1 / _LARGEST and max(highs) > 50 * low
    if is_logarithmic:
        axes.set_yscale("log")
        axes.yaxis.set_minor_locator(ticker.NullLocator())
        if max(highs) > (top := 30 * statistics.median_low(highs)):
            axes.set_ylim(low / 1.3, top)  # One trial that blew up must not flatten the others.
    else:
        axes.yaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter("{x:.6g}")
    return is_logarithmic


def _plot(axes: Axes, line: Line, line_count: int) -> None:
    """Draw a curve's mean and range, and mark values that are not finite.

    The more lines the chart has, the fainter each grey one is.
    """
    buckets, colour = line.curve.buckets, line.colour
    places = [(each.first + each.last) / 2 for each in buckets]
    means, lows, highs = (
        [_bounded(getattr(each, name)) if each.count else math.nan for each in buckets]
        for name in ("mean", "low", "high")
    )
    strength = min(max(8 / line_count, 0.04), 0.8) if colour == GREY else 1
    if lows != highs and any(each.count > 1 for each in buckets):
        alpha = 0.3 if line_count == 1 else 0.13 * strength
        axes.fill_between(places, lows, highs, color=colour, alpha=alpha, linewidth=0.7)
    points = sum(each.count for each in buckets)
    marker = "o" if (points <= _MOST_DOTS and colour != GREY) or len(buckets) == 1 else ""
    axes.plot(places, means, color=colour, alpha=strength, lw=1.3, marker=marker, markersize=3)
    if broken := [place for place, each in zip(places, buckets, strict=True) if each.not_finite]:
        axes.plot(
            broken,
            [1] * len(broken),
            "v",
            color=_ALARM,
            markersize=5,
            transform=axes.get_xaxis_transform(),
            clip_on=False,
        )


def _bounded(value: float) -> float:
    return max(-_LARGEST, min(value, _LARGEST))
