"""`trialog pause`, `stop` and `checkpoint`, for a running trial, and `prune`, for one at rest."""

import time
from pathlib import Path
from typing import Any

import click

from trialog._cli.options import DIR, set_option
from trialog._cli.termination import unwinding_on_sigterm
from trialog._cli.text import counted, one_line, show
from trialog._inspect.asking import ask
from trialog._inspect.history import trial_folder
from trialog._store import pruning
from trialog._store.mailbox import Verb

_folder_argument = click.argument("path", metavar="DIR", type=DIR)


@click.command()
@_folder_argument
def pause(path: Path) -> None:
    """Have a running trial save and pause, and wait for that."""
    _halt(path, "pause")


@click.command()
@_folder_argument
def stop(path: Path) -> None:
    """Have a running trial save and end for good, and wait for that."""
    _halt(path, "stop")


@click.command()
@_folder_argument
def checkpoint(path: Path) -> None:
    """Have a running trial save and go on, and wait for the checkpoint."""
    answer = _ask(path, "checkpoint")
    show(f"{one_line(path)}: checkpoint {answer['uuid']} after {counted(answer['batches'])}")


@click.command()
@_folder_argument
@set_option
def prune(path: Path, overrides: dict[str, Any]) -> None:
    """Delete the checkpoints that a lower retention does not keep.

    For example: --set checkpoint_storage.save_trial_latest=1
    """
    dropped, state = pruning.prune(trial_folder(path), overrides, time.time())
    kept = ", ".join(str(each.position.batches) for each in state.checkpoints)
    rest = f"kept those after {kept}" if kept else "it has none"
    show(f"{one_line(path)}: deleted {counted(len(dropped), 'checkpoint')}; {rest}")


def _ask(path: Path, verb: Verb) -> dict[str, Any]:
    with unwinding_on_sigterm():
        return ask(trial_folder(path), verb)


def _halt(path: Path, verb: Verb) -> None:
    answer = _ask(path, verb)
    show(f"{one_line(path)}: {answer['status']} after {counted(answer['batches'])}")
