"""Keeping the ranks' copies of the models alike."""

import torch
from torch.nn.parameter import is_lazy

from trialog.pytorch._ranks import Ranks


class Replicas:
    def __init__(
        self, ranks: Ranks, models: list[torch.nn.Module], optimizers: list[torch.optim.Optimizer]
    ) -> None:
        self._ranks = ranks
        self._models = models
        self._optimizers = optimizers
        self._groups: list[list[torch.Tensor]] = []
        self._sparse: set[int] = set()
        self._unmade: list[torch.Tensor] = []
        self._with_buffers: list[torch.nn.Module] = []

    def survey(self) -> None:
        """Look at the models again. Walking them for every batch would be slow."""
        if self._ranks.size == 1:
            return
        loose = [p for each in self._optimizers for g in each.param_groups for p in g["params"]]
        seen: dict[int, torch.Tensor] = {}
        self._groups = []
        for parameters in (*(model.parameters() for model in self._models), loose):
            self._groups.append([each for each in parameters if id(each) not in seen])
            seen |= {id(each): each for each in self._groups[-1]}
        modules = [module for model in self._models for module in model.modules()]
        self._sparse = {id(each.weight) for each in modules if getattr(each, "sparse", 0) is True}
        self._with_buffers = [module for module in modules if module._buffers]
        self._unmade = [parameter for parameter in seen.values() if is_lazy(parameter)]

    def start_alike(self) -> None:
        made = [each for group in self._groups for each in group if not is_lazy(each)]
        self._ranks._copy_from_chief(made)
        self.share_buffers()

    def share_newly_made(self) -> None:
        """Each rank draws a lazy parameter from its own seed."""
        if self._unmade:
            self._ranks._copy_from_chief([each for each in self._unmade if not is_lazy(each)])
            self._unmade = [each for each in self._unmade if is_lazy(each)]

    def average_gradients(self) -> None:
        """Those of each model that has any."""
        parameters = [
            parameter
            for group in self._groups
            if any(not is_lazy(each) and each.grad is not None for each in group)
            for parameter in group
            if parameter.requires_grad and not is_lazy(parameter)
        ]
        sparse = {id(p) for p in parameters if p.grad is not None and p.grad.is_sparse}
        self._ranks._average_gradients(parameters, self._sparse | sparse)

    def share_buffers(self) -> None:
        buffers = (each for module in self._with_buffers for each in module._buffers.values())
        self._ranks._copy_from_chief(
            [b for b in buffers if b is not None and not is_lazy(b) and b.layout is torch.strided]
        )
