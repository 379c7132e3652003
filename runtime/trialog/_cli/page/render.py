"""Renders summaries of trials as one HTML page."""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jinja2
from markupsafe import Markup

from trialog._cli.event_text import describe_transition
from trialog._cli.page.charts import COLOURS, GREY, Drawing, Line, draw
from trialog._cli.status import best_first, varying_keys
from trialog._cli.text import brief, counted, escape_controls, local_time, number
from trialog._core.config.parsing import unparse
from trialog._inspect.summary import MOST_CURVES, TrialSummary
from trialog._inspect.timeline import marker_of
from trialog._store.folder import Folder

_MOST_POINTS = 600
_FEWEST_POINTS = 16
_POINTS_OF_A_SWEEP = 6000
_POINTS_OF_AN_OVERLAY = 120
_MOST_SWEEP_CURVES = 3
_MOST_COLUMNS = 6
_MOST_CONFIG_ROWS = 300


class Entry(NamedTuple):
    """One trial on the page. `config` is flat, with dotted keys."""

    label: str
    colour: str
    summary: TrialSummary
    config: dict[str, object]


class Chart(NamedTuple):
    kind: str
    name: str
    drawing: Drawing
    lines: list[Line]


def detail_for(trials: int) -> int:
    """The most points that each curve may have on a page with this many trials."""
    return max(_FEWEST_POINTS, min(_MOST_POINTS, _POINTS_OF_A_SWEEP // trials))


def render(summaries: Sequence[TrialSummary]) -> str:
    """The page's HTML, with the best trial first."""
    ranked = sorted(summaries, key=lambda each: best_first(each.state))
    parents = [each.folder.path.parent for each in ranked]
    top = os.path.commonpath(parents) if len({it.parts[:1] for it in parents}) == 1 else None
    colours = itertools.chain(COLOURS, itertools.repeat(GREY))
    entries = [
        Entry(_label(each.folder, top), colour, each, dict(_rows(unparse(each.state.settings))))
        for each, colour in zip(ranked, colours, strict=False)
    ]
    timelines = [each.timeline for each in ranked]
    start = min(each.start for each in timelines)
    varied = varying_keys([each.config for each in entries])
    files = resources.files(__package__)
    template = _environment().from_string((files / "report.html.jinja").read_text("utf-8"))
    return template.render(
        title=entries[0].label if len(entries) == 1 else Path(top or "").name or "Sweep",
        entries=entries,
        style=Markup((files / "report.css").read_text("utf-8")),
        charts=list(_charts(entries)),
        has_more_metrics=any(each.training.has_more or each.validation.has_more for each in ranked),
        start=start,
        length=max(max(each.end for each in timelines) - start, 1e-6),
        seconds={
            name: sum(each.seconds[name] for each in timelines) for name in timelines[0].seconds
        },
        counts={name: sum(each.counts[name] for each in timelines) for name in timelines[0].counts},
        varied=varied,
        columns=[key for key in varied if key.startswith("hyperparameters.")][:_MOST_COLUMNS],
        metrics={each.state.settings.searcher.metric for each in ranked} - {None},
        most_config_rows=_MOST_CONFIG_ROWS,
    )


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: escape_controls(value) if type(value) is str else value,
    )
    environment.filters |= {
        "brief": brief,
        "counted": counted,
        "duration": _duration,
        "grouped": "{:,}".format,
        "local_time": local_time,
        "marker": marker_of,
        "number": number,
        "described": lambda transition: f"{describe_transition(*transition) or '':.600}",
    }
    return environment


def _label(folder: Folder, top: str | None) -> str:
    return os.path.relpath(folder.path, top) if top else str(folder.path)


def _rows(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in section.items():
        if isinstance(value, dict) and value:
            yield from _rows(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", _as_yaml(value)


def _as_yaml(value: object) -> object:
    """Spell None and booleans as YAML does."""
    if value is None:
        return "null"
    return str(value).lower() if isinstance(value, bool) else value


def _charts(entries: Sequence[Entry]) -> Iterator[Chart]:
    """Yield the page's charts, with those of the loss and the searcher's metric first."""
    state, is_sweep = entries[0].summary.state, len(entries) > 1
    batches = max(each.summary.state.steps_completed for each in entries)
    metric = state.settings.searcher.metric
    most = _MOST_SWEEP_CURVES if is_sweep else MOST_CURVES + 1
    training = _names(entries, "training", "loss")[:most]
    validation = _names(entries, "validation", metric)[:most]
    for kind, name in (*training[:1], *validation[:1], *training[1:], *validation[1:]):
        lines = [
            Line(curve, each.colour)
            for each in entries
            if (curve := getattr(each.summary, kind).by_name.get(name))
        ]
        if is_sweep and kind == "training":  # Noisy lines would hide one another.
            for line in lines:
                line.curve.widen(1 << (batches // _POINTS_OF_AN_OVERLAY).bit_length())
        best = None
        if (kind, name) == ("validation", metric) and state.best and state.best.metric is not None:
            best = state.best.steps_completed, state.best.metric
        yield Chart(kind, name, draw(lines, batches, best), lines)


def _names(
    entries: Sequence[Entry], kind: Literal["training", "validation"], main: str | None
) -> list[tuple[str, str]]:
    """The kind and name of each metric of this kind, with the one called `main` first."""
    names = dict.fromkeys(name for each in entries for name in getattr(each.summary, kind).by_name)
    return [(kind, name) for name in sorted(names, key=lambda name: name != main)]


def _duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds * 1000:.0f} ms" if 0 < seconds < 1 else f"{seconds:.3g} s"
    for large, size, small, part in (("d", 86400, "h", 3600), ("h", 3600, "min", 60)):
        if seconds >= size:
            return f"{seconds // size:.0f} {large} {seconds % size // part:.0f} {small}"
    return f"{seconds // 60:.0f} min {seconds % 60 // 1:.0f} s"
