"""Copies over PCIe, between pinned host memory and a CUDA device."""

from typing import Any, Protocol

import torch


class CopyEngine(Protocol):
    device: torch.device

    def pin(self, memory: torch.Tensor) -> None: ...

    def unpin(self, memory: torch.Tensor) -> None: ...

    def mark(self) -> Any:
        """An event that fires when the compute queued so far has run."""

    def copy(self, target: torch.Tensor, source: torch.Tensor, after: Any) -> None:
        """Copy once the event `after` has fired, and return when the bytes have arrived. For worker threads."""


class CudaCopyEngine:
    """Copies run on a stream for each direction, so they overlap compute and each other."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._up, self._down = torch.cuda.Stream(device), torch.cuda.Stream(device)

    def pin(self, memory: torch.Tensor) -> None:
        # torch's pinned allocator rounds sizes up to a power of two. Registering pins the exact size.
        with torch.cuda.device(self.device):  # a new thread starts on the first GPU
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 0))

    def unpin(self, memory: torch.Tensor) -> None:
        with torch.cuda.device(self.device):
            torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(memory.data_ptr()))

    def mark(self) -> torch.cuda.Event:
        return torch.cuda.current_stream(self.device).record_event()

    def copy(self, target: torch.Tensor, source: torch.Tensor, after: torch.cuda.Event | None) -> None:
        stream = self._up if target.is_cuda else self._down
        if after is not None:
            # Waiting here rather than on the stream keeps copies for other slots moving.
            after.synchronize()
        # Leaving a stream alone selects the thread's first GPU again, which makes a context there.
        with torch.cuda.device(self.device), torch.cuda.stream(stream):
            target.copy_(source, non_blocking=True)
            arrived = stream.record_event()
        arrived.synchronize()
