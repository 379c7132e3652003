"""Draw docs/performance.svg from the file that `run.py --json` saved."""

import argparse
import json
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

from _figures import rounded

_PANELS = {
    ("training", "MLP batch"): "A batch of the MLP",
    ("training", "launch to first batch"): "Launch to first batch",
    ("steps", "step of one batch"): "A step of one batch, trivial model",
    ("trials", "each further trial"): "Each further trial",
    ("recovery", "kill to next batch"): "Kill to next batch",
    ("stall", "blocked by a checkpoint"): "Blocked by a 400 MB checkpoint",
}
_COLUMNS, _PANEL_WIDTH, _LABEL_WIDTH, _BAR_WIDTH, _ROW = 2, 410, 165, 165, 20
# These are mid-tones with no background, so the chart is legible on a white or a dark page.
_INK, _OURS, _THEIRS = "#777c84", "#2f81f7", "#a0a6ae"

Record = dict[str, Any]


def draw(saved: Record) -> str:
    panels = [
        (title, bars) for key, title in _PANELS.items() if (bars := _bars(saved["figures"], *key))
    ]
    if not panels:
        raise SystemExit("The file holds none of the figures that the chart shows.")
    shapes, top = [], 0
    for start in range(0, len(panels), _COLUMNS):
        row = panels[start : start + _COLUMNS]
        for column, (title, bars) in enumerate(row):
            place = f"translate({column * _PANEL_WIDTH} {top})"
            shapes += [f'<g transform="{place}">', *_panel(title, bars), "</g>"]
        top += _ROW * (2 + max(len(bars) for _, bars in row))
    note = "Shorter is better. Bars are medians and lines ranges, on a scale for each panel."
    shapes.append(_text(0, top + 8, note))
    width, height = _COLUMNS * _PANEL_WIDTH, top + 16
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12" fill="{_INK}">'
    )
    return "\n".join([head, "<title>trialog beside its peers</title>", *shapes, "</svg>\n"])


def _bars(figures: list[Record], benchmark: str, what: str) -> list[Record]:
    prefix = f"{what}: "
    bars = [
        figure | {"side": figure["name"].removeprefix(prefix)}
        for figure in figures
        if figure["benchmark"] == benchmark and figure["name"].startswith(prefix)
    ]
    return sorted(bars, key=lambda bar: bar["median"])


def _panel(title: str, bars: list[Record]) -> Iterator[str]:
    scale = _BAR_WIDTH / max(max(bar["samples"]) for bar in bars)
    yield _text(0, 14, title, 'font-size="13" font-weight="bold"')
    for number, bar in enumerate(bars, 1):
        middle = 11 + number * _ROW
        least, most = (_LABEL_WIDTH + scale * max(0, f(bar["samples"])) for f in (min, max))
        colour = _OURS if bar["side"].startswith("trialog") else _THEIRS
        yield _text(_LABEL_WIDTH - 6, middle + 4, bar["side"], 'text-anchor="end"')
        yield (
            f'<rect x="{_LABEL_WIDTH}" y="{middle - 6}" height="12" fill="{colour}" '
            f'width="{max(1, scale * bar["median"]):.1f}"/>'
        )
        yield f'<path d="M{least:.1f} {middle}H{most:.1f}" stroke="{_INK}" stroke-width="1.5"/>'
        yield _text(most + 5, middle + 4, f"{rounded(bar['median'])} {bar['unit']}")


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(words)}</text>'


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path, metavar="FILE")
    default = Path(__file__).resolve().parents[1] / "docs" / "performance.svg"
    parser.add_argument("--output", type=Path, default=default, metavar="SVG")
    arguments = parser.parse_args()
    arguments.output.write_text(draw(json.loads(arguments.figures.read_text())))
