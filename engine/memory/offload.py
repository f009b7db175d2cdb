"""Keeping each checkpointed layer's input in pinned host memory until backward needs it."""

import threading
import weakref
from collections import deque
from typing import Any

import torch
from torch import Tensor

from pagemoe.memory.needs import OFFLOADS_IN_FLIGHT
from pagemoe.memory.plan import Pages
from pagemoe.pager.copy_engine import CopyEngine
from pagemoe.pager.pinning import PinnedFrames
from pagemoe.pager.slots import Slot
from pagemoe.pager.workers import Transfer, Workers


class _Parked:
    """A tensor in a frame. `before` is the one that its pass parked last, and so will want next."""

    def __init__(self, like: Tensor, number: int, frame: Slot, before: "weakref.ref[_Parked] | None") -> None:
        self.number, self.frame, self.before, self.device = number, frame, before, like.device
        self.host = frame.buffer[: like.nbytes].view(like.dtype).view(like.shape)
        self.saving: Transfer | None = None
        self.arriving: tuple[Tensor, Transfer] | None = None


class Offload:
    """It has threads of its own, so that an activation never queues behind a layer of experts."""

    def __init__(self, copy_engine: CopyEngine, frames: Pages) -> None:
        self.frames, self._copy_engine, self._workers = frames, copy_engine, Workers()
        self._pinned = PinnedFrames(copy_engine, frames.nbytes)
        self._pinned.resize(frames.count)
        self._free = list(enumerate(self._pinned.frames))[::-1]  # taken in the order that they are pinned
        self._leaving: deque[Transfer] = deque()
        self._last = threading.local()

    def of(self, hidden: Tensor) -> torch.autograd.graph.saved_tensors_hooks:
        """Within this, autograd saves `hidden` on the host. What exceeds the plan stays on the device."""
        place = hidden.data_ptr(), hidden.shape  # the hooks outlive the call, and must not keep the tensor

        def pack(tensor: Tensor) -> Tensor | _Parked:
            fits = self._free and tensor.nbytes <= self.frames.nbytes and tensor.is_contiguous()
            return (
                self._park(tensor.detach()) if fits and (tensor.data_ptr(), tensor.shape) == place else tensor.detach()
            )

        return torch.autograd.graph.saved_tensors_hooks(pack, self._unpack)

    def close(self) -> None:
        """The frames of a pass that still awaits its backward stay valid, and pinned until it has gone."""
        if len(self._free) == self.frames.count:
            self._workers.close()
            self._pinned.resize(0)

    def _park(self, tensor: Tensor) -> _Parked:
        while len(self._leaving) >= OFFLOADS_IN_FLIGHT:  # each holds its tensor on the device until it has left
            self._leaving.popleft().result()
        parked = _Parked(tensor, *(frame := self._free.pop()), getattr(self._last, "parked", None))
        parked.saving = self._copy(parked.host, tensor, parked)
        self._leaving.append(parked.saving)
        self._last.parked = weakref.ref(parked)
        weakref.finalize(parked, self._free.append, frame)
        return parked

    def _unpack(self, saved: Any) -> Tensor:
        if not isinstance(saved, _Parked):
            return saved
        (tensor, job), saved.arriving = saved.arriving or self._fetch(saved), None
        if saved.before is not None and (before := saved.before()) is not None and before.arriving is None:
            before.arriving = self._fetch(before)
        for each in (saved.saving, job):
            assert each is not None
            each.result()
        return tensor

    def _fetch(self, parked: _Parked) -> tuple[Tensor, Transfer]:
        tensor = torch.empty_like(parked.host, device=parked.device)
        return tensor, self._copy(tensor, parked.host, parked)

    def _copy(self, target: Tensor, source: Tensor, parked: _Parked) -> Transfer:
        # Queued kernels may not have written the source yet, or may still use the memory that the target was given.
        ready, frame, number = self._copy_engine.mark(), parked.frame, parked.number

        def copy() -> None:
            self._pinned.wait(number)
            self._copy_engine.copy(target, source, ready)

        frame.job = self._workers.submit(copy, [frame.job])
        return frame.job
