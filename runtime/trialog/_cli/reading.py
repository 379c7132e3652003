"""`trialog log` and `trialog metrics`."""

import datetime
from pathlib import Path
from typing import Any, get_args

import click

from trialog._cli.options import json_option
from trialog._cli.story import tell
from trialog._cli.text import jsonable, metrics_line, say, show, show_json
from trialog._inspect.history import MetricKind, read
from trialog_wire.codec import unpack
from trialog_wire.events import Event

_folder_argument = click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))


@click.command()
@_folder_argument
@json_option
def log(folder: Path, as_json: bool) -> None:
    """Tell what happened to a trial."""
    for event in read(folder).events():
        if as_json:
            show_json(_fields(event))
        elif sentence := tell(event):
            show(f"{datetime.datetime.fromtimestamp(event.time):%Y-%m-%d %H:%M:%S}  {sentence}")


@click.command()
@_folder_argument
@click.option(
    "--kind", type=click.Choice(get_args(MetricKind)), default="validation", show_default=True
)
@json_option
def metrics(folder: Path, kind: MetricKind, as_json: bool) -> None:
    """List metrics: one row for each validation, training step or batch."""
    empty = True
    for row in read(folder).metrics(kind):
        empty = False
        if as_json:
            show_json(row)
        else:
            show(f"{row['steps_completed']:>8}  {metrics_line(row['metrics'], most=None)}")
    if empty:
        say(f"The trial has no {kind} metrics yet. --kind chooses others.")


def _fields(event: Event) -> dict[str, Any]:
    fields: dict[str, Any] = {"seq": event.seq, "time": event.time, "type": event.type}
    fields |= jsonable(event)
    if "batch_metrics" in (response := fields.get("response", {})):
        response["batch_metrics"] = unpack(response["batch_metrics"])
    return fields
