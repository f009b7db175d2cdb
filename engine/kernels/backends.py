"""Where Triton's kernels may run, and the one place that launches those of prefill and training."""

import importlib.util
import os
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import torch

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def turned_off() -> bool:
    """No check survives a kernel that touches a bad address, since CUDA then refuses all further work."""
    return os.environ.get("PAGEMOE_TRITON") == "0"


@cache
def runs_triton(device: torch.device) -> bool:
    """Ampere is the first generation with bf16 tensor cores."""
    if device.type != "cuda" or torch.version.hip or turned_off() or not importlib.util.find_spec("triton"):
        return False
    return torch.cuda.get_device_capability(device) >= (8, 0)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Queue a kernel on the current stream of its first argument's device."""
    with torch.cuda.device_of(arguments[0]):
        kernel[grid](*arguments, **options)


def upload(table: np.ndarray, device: torch.device) -> torch.Tensor:
    """A copy from pageable memory may wait for all that the device has queued. But WSL2 caps pinning."""
    source = torch.from_numpy(table)
    if device.type == "cuda":
        with suppress(RuntimeError):
            source = source.pin_memory()
    return source.to(device, non_blocking=True)
