"""The context of a script that runs under plain `python`."""

from pathlib import Path

import torch

from trialog._core.config.settings import Length, Searcher, Settings
from trialog._engine.metrics.tensorboard import LazyWriter
from trialog._engine.ranks.agreement import CheckedCollectives
from trialog._engine.setup import EngineSetup, Progress
from trialog.pytorch._shared_context import Context


def standalone_context() -> Context:
    """A context with the default config, which stays at batch 0."""
    settings = Settings(entrypoint="__main__.py", searcher=Searcher(Length(0)))
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    setup = EngineSetup("", settings, settings, device, Path("output").absolute(), 0)
    progress = Progress(0, replaying=False, batch_idx=0)
    return Context(setup, progress, CheckedCollectives(setup.ranks), LazyWriter(progress))
