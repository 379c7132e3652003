"""One validation, by either of a trial's two methods."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from trialog._errors import InvalidTrial
from trialog._failures import Reported, describe
from trialog.pytorch._batches import to_device
from trialog.pytorch._callbacks import Hooks
from trialog.pytorch._context import Setup
from trialog.pytorch._data import ValidationData
from trialog.pytorch._metrics import Columns, named, reduce_all, storable
from trialog.pytorch._seeding import Seeds
from trialog.pytorch._trial import PyTorchTrial, overrides
from trialog_wire.values import Metrics


class Evaluation:
    def __init__(self, trial: PyTorchTrial, loader: object, setup: Setup, hooks: Hooks) -> None:
        reproducibility = setup.settings.reproducibility
        seed = reproducibility.validation_seed
        seeds = Seeds(reproducibility.experiment_seed if seed is None else seed, setup.device)
        self._trial = trial
        self._setup = setup
        self._hooks = hooks
        self._data = ValidationData(loader, seeds)
        self._seed = seeds.stream("validate")
        self._by_batch = overrides(trial, PyTorchTrial, "evaluate_batch")
        self._takes_index = "batch_idx" in inspect.signature(trial.evaluate_batch).parameters

    @classmethod
    def of(cls, trial: PyTorchTrial, setup: Setup, hooks: Hooks) -> "Evaluation | None":
        methods = ("evaluate_batch", "evaluate_full_dataset")
        defined = [name for name in methods if overrides(trial, PyTorchTrial, name)]
        loader = trial.build_validation_data_loader()
        if loader is not None and len(defined) == 1:
            return cls(trial, loader, setup, hooks)
        if loader is not None:
            raise InvalidTrial(f"Define exactly one of {' and '.join(methods)} in the trial.")
        if defined and not overrides(trial, PyTorchTrial, "build_validation_data_loader"):
            raise InvalidTrial(f"{defined[0]} has no data. Define build_validation_data_loader.")
        if metric := setup.settings.searcher.metric:
            raise InvalidTrial(
                f"searcher.metric is {metric}, but the trial has no validation loader. "
                "Return one from build_validation_data_loader, or leave the metric out."
            )
        return None

    def run(self, batches: int, tick: Callable[[], object]) -> tuple[Metrics, int]:
        """Return the metrics and the number of samples."""
        with torch.no_grad():
            self._hooks.run("on_validation_start", batches)
            metrics, inputs = self._each_batch(batches, tick) if self._by_batch else self._whole()
            self._require_searcher_metric(metrics)
            self._hooks.run("on_validation_end", batches, metrics)
        return storable(metrics), inputs

    def _whole(self) -> tuple[Metrics, int]:
        loader = self._data.whole()
        self._seed(0)
        metrics = named(self._trial.evaluate_full_dataset(loader), "evaluate_full_dataset")
        samples: Any = loader.sampler if loader.batch_size else loader.dataset
        return storable(metrics), len(samples) if hasattr(samples, "__len__") else 0

    def _each_batch(self, batches: int, tick: Callable[[], object]) -> tuple[Metrics, int]:
        self._hooks.run("on_validation_epoch_start", batches)
        columns, lengths, outputs = Columns(), [], []
        keeps_outputs = bool(self._hooks.listeners("on_validation_epoch_end"))
        names = None
        for index, (indices, batch) in enumerate(self._data.batches()):
            try:
                batch = to_device(batch, self._setup.device)
                lengths.append(self._trial.get_batch_length(batch))
                self._seed(index)
                extra = {"batch_idx": index} if self._takes_index else {}
                output = named(self._trial.evaluate_batch(batch, **extra), "evaluate_batch")
                names = _same_names(names, set(output), index)
                columns.add(output)
            except (Exception, SystemExit) as error:
                raise Reported(describe(error, sample_indices=indices)) from error
            if keeps_outputs:
                outputs.append(output)
            tick()
        if not lengths:
            raise InvalidTrial("The validation loader is empty. Check its data set and drop_last.")
        self._hooks.run("on_validation_epoch_end", batches, outputs)
        return reduce_all(columns.values(), lengths, self._trial.evaluation_reducer()), sum(lengths)

    def _require_searcher_metric(self, metrics: Metrics) -> None:
        name = self._setup.settings.searcher.metric
        if name and name not in metrics:
            raise InvalidTrial(
                f"searcher.metric is {name}, but validation gave {list(metrics)}. "
                "Name one of those, or return it from the evaluation method."
            )
        if name and not isinstance(metrics[name], int | float):
            raise InvalidTrial(
                f"The searcher metric {name} is {metrics[name]!r:.60}. Make it a single number."
            )


def _same_names(earlier: set[str] | None, names: set[str], index: int) -> set[str]:
    if earlier is not None and names != earlier:
        raise InvalidTrial(
            f"evaluate_batch gave {sorted(names)} for batch {index} and {sorted(earlier)} before "
            "it. Return the same names every time, with None where there is no value."
        )
    return names
