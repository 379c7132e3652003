"""Puts a script's checkpoints together, and reads them back."""

from pathlib import Path
from typing import Any

import torch
from attrs import evolve

from trialog._engine.state import snapshot
from trialog._engine.state.snapshot import Snapshot, Snapshotter
from trialog._engine.state.weights import WEIGHTS


def leave_out(*_: object) -> tuple[bytes, list[torch.Tensor]]:
    """Stands for the pickle of a model's extra state, which found state holds already."""
    return b"", []


def copy_of(weights: dict[str, Any]) -> dict[str, Any]:
    """A copy of `Models.weights` on the host, encoded as in a checkpoint."""
    copied = Snapshotter().take(weights, dump=leave_out)
    copied.wait()
    return copied.state


def with_validations(taken: Snapshot, state: dict[str, Any]) -> Snapshot:
    """Add `Validations.state_dict`. Only weights that have changed since their call are kept."""
    validations = state["validations"]
    if any(each["weights"] for each in validations):
        taken.wait()
        now = _identity(taken.state)
        validations = [
            each | {"weights": None}
            if each["weights"] and _identity(each["weights"]) == now
            else each
            for each in validations
        ]
    return evolve(taken, state=taken.state | state | {"validations": validations})


def with_weights(taken: Snapshot, weights: dict[str, Any]) -> Snapshot:
    """Replace the entries for the digest and for exports, which no restore reads."""
    taken.wait()
    is_same = _identity(weights) == _identity(taken.state)
    return taken if is_same else evolve(taken, state=taken.state | weights)


def _identity(weights: dict[str, Any]) -> object:
    keys = [list(each) for each in weights["models_state_dict"]]
    return weights["model_names"], keys, snapshot.digest(weights)


class Stored:
    """The checkpoint that a worker starts from."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.encoded = snapshot.read(folder, wants=lambda key: key not in ("found", *WEIGHTS))
        """The driver's own entries. Those of `Validations` stay encoded, and are used so."""
        self.own = snapshot.decode({k: it for k, it in self.encoded.items() if k != "validations"})

    def found(self) -> dict[str, Any]:
        """The found state. Its tensors are still encoded, since not all should go to the device."""
        found = snapshot.read(self._folder, wants="found".__eq__)["found"]
        return {key: it if key == "tensors" else snapshot.decode(it) for key, it in found.items()}

    def weights(self) -> dict[str, Any]:
        return snapshot.read(self._folder, wants=WEIGHTS.__contains__)

    def validations(self) -> dict[str, Any]:
        """The state of `Validations`, in which each has weights again."""
        saved = self.encoded["validations"]
        weights = self.weights() if any(it["weights"] is None for it in saved) else None
        filled = [each | {"weights": each["weights"] or weights} for each in saved]
        return {"validations": filled, "reported": self.own["reported"]}

    def whole(self) -> Snapshot:
        return Snapshot(snapshot.read(self._folder), None, {})
