"""Autocast, and the scaling of losses that fp16 needs."""

import contextlib
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from trialog._errors import InvalidTrial

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_NOTHING = contextlib.nullcontext()

Context = contextlib.AbstractContextManager[Any]


class Precision:
    """A trial's autocast and loss scaler.

    `optimizations.precision` autocasts whole batches, while `use_amp` autocasts only the models'
    forward passes.
    """

    def __init__(self, precision: str, device: torch.device) -> None:
        self._device = device.type
        self._dtype = _DTYPES.get(precision)
        self._casts_models = False
        self._entered: list[Context] = []
        self._stepped = False
        self.automatic = torch.amp.GradScaler(self._device) if precision == "fp16" else None
        """The scaler, if trialog drives it. `scaler` may instead be one that the trial drives."""
        self.scaler: Any = self.automatic

    def use_amp(self, has_models: bool) -> None:
        if self._dtype is None:
            self.add_scaler(torch.amp.GradScaler(self._device), has_models)
            self.automatic, self._casts_models = self.scaler, True

    def add_scaler(self, scaler: Any, has_models: bool) -> None:
        if self.scaler is not None:
            raise InvalidTrial(
                "The trial already has a scaler. Use only one of wrap_scaler, use_amp and "
                "optimizations.precision: fp16, and only once."
            )
        if has_models:
            raise InvalidTrial("Call wrap_scaler or use_amp before wrap_model.")
        self.scaler = scaler

    def hook_model(self, model: torch.nn.Module) -> None:
        """Under `use_amp`, hook a model to run under autocast and to return fp32 outputs."""
        if not self._casts_models:
            return
        entered = self._entered  # The stack is shared, since a copy of a model has these hooks too.

        def enter(*_: object) -> None:
            entered.append(torch.autocast(self._device, torch.float16))
            entered[-1].__enter__()

        def leave(_: object, __: object, output: Any) -> Any:
            entered.pop().__exit__(None, None, None)
            return tree_map_only(torch.Tensor, _widened, output)

        model.register_forward_pre_hook(enter)
        model.register_forward_hook(leave, always_call=True)

    def autocast(self) -> Context:
        """The autocast context for training or evaluating a batch."""
        # The cast cache is off, since a batch may use weights again after their update.
        if self._dtype is None:
            return _NOTHING
        return torch.autocast(self._device, self._dtype, cache_enabled=False)

    def no_autocast(self) -> Context:
        """A context that turns `autocast` off, for the backward pass and the update."""
        return torch.autocast(self._device, enabled=False) if self._dtype else _NOTHING

    def load_state_dict(self, state: dict[str, Any], in_window: bool) -> None:
        self.scaler.load_state_dict(state)
        # A scaler cannot unscale the restored gradients until it has scaled something.
        if self.automatic and in_window:
            self.automatic.scale(torch.zeros((), device=self._device))

    def require_scaled(self) -> None:
        if self.automatic and self.automatic.is_enabled() and self.automatic._scale is None:
            raise InvalidTrial(
                "In fp16 the loss must be scaled. Call context.backward(loss), not "
                "loss.backward(), before step_optimizer."
            )

    def step(self, optimizer: torch.optim.Optimizer, scaler: Any) -> bool:
        """Step the optimizer. Return False if the scaler skipped the update."""
        if scaler is None or not scaler.is_enabled():
            optimizer.step()
            return True
        scaler.step(optimizer)
        self._stepped |= scaler is self.automatic
        return not any(each.item() for each in scaler._found_inf_per_device(optimizer).values())

    def end_batch(self) -> None:
        if self._stepped and self.automatic:
            self._stepped = False
            self.automatic.update()


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype is torch.float16 else tensor
