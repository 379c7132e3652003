"""Refuses a script that trains outside any `batches` loop, which could not be resumed."""

import re
import sys
import traceback
from collections.abc import Callable

from torch.optim.optimizer import register_optimizer_step_post_hook

from trialog._engine.script.host import Host
from trialog._engine.script.source import Site
from trialog._errors import InvalidTrial

MAY_MARK = re.compile(rb"(?s)\btrialog\b.*\bbatches\b")
"""Matches any source file that could mark a loop."""


class UnmarkedTraining:
    """Watches for an optimizer's step until the first batch. A build may take some."""

    def __init__(self, host: Host, is_own: Callable[[str], object], may_mark: bool) -> None:
        """`may_mark` is false if no file of the code could mark a loop, so none need be awaited."""
        self._host, self._is_own, self._may_mark = host, is_own, may_mark
        self._stepped: Site | None = None
        self._hook = register_optimizer_step_post_hook(self._on_step)

    def expect_loop(self) -> None:
        self._may_mark = True

    def forget(self) -> None:
        self._stepped = None

    def stop(self) -> None:
        self._stepped = None
        self._hook.remove()

    def require_none(self) -> None:
        if self._stepped:
            self._host.fail(
                InvalidTrial(
                    f"{self._stepped}: the script steps an optimizer, but not in a marked loop of "
                    "batches, so it could not be resumed. Mark the loop around that line, as in:\n"
                    "    for x, y in trialog.batches(loader):"
                )
            )

    def _on_step(self, *_: object) -> None:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        own = next((it for it in frames if self._is_own(it.f_code.co_filename)), None)
        self._stepped = self._stepped or (Site.of(own) if own else None)
        if not self._may_mark:
            self.require_none()
