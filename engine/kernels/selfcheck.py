"""The self-check harness: a fast path is tried against a plain one at first use, and gives way if it fails."""

import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self, TypeVar

import torch
from torch import Tensor

from pagemoe.pager.errors import PagemoeError

Result = TypeVar("Result")


@dataclass
class Check:
    """If its block raises, the user is warned and `failure` says why. The caller must then take the plain path."""

    what: str
    fallback: str = "torch's slower path is used"
    failure: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        # Triton, CUDA, Numba and LLVM have error types of their own. One of ours is no fault of a kernel.
        if not isinstance(error, Exception) or isinstance(error, PagemoeError):
            return False
        self.failure = _reason_for(error)
        warnings.warn(f"{self.what} failed the check, so {self.fallback}: {self.failure}", stacklevel=2)
        return True


def passes(what: str, compare: Callable[[], None]) -> bool:
    with Check(what) as check:
        on_its_own_thread(compare)
    return check.failure is None


def on_its_own_thread(work: Callable[[], Result]) -> Result:
    """A new thread is clear of the caller's checkpoint, inference mode, autocast and transforms."""

    def apart() -> Result:
        with torch.autograd.set_multithreading_enabled(False), torch.no_grad():
            return work()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(apart).result()


def _reason_for(error: BaseException) -> str:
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
