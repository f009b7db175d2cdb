"""Pinning host memory in the background. It runs at about 2 GB/s, which would hold up the start of a large model."""

import threading
import warnings
import weakref
from dataclasses import dataclass, field

import torch

from pagemoe.pager.copy_engine import CopyEngine
from pagemoe.pager.slots import Slot, allocate_slots

PIECE_BYTES = 64 << 20  # other CUDA calls can stall while a piece is pinned


@dataclass(eq=False)
class Piece:
    """Whole frames, since a copy must not span two pieces."""

    memory: torch.Tensor
    first: int  # the number of its first frame
    tried: threading.Event = field(default_factory=threading.Event)
    pinned: bool = False


class PinnedFrames:
    """Frames that are pinned in order, a piece at a time. Those that a new size keeps are not touched."""

    def __init__(self, copy_engine: CopyEngine, frame_bytes: int) -> None:
        self.frames: list[Slot] = []
        self.pieces: list[Piece] = []
        self.piece_of: list[Piece] = []  # for each frame
        self.refused = self._stopping = False
        self._copy_engine, self._frame_bytes = copy_engine, frame_bytes
        self._thread: threading.Thread | None = None
        weakref.finalize(self, _unpin, copy_engine, self.pieces, 0).atexit = False

    def kept_by(self, count: int) -> int:
        """How many frames would stay as they are, if there were to be this many."""
        return self.piece_of[count].first if count < len(self.frames) else len(self.frames)

    def resize(self, count: int) -> None:
        """No transfer may be using a frame that goes."""
        self._stopping, kept = True, self.kept_by(count)
        self.complete()
        _unpin(self._copy_engine, self.pieces, kept)
        del self.frames[kept:], self.piece_of[kept:]
        most = max(1, PIECE_BYTES // max(1, self._frame_bytes))
        for first in range(kept, count, most):
            memory, frames = allocate_slots(min(most, count - first), self._frame_bytes, torch.device("cpu"))
            self.pieces.append(Piece(memory, first))
            self.frames += frames
            self.piece_of += [self.pieces[-1]] * len(frames)
        self._stopping = False
        if waiting := [piece for piece in self.pieces if not piece.tried.is_set()]:
            self._thread = threading.Thread(target=self._pin, args=(waiting,), name="pagemoe-pin")
            self._thread.start()

    def wait(self, frame: int) -> None:
        """Until this frame is pinned, or never will be. Copies still work then, but slowly."""
        self.piece_of[frame].tried.wait()

    def complete(self) -> bool:
        """Waits for the end, and says whether every frame is pinned."""
        if self._thread is not None:
            self._thread.join()
        return all(piece.pinned for piece in self.pieces)

    def _pin(self, pieces: list[Piece]) -> None:
        try:
            for piece in pieces:
                if self._stopping or self.refused or not threading.main_thread().is_alive():
                    break
                self._copy_engine.pin(piece.memory)
                piece.pinned = True
                piece.tried.set()
        except RuntimeError as error:
            self.refused = True
            warnings.warn(f"host memory could not all be pinned, so transfers will be slower: {error}", stacklevel=1)
        finally:
            for piece in () if self._stopping else pieces:
                piece.tried.set()


def _unpin(copy_engine: CopyEngine, pieces: list[Piece], kept: int) -> None:
    while pieces and pieces[-1].first >= kept:
        if (piece := pieces.pop()).pinned:
            copy_engine.unpin(piece.memory)
