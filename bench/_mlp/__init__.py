"""The MLP, for a benchmark that trains it in its own process."""

from pathlib import Path

from _sides import save_digits


def prepare(scratch: Path) -> None:
    save_digits(scratch / "digits.npz")
