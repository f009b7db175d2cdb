"""Slots: equal pieces of one allocation, each holding a page."""

from typing import Any

import torch

from pagemoe.pager.buffers import aligned_bytes
from pagemoe.pager.layout import PageLayout, Tensors
from pagemoe.pager.workers import Transfer


class Slot:
    __slots__ = ("_views", "address", "buffer", "index", "job", "read", "used")

    def __init__(self, index: int, buffer: torch.Tensor) -> None:
        self.index, self.buffer, self.address = index, buffer, buffer.data_ptr()
        self.job: Transfer | None = None  # the last transfer to or from this slot; the next must follow it
        self.read: Transfer | None = None  # on a GPU, the disk read that `job` waits for
        self.used: Any = None  # on a GPU, the event after the last kernel that touched this slot
        self._views: dict[PageLayout, Tensors] = {}

    @property
    def idle(self) -> bool:
        return self.job is None or self.job.done()

    def views(self, layout: PageLayout) -> Tensors:
        if layout not in self._views:
            with torch.inference_mode(False):
                self._views[layout] = layout.views(self.buffer)
        return self._views[layout]


def allocate_slots(count: int, size: int, device: torch.device) -> tuple[torch.Tensor, list[Slot]]:
    """One allocation, and the slots cut from it."""
    # Slots outlive the call that first needs them, which may be in inference mode.
    with torch.inference_mode(False):
        if device.type == "cpu":
            memory = torch.from_numpy(aligned_bytes(count * size))
        else:
            torch.cuda.empty_cache()  # or an earlier plan's slots stay reserved, and are split up by small tensors
            memory = torch.empty(count * size, dtype=torch.uint8, device=device)
        return memory, [Slot(index, memory[index * size : (index + 1) * size]) for index in range(count)]


def drain(slots: list[Slot]) -> None:
    """Wait until no transfer touches these slots."""
    for slot in slots:
        if slot.job is not None:
            slot.job.exception()
