"""Memory that a thread's CPU kernels reuse, since a fresh few megabytes would fault on every call."""

import threading

import numpy as np

from pagemoe.pager.buffers import aligned_bytes


class _Scratch(threading.local):
    memory = np.empty(0, np.uint8)
    address = 0


_scratch = _Scratch()


def scratch(size: int) -> int:
    """The aligned address of so many bytes, which are the caller's until its thread next asks."""
    if size > len(_scratch.memory):
        _scratch.memory = aligned_bytes(size)
        _scratch.address = _scratch.memory.ctypes.data
    return _scratch.address
