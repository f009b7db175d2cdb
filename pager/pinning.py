"""Pinning host memory in the background. It runs at about 2 GB/s, which would hold up the start of a large model."""

import threading
import warnings
import weakref

import torch

from pagemoe.pager.copy_engine import CopyEngine

PIECE_BYTES = 64 << 20  # other CUDA calls can stall while a piece is pinned


class PinnedFrames:
    """Pins frames in order, a piece at a time. A piece is whole frames, since a copy must not span two."""

    def __init__(self, copy_engine: CopyEngine, memory: torch.Tensor, frame_bytes: int) -> None:
        self.per_piece = max(1, PIECE_BYTES // max(1, frame_bytes))
        self.pieces = memory.split(self.per_piece * frame_bytes) if len(memory) else ()
        self._pinned: list[torch.Tensor] = []
        self._tried = [threading.Event() for _ in self.pieces]
        self.refused = self._closing = False
        self._unpin = weakref.finalize(self, _unpin, copy_engine, self._pinned)
        self._unpin.atexit = False
        self._thread = threading.Thread(target=self._pin, args=(copy_engine,), name="pagemoe-pin")
        self._thread.start()

    def wait(self, frame: int) -> None:
        """Until this frame is pinned, or never will be. Copies still work then, but slowly."""
        self._tried[frame // self.per_piece].wait()

    def complete(self) -> bool:
        """Waits for the end, and says whether every frame is pinned."""
        self._thread.join()
        return len(self._pinned) == len(self.pieces)

    def close(self) -> None:
        self._closing = True
        self._thread.join()
        self._unpin()

    def _pin(self, copy_engine: CopyEngine) -> None:
        try:
            for piece, tried in zip(self.pieces, self._tried, strict=True):
                if self._closing or not threading.main_thread().is_alive():
                    break
                copy_engine.pin(piece)
                self._pinned.append(piece)
                tried.set()
        except RuntimeError as error:
            self.refused = True
            warnings.warn(f"host memory could not all be pinned, so transfers will be slower: {error}", stacklevel=1)
        finally:
            for tried in self._tried:
                tried.set()


def _unpin(copy_engine: CopyEngine, pieces: list[torch.Tensor]) -> None:
    while pieces:
        copy_engine.unpin(pieces.pop())
