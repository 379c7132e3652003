"""The script that this process runs as a trial, if any. Importing this does not import torch."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trialog._engine.script.driver import ScriptDriver
    from trialog.pytorch._shared_context import Context

driver: "ScriptDriver | None" = None
context: "Context | None" = None


def _forget_driver() -> None:
    """A process that the script forks must not speak to the coordinator."""
    global driver
    driver = None


os.register_at_fork(after_in_child=_forget_driver)
