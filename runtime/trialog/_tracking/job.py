"""What a sender process is asked to do."""

import importlib.util
from collections.abc import Iterable
from typing import NamedTuple

from trialog._errors import ConfigError

_CLIENTS = {"mlflow": "mlflow", "wandb": "wandb"}
"""The module that each tracker needs. trialog writes TensorBoard's files itself."""


class Job(NamedTuple):
    """One trial to send to one tracker."""

    tracker: str
    path: str
    """The trial's folder or URL."""
    local: str | None
    """The folder that has its `output/`, if this machine has one."""


class Extent(NamedTuple):
    """How much of the log a sender may send."""

    events: int
    is_last: bool
    """Whether the sender is then to finish."""


def require_clients(trackers: Iterable[str], way_out: str = "") -> None:
    """Raise `ConfigError` if a tracker's client is not installed. This imports none of them."""
    for name in sorted(_CLIENTS.keys() & set(trackers)):
        spec = importlib.util.find_spec(_CLIENTS[name])
        if spec is None or spec.origin is None:  # A folder of results named `wandb` has no origin.
            raise ConfigError(
                f"Tracking with {name} needs its client. "
                f"Install it: pip install 'trialog[{name}]'.{way_out}"
            )
