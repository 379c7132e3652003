"""`trialog init`: copies the starter trial and its config into a folder."""

import os
import shlex
from importlib import resources
from pathlib import Path

import click

from trialog._cli.options import PATH
from trialog._cli.text import one_line, show
from trialog._errors import ConfigError

_TRIAL, _CONFIG = "trial.py", "config.yaml"


@click.command()
@click.argument("folder", metavar="DIR", type=PATH)
def init(folder: Path) -> None:
    """Write a starter trial and its config."""
    config = one_line(shlex.quote(str(write_starter(folder))))
    show(f"Wrote {one_line(folder / _TRIAL)}, a small transformer, and its config. Next:")
    show(f"  trialog run {config} --test   # try each part once")
    show(f"  trialog run {config}          # train; kill it, and the same command goes on")


def write_starter(folder: Path) -> Path:
    """Write both files or neither, and return the config's path."""
    targets = folder / _TRIAL, folder / _CONFIG
    for target in targets:
        if os.path.lexists(target):
            raise ConfigError(f"{target} exists already. Move it away, or name another folder.")
    source = resources.files("trialog.examples.transformer")
    written = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for target in targets:
            with target.open("xb") as file:
                written.append(target)
                file.write((source / target.name).read_bytes())
    except OSError as error:
        for target in written:
            target.unlink()
        cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise ConfigError(f"Cannot write in {folder}: {cause}. Name another folder.") from None
    return folder / _CONFIG
