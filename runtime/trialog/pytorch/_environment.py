"""The settings and versions on which the arithmetic depends."""

import platform

import numpy as np
import torch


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
        environment["device"] = torch.cuda.get_device_name(device)
        environment["cudnn"] = str(torch.backends.cudnn.version())
    return environment
