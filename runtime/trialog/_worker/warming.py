"""Warms up a spare worker, since a fresh fork pays a page fault for each page it first touches."""

import io

import torch

from trialog._core.config.parsing import parse, recorded, unparse
from trialog._engine.ranks.group import Ranks
from trialog._engine.seeding import Seeds
from trialog._engine.state.found.libraries import OwnCode
from trialog._engine.state.found.resuming import Resume
from trialog._engine.state.found.tracker import Tracker
from trialog._engine.updates.optimization import Optimization


def warm_up() -> None:
    """Run the code that building and restoring a trial needs, on a tiny model.

    This starts no thread pool and calls neither BLAS nor autograd, so a trial cannot notice it.
    """
    settings = recorded(unparse(parse({"entrypoint": "a:B", "searcher": {"max_length": 1}})[0]))
    Seeds(0, torch.device("cpu")).stream("")(0)
    model = torch.nn.Linear(2, 2).to("cpu")
    optimizer = torch.optim.SGD(model.parameters())
    model.weight.grad = next(iter(torch.utils.data.DataLoader(torch.ones(2, 2), 2, True)))  # type: ignore[arg-type]
    optimizer.step()
    optimizer.zero_grad()
    file = io.BytesIO()
    torch.save([model.state_dict(), optimizer.state_dict()], file)
    file.seek(0)
    weights, moments = torch.load(file, weights_only=True)
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
    wrapped = Optimization(settings.optimizations, Ranks(), torch.device("cpu"))
    wrapped.models.append(model)
    wrapped.optimizers.append(optimizer)
    changing: list[torch.Tensor] = []
    tracker = Tracker({"trial": changing}, OwnCode((), lambda _: False), wrapped, ())
    changing.append(torch.ones(1))
    Resume(tracker, tracker.capture(()).stored(), False).note_loaded({}, by_author=False)
