"""Has each worker go on with the logs and files that transformers began in the first."""

import sys
from pathlib import Path
from typing import Any

from trialog._engine.frameworks.outputs import Outputs
from trialog._engine.frameworks.patching import wrap
from trialog._engine.frameworks.takeover import Takeover

_REPORTING = "integrations.integration_utils"


def install(takeover: Takeover) -> tuple[type, ...]:
    """Patch the callbacks of `report_to`, and return their classes."""

    def log_once(log: Any, callback: Any, *arguments: Any, **options: Any) -> None:
        is_local = log.__qualname__.startswith("TensorBoard")
        takeover.write_row(lambda: log(callback, *arguments, **options), is_local=is_local)

    stock = takeover.patches.find(f"{_REPORTING}:INTEGRATION_TO_CALLBACK") or {}
    for name in (_REPORTING, "training_args"):
        if hasattr(module := sys.modules.get(f"transformers.{name}"), "default_logdir"):
            wrap(module, "default_logdir", lambda it: takeover.outputs.chosen("runs", it))
    for each in set(stock.values()):
        wrap(each, "on_log", log_once)
    return tuple(stock.values())


def allow_own_output(arguments: type, outputs: Outputs, *, is_side_run: bool) -> None:
    """Before version 5, the published scripts refuse an `output_dir` that has files.

    If the trial found that folder empty, all files there are its own.
    """

    def allow(finish: Any, args: Any) -> None:
        finish(args)
        folder = Path(args.output_dir)
        args.overwrite_output_dir |= is_side_run or outputs.chosen(
            f"{folder} was empty", lambda: not any(folder.glob("*"))
        )

    if hasattr(arguments, "overwrite_output_dir"):
        wrap(arguments, "__post_init__", allow)
