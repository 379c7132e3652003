"""`trialog export`: writes a model's weights as a safetensors file."""

from pathlib import Path

import click
import trio

from trialog._cli.options import DIR, FILE, at_option, root_option
from trialog._cli.text import one_line, show
from trialog._errors import ConfigError
from trialog._replay.branches import weights_at
from trialog._store.branch import At
from trialog._store.disk import write_atomically


@click.command()
@click.argument("folder", metavar="DIR", type=DIR)
@click.argument("out", metavar="OUT.safetensors", type=FILE)
@at_option
@click.option(
    "--model",
    metavar="NAME",
    help="A script's variable, or a name given to wrap_model. [default: the first]",
)
@root_option
def export(folder: Path, out: Path, at: At, model: str | None, root: Path | None) -> None:
    """Write a model's weights, rebuilding them if no checkpoint is there."""
    if out.suffix != ".safetensors":
        raise ConfigError(
            f"{out} would hold safetensors. Give it a name that ends in .safetensors."
        )
    weights = trio.run(weights_at, folder, at, model, root)

    from trialog._engine.state.weights import as_safetensors

    write_atomically(out, as_safetensors(weights))
    show(f"Wrote {len(weights)} tensors to {one_line(out)}")
