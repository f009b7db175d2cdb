"""Handing freed memory back to the system.

Experts' loads differ, so a pass allocates tensors of ever-changing sizes. glibc keeps the holes that they leave,
and over a training step those can add up to more than the tensors themselves.
"""

import ctypes
import functools
from collections.abc import Callable

import psutil

from pagemoe.units import MIB

_LEAST_GROWTH = 64 * MIB  # trimmed pages must be faulted in again, so a process that stays large is left alone
is_all_ours = False  # the process is a command's, so all that it holds counts, a large tokenizer included


@functools.cache
def _malloc_trim() -> Callable[[int], int] | None:
    try:
        return ctypes.CDLL("libc.so.6").malloc_trim
    except (OSError, AttributeError):
        return None


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


class Heap:
    def __init__(self) -> None:
        self._trimmed_to = 0

    def trim_above(self, limit: int, reused: int = 0) -> None:
        """Growth of `reused` bytes is left alone, as what the next layer would fault in again."""
        if resident_bytes() > max(limit, self._trimmed_to + max(_LEAST_GROWTH, reused)):
            self.trim()

    def trim(self) -> None:
        if (trim := _malloc_trim()) is not None:
            trim(0)
            self._trimmed_to = resident_bytes()
