"""Training data that can only be read in order."""

import bisect
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from trialog._core.updates import Calendar
from trialog._errors import InvalidTrial
from trialog.pytorch._data import Batch
from trialog.pytorch._order import layers_of
from trialog.pytorch._seeding import Seeds
from trialog.pytorch._setup import Setup

_END = object()


class Passes:
    """The epochs of a stream with no length, as far as they have been found."""

    def __init__(self) -> None:
        self.starts = [0]

    def start(self, epoch: int) -> int:
        return self.starts[epoch] if epoch < len(self.starts) else sys.maxsize

    def containing(self, batch_idx: int) -> int:
        return bisect.bisect_right(self.starts, batch_idx) - 1


class StreamedData:
    """Resumes by the loader's own state if it has one, and else by reading the pass again."""

    def __init__(self, loader: Any, seeds: Seeds, setup: Setup, shard: bool) -> None:
        if setup.settings.curriculum_epochs:
            raise InvalidTrial(
                "curriculum_epochs needs a data set with __getitem__, since trialog cannot order "
                "a stream. Set it to 0."
            )
        self._ranks = setup.ranks
        self._loader = loader
        self._seed = seeds.own(setup.ranks.rank).stream("stream", host_only=True)
        self._stateful = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
        self._batches: Iterator[Any] | None = None
        self._pass = self._taken = 0
        self._saved: Any = None
        self.passes = Passes()
        self.length = min(setup.ranks.allgather(_length(loader)))
        if isinstance(loader, DataLoader):
            _adapt(loader, must_shard=shard and setup.ranks.size > 1)

    def fetch(self, batch_idx: int, epochs: Calendar) -> Batch | None:
        """None ends an epoch that is one pass of unknown length: for all ranks, if for any."""
        batch = self._next(batch_idx)
        if epochs is self.passes:
            if any(self._ranks._any([batch is _END])):
                self._end_pass()
                self.passes.starts.append(batch_idx)
                return None
        elif batch is _END:
            self._end_pass()
            return self.fetch(batch_idx, epochs)
        self._taken += 1
        return Batch(None, batch)

    def state_dict(self) -> dict[str, Any]:
        is_open = self._stateful and self._batches is not None
        loader = self._loader.state_dict() if is_open else self._saved
        starts = self.passes.starts
        return {"pass": self._pass, "taken": self._taken, "starts": starts, "loader": loader}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._pass, self._taken, self._saved = state["pass"], state["taken"], state["loader"]
        self.passes.starts = state["starts"]

    def _next(self, batch_idx: int) -> Any:
        if self._batches is None:
            self._batches = self._open(batch_idx - self._taken)
        self._seed(2 * batch_idx + 1)
        return next(self._batches, _END)

    def _open(self, first: int) -> Iterator[Any]:
        loader, saved, self._saved = self._loader, self._saved, None
        self._seed(2 * first)
        parts = [getattr(loader, "dataset", None)]
        for part in parts + (layers_of(loader) if isinstance(loader, DataLoader) else []):
            if part is not None and hasattr(part, "set_epoch"):
                part.set_epoch(self._pass)
        if generator := getattr(loader, "generator", None):
            generator.manual_seed(self._seed.private(first, 0))
        if resumes := self._stateful and saved is not None:
            loader.load_state_dict(saved)
        batches: Iterator[Any] = iter(loader)
        if resumes:
            return batches
        if self._taken:
            warnings.warn(
                f"The training loader has no state_dict, so {self._taken} batches are read again "
                "to find its place. torchdata's StatefulDataLoader avoids that.",
                stacklevel=1,
            )
        for batch_idx in range(first, first + self._taken):
            self._seed(2 * batch_idx + 1)
            next(batches, _END)
        return batches

    def _end_pass(self) -> None:
        if self._taken == 0:
            raise InvalidTrial(
                f"The training loader gave no batch in its pass {self._pass}. "
                "Its data set must start afresh each time, and have data for every rank."
            )
        self._pass, self._taken, self._batches = self._pass + 1, 0, None


def _length(loader: Any) -> int:
    try:
        return len(loader)
    except TypeError:
        return 0


def _adapt(loader: DataLoader[Any], must_shard: bool) -> None:
    # Children that outlive a pass would keep state that no checkpoint holds.
    object.__setattr__(loader, "persistent_workers", False)
    if loader.num_workers and loader.multiprocessing_context is None:
        loader.multiprocessing_context = "fork"
    sharded = any(isinstance(layer, DistributedSampler) for layer in layers_of(loader))
    if must_shard and not sharded and not isinstance(loader.dataset, IterableDataset):
        raise InvalidTrial(
            "trialog cannot shard a loader that iterates in its own way. Give it a "
            "DistributedSampler, or if you shard it otherwise, call "
            "context.experimental.disable_dataset_reproducibility_checks()."
        )
