"""The `trialog` command."""

from trialog._cli.app import main

__all__ = ["main"]
