"""The settings and versions on which the arithmetic depends."""

import platform
from typing import Any

import numpy as np
import torch

_FUSED_ATTENTION = (
    "_scaled_dot_product_flash_attention_backward",
    "_scaled_dot_product_efficient_attention_backward",
)
_registrations: list[torch.library.Library] = []  # Each lasts as long as its object.


def prepare(device: torch.device, threads: int, deterministic: str) -> dict[str, str]:
    """Set torch up for a trial, and describe what it runs on."""
    torch.set_num_threads(threads)
    if deterministic != "off":
        torch.use_deterministic_algorithms(True, warn_only=deterministic == "auto")
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        torch.backends.cudnn.benchmark = False
    environment = {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "cpu": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "device": "cpu",
    }
    if device.type == "cuda":
        torch.cuda.init()
        if deterministic == "auto":
            # Where torch may warn, attention does so instead of using its deterministic kernels.
            torch.backends.cuda.enable_cudnn_sdp(False)
            _registrations.extend(map(run_strictly, _FUSED_ATTENTION))
        environment["device"] = torch.cuda.get_device_name(device)
        environment["cudnn"] = str(torch.backends.cudnn.version())
    return environment


def run_strictly(operator: str) -> torch.library.Library:
    """Turn `warn_only` off for the length of each call of an ATen operator."""
    overload = getattr(torch.ops.aten, operator).default
    # Every call passes this key, just before the device's kernel. Most operators leave it free.
    key = torch.DispatchKey.BackendSelect

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        mode = torch.get_deterministic_debug_mode()
        torch.set_deterministic_debug_mode("error" if mode else "default")
        try:
            return overload.redispatch(keys.remove(key), *args, **kwargs)
        finally:
            torch.set_deterministic_debug_mode(mode)

    library = torch.library.Library("aten", "IMPL")
    library.impl(operator, kernel, key.name, with_keyset=True)
    return library
