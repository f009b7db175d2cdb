"""The CUDA calls that decoding makes. They are all here, so that everything else can be tested without a GPU."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

Work = Callable[[], None]


@dataclass(frozen=True, kw_only=True)
class Tiles:
    """How kernels divide their work. Each is a power of two."""

    matrix: tuple[int, int] = (8, 256)  # the rows of one program, and the columns that it takes at a time
    values: int = 1024  # of a row, for one program
    splits: int = 32  # programs that share the positions of one key head
    positions: int = 32  # that each takes at a time
    pullers: int = 64  # with `words`, these keep 1 MiB in flight over the link
    words: int = 4096


class Device(Protocol):
    tiles: Tiles

    def current(self) -> AbstractContextManager[Any]:
        """Every other call is made inside this."""

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None: ...

    def second_stream(self) -> AbstractContextManager[Any]:
        """Work queued inside this is ordered against the rest only by `mark` and `wait`."""

    def mark(self) -> Any:
        """An event that fires when the work queued so far on this stream has run."""

    def wait(self, event: Any) -> None:
        """Hold later work on this stream until the event fires."""

    def run(self, work: Work) -> None:
        """Queue its launches and torch's operations once, in order."""

    def capture(self, work: Work) -> Work:
        """Runs `work` once, then records it, and returns what queues a replay.

        Graphs share scratch memory and cuBLAS's workspace. So they must pass on results only in tensors made
        beforehand, and be dropped all at once.
        """

    def write(self, target: Tensor, values: np.ndarray) -> None:
        """Queue a copy. `values` may be changed as soon as this returns."""

    def read(self, source: Tensor) -> np.ndarray:
        """Wait for the work queued so far, and copy to the host."""


class CudaDevice:
    tiles = Tiles()

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # torch deals streams from a small pool for each priority, and these must never be the ones that copy pages.
        self._capturing, self._second = (torch.cuda.Stream(device, priority=-1) for _ in range(2))
        self._memory = torch.cuda.graph_pool_handle()

    def current(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self._device)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        kernel[grid](*arguments, **constants)

    def second_stream(self) -> AbstractContextManager[Any]:
        return torch.cuda.stream(self._second)

    def mark(self) -> Any:
        return torch.cuda.current_stream().record_event()

    def wait(self, event: Any) -> None:
        torch.cuda.current_stream().wait_event(event)

    def run(self, work: Work) -> None:
        work()

    def capture(self, work: Work) -> Work:
        torch.cuda.synchronize()
        with torch.cuda.stream(self._capturing):
            try:
                work()  # compiles the kernels, and gives cuBLAS a workspace for this stream
            finally:
                torch.cuda.synchronize()
            try:
                return _record(work, self._memory).replay
            except BaseException:
                with suppress(RuntimeError):  # only a capture that ends well frees the random generator for sampling
                    _record(lambda: torch.zeros(1, device=self._device), None)
                raise

    def write(self, target: Tensor, values: np.ndarray) -> None:
        target.copy_(torch.from_numpy(values), non_blocking=True)  # pageable memory is staged before this returns

    def read(self, source: Tensor) -> np.ndarray:
        return source.cpu().numpy()


def _record(work: Callable[[], Any], memory: Any) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with _no_collection():
        graph.capture_begin(pool=memory, capture_error_mode="thread_local")  # other threads go on copying and pinning
        try:
            work()
        except BaseException:
            with suppress(RuntimeError):  # this would say only that there was an earlier error
                graph.capture_end()
            raise
        graph.capture_end()
    return graph


@contextmanager
def _no_collection() -> Iterator[None]:
    """Collecting another model would free its graphs and unpin its memory, and either ends a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
