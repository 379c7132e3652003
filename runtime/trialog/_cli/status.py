"""`trialog status`."""

import sys
from collections.abc import Iterator
from pathlib import Path

import click

from trialog._cli.options import json_option
from trialog._cli.text import jsonable, metrics_line, number, one_line, say, show, show_json
from trialog._errors import TrialogError
from trialog._inspect.history import read
from trialog._store.views import TrialState


@click.command()
@click.argument(
    "folders", metavar="DIR...", nargs=-1, required=True, type=click.Path(path_type=Path)
)
@json_option
def status(folders: tuple[Path, ...], as_json: bool) -> None:
    """Say where trials stand."""
    states = {}
    for folder in folders:
        try:
            states[folder] = read(folder).state
        except TrialogError as error:
            say(f"Error: {error}", style="red")
    for folder, state in states.items():
        if as_json:
            show_json({"path": folder} | jsonable(state))
        else:
            show("\n".join(summary(state, folder)))
    sys.exit(0 if len(states) == len(set(folders)) else 2)


def summary(state: TrialState, folder: Path) -> Iterator[str]:
    yield f"{one_line(folder)}: {state.status} after {state.steps_completed} batches"
    rows = {"steps": str(state.step_id), "restarts": str(state.restarts)}
    if state.validation_metrics:
        rows["validation"] = f"{metrics_line(state.validation_metrics)} (after {state.last_val})"
    if state.best:
        rows["best"] = f"{number(state.best.metric)} (after {state.best.steps_completed})"
    if state.checkpoints:
        rows["checkpoints"] = "after " + ", ".join(
            str(c.steps_completed) for c in state.checkpoints
        )
        rows["digest"] = str(state.digest)
    if state.diverged_at is not None:
        rows["DIVERGED"] = f"at batch {state.diverged_at}: not the bits of an undisturbed run"
    if failure := state.failure:
        where = "" if failure.batch_idx is None else f" (batch {failure.batch_idx})"
        rows["failure"] = f"{one_line(f'{failure.type}: {failure.message}'):.400}{where}"
    for name, value in rows.items():
        yield f"  {name:<12} {value}"
