"""Stops torch from choosing kernels by timing them, since that choice can differ by worker."""

import functools
import logging
import sys

import torch

from trialog._engine.setup import EngineSetup

_log = logging.getLogger("trialog")
_set_benchmark = torch._C._set_cudnn_benchmark


class Autotuning:
    """Keeps timing out of the choice of kernels, and warns once where it cannot."""

    def __init__(self, setup: EngineSetup) -> None:
        self._allowed = setup.settings.reproducibility.deterministic == "off"
        self._overrules = setup.scheme.overrules_benchmark
        self._notice = functools.cache(_log.warning)

    def guard_benchmark(self) -> None:
        """Apply the trial's policy to `cudnn.benchmark`, now and whenever the flag is set."""
        # The setters are replaced because a check between batches would miss `cudnn.flags`, and
        # would come too late if `train_batch` sets the flag.
        torch._C._set_cudnn_benchmark = self._set_benchmark
        guarded = property(
            lambda _: torch._C._get_cudnn_benchmark(), lambda _, on: self._set_benchmark(on)
        )
        setattr(type(torch.backends.cudnn), "benchmark", guarded)  # noqa: B010
        self._set_benchmark(torch.backends.cudnn.benchmark)

    def check_compiler(self) -> None:
        """Warn if the trial has used `torch.compile` without inductor's deterministic mode.

        Call this after each workload, since a model is compiled only when it is first called.
        """
        if self._allowed or "torch._inductor.compile_fx" not in sys.modules:
            return
        if not getattr(sys.modules["torch._inductor.config"], "deterministic", False):
            self._notice(
                "The trial uses torch.compile without inductor's deterministic mode, which needs "
                "torch 2.10 or later. On a GPU, or with max-autotune, kernels are then chosen by "
                "timing, so a restart may change the bits. Use a newer torch and leave that mode "
                "on, or do not compile."
            )

    def _set_benchmark(self, arg: bool) -> None:
        if not arg or self._allowed:
            _set_benchmark(arg)
        elif self._overrules:
            _set_benchmark(False)
            self._notice(
                "The trial turns cudnn.benchmark on, but trialog keeps it off, since kernels that "
                "are chosen by timing may change the bits at a restart. Remove that line, or set "
                "reproducibility.deterministic to off."
            )
        else:
            _set_benchmark(arg)
            self._notice(
                "The trial turns cudnn.benchmark on, so on a GPU a restart may change its bits. "
                "It stays on, because an older trialog began this trial. Remove that line."
            )
