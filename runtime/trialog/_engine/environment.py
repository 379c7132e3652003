"""Configures torch for reproducible arithmetic, and reports the versions and hardware in use."""

import platform
from typing import Any

import numpy as np
import torch

_FUSED_ATTENTION = (
    "_scaled_dot_product_flash_attention_backward",
    "_scaled_dot_product_efficient_attention_backward",
)
_registrations: list[torch.library.Library] = []  # An override ends when its object is freed.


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
            # Under `warn_only`, attention warns instead of using its deterministic kernels.
            torch.backends.cuda.enable_cudnn_sdp(False)
            _registrations.extend(map(run_strictly, _FUSED_ATTENTION))
        environment["device"] = torch.cuda.get_device_name(device)
        environment["cudnn"] = str(torch.backends.cudnn.version())
    return environment


def run_strictly(operator: str) -> torch.library.Library:
    """Turn `warn_only` off during each call of an ATen operator, until the result is freed."""
    overload = getattr(torch.ops.aten, operator).default
    # Every call passes this key just before the device's kernel, and few operators register on it.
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
