"""Where the training kernels may run, and the trial that each must pass before it is used."""

import importlib.util
import os
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch
from torch import Tensor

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


def passes(what: str, compare: Callable[[], None]) -> bool:
    """Whether `compare` returns. If it raises, the caller must take the plain path, and the user is told."""

    def apart() -> None:
        with torch.autograd.set_multithreading_enabled(False), torch.no_grad():
            compare()

    try:
        # A new thread is clear of the caller's checkpoint, inference mode, autocast and transforms.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(apart).result()
    except Exception as error:  # Triton has error types of its own
        reason = reason_for(error)
        warnings.warn(f"{what} failed the check against torch, whose slower path is used: {reason}", stacklevel=2)
        return False
    return True


def reason_for(error: BaseException) -> str:
    """In one line. Triton puts source code before its reason, and CUDA puts general advice after its own."""
    while error.__cause__ is not None:
        error = error.__cause__
    text = str(getattr(error, "error_message", None) or error).strip()
    text = text.partition("\n")[0] if text.startswith("CUDA error") else text
    return " ".join(text.split())[:300] or type(error).__name__


def assert_near(found: Tensor, expected: Tensor, share: float) -> None:
    """Every error must be within `share` of the largest expected value."""
    error, limit = float((found.double() - expected.double()).abs().max()), share * float(expected.abs().max())
    if not error <= limit:
        raise ArithmeticError(f"an error of {error:.3g} exceeds {limit:.3g}")
