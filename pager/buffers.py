"""Host memory that direct I/O can use."""

import contextlib
import mmap

import numpy as np
import torch
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

BLOCK = 4096  # direct I/O needs addresses, offsets and lengths that are multiples of this
HUGE_PAGE = 2 << 20


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def aligned_bytes(size: int) -> Bytes:
    """Block-aligned memory that counts as resident only once touched, and returns to the system when dropped."""
    if not hasattr(mmap, "MAP_ANONYMOUS"):
        return np.frombuffer(mmap.mmap(-1, max(size, 1)), np.uint8)[:size]
    step = HUGE_PAGE if size >= HUGE_PAGE else BLOCK
    region = mmap.mmap(-1, size + step, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    data = np.frombuffer(region, np.uint8)
    skip = -data.ctypes.data % step
    if step == HUGE_PAGE:
        # Huge pages make a direct read a few long transfers instead of hundreds of short ones.
        with contextlib.suppress(AttributeError, OSError):
            region.madvise(mmap.MADV_HUGEPAGE, skip, size)  # and none reaches past the end
    return data[skip : skip + size]


def bytes_of(tensor: torch.Tensor) -> Bytes:
    """A tensor's bytes. They share its memory if it is contiguous and on the CPU."""
    flat = tensor.detach().cpu().contiguous()
    # A single element counts as contiguous whatever its stride, and `view` takes only a stride of 1.
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy()
