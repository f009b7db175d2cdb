"""The host tier: pinned memory between the disk and a GPU's slots."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from pagemoe.pager.copy_engine import CopyEngine
from pagemoe.pager.disk_tier import DiskTier
from pagemoe.pager.layout import Key
from pagemoe.pager.page_table import PageTable
from pagemoe.pager.pinning import PinnedFrames
from pagemoe.pager.slots import Slot, drain
from pagemoe.pager.workers import Transfer, Workers, wait_for


class HostCache:
    """Stands in for a `DiskTier`, and keeps in its frames what passes through.

    Only transfers touch a frame, and each follows the one before, so a frame can be reassigned while
    it is busy. It is referenced in the table meanwhile only so that idle frames are taken first.
    """

    def __init__(self, store: DiskTier, workers: Workers, copy_engine: CopyEngine, frame_bytes: int) -> None:
        self.table, self.pinned = PageTable(), PinnedFrames(copy_engine, frame_bytes)
        self._store, self._workers, self._copy_engine, self._frames = store, workers, copy_engine, self.pinned.frames
        self._fills: dict[int, Transfer | None] = {}
        self._busy: list[int] = []

    def resize(self, frames: int, *, keep: bool = True) -> None:
        """Frames that stay keep their pages. The others write theirs to the store, if they are dirty and `keep`."""
        if frames == len(self._frames):
            return
        kept = self.pinned.kept_by(frames)
        for key in sorted(self.table.dirty) if keep else ():
            if self.table.slot_of[key] >= kept:
                self._store.save(key, self._frames[self.table.slot_of[key]])
        self._settle()
        self.table.resize(kept)
        self.pinned.resize(frames)
        self.table.resize(frames)

    def hold(self, keys: Sequence[Key]) -> list[int]:
        """Read in whichever of these pages are missing, and return the frame of each. They must all fit."""
        self._settle()
        indices = [self._holding(key) for key in keys]
        for index in indices:
            if (fill := self._fills[index]) is not None and (error := wait_for(fill)) is not None:
                raise error
        return indices

    def load(self, key: Key, slot: Slot, *, guess: bool = False) -> None:
        index = self._holding(key)
        fill, used = self._fills[index], slot.used
        slot.read = fill
        target, source = self._ends(key, slot, index)

        def upload() -> None:
            if fill is not None:
                fill.result()
            self._copy(index, target, source, used)

        self._submit(upload, slot, index, vital=False)

    def save(self, key: Key, slot: Slot) -> None:
        index, used = self._frame_for(key), slot.used
        source, target = self._ends(key, slot, index)
        self._fills[index] = None
        self.table.dirty.add(key)
        self._submit(lambda: self._copy(index, target, source, used), slot, index, vital=True)

    def forget(self, key: Key) -> None:
        self.table.drop(key)
        self._store.forget(key)

    def _settle(self) -> None:
        drain(self._frames)
        while self._busy:
            self.table.unref(self._busy.pop())

    def _holding(self, key: Key) -> int:
        index = self.table.slot_of.get(key)
        if index is None or _failed(self._fills[index]):
            index = self._frame_for(key)
            self._store.load(key, self._frames[index], on_a_thread=True)
            self._fills[index] = self._frames[index].job
        return index

    def _copy(self, index: int, target: torch.Tensor, source: torch.Tensor, after: Any) -> None:
        self.pinned.wait(index)
        self._copy_engine.copy(target, source, after)

    def _ends(self, key: Key, slot: Slot, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        size = self._store.layers[key[0]].layout.nbytes
        return slot.buffer[:size], self._frames[index].buffer[:size]

    def _submit(self, work: Callable[[], None], slot: Slot, index: int, *, vital: bool) -> None:
        frame = self._frames[index]
        slot.job = frame.job = self._workers.submit(work, (slot.job, frame.job), vital=vital)
        if index not in self._busy:
            self.table.ref(index)
            self._busy.append(index)

    def _frame_for(self, key: Key) -> int:
        if key in self.table.slot_of:
            return self.table.slot_of[key]
        while self._busy and (len(self._busy) == len(self._frames) or self._frames[self._busy[0]].idle):
            self.table.unref(self._busy.pop(0))
        index = self.table.victim()
        assert index is not None
        previous = self.table.key_of[index]
        if previous is not None and previous in self.table.dirty:
            self._store.save(previous, self._frames[index])
            self.table.dirty.discard(previous)
        self.table.place(key, index)
        return index


def _failed(job: Transfer | None) -> bool:
    return job is not None and job.done() and job.exception() is not None
