"""Keeping a process to one team of OpenMP threads.

Every thread that runs a parallel torch operation gets a team, and keeps it. Once there are more such threads than CPUs,
GNU OpenMP lets none of them spin, and each of a pass's thousands of short operations starts by waking its threads.
"""

import contextlib
import ctypes
import functools

import torch

_SOFT_PAUSE = 1


@functools.cache
def _library() -> ctypes.CDLL:
    """A name is also looked up in the libraries that this one uses."""
    return ctypes.CDLL(torch._C.__file__)


def work_alone() -> None:
    """Let the calling thread's operations use no other. `torch.set_num_threads` would reach later threads too."""
    torch.get_num_threads()  # which sets a new thread's number, once
    with contextlib.suppress(AttributeError, OSError):
        _library().omp_set_num_threads(1)


def release_team() -> None:
    """End the calling thread's team while another thread computes. Its next operation makes a new one."""
    with contextlib.suppress(AttributeError, OSError):
        _library().omp_pause_resource_all(_SOFT_PAUSE)
