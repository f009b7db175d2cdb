"""Tensors stored narrow, or on disk, and worked on in fp32 a block at a time."""

import functools
from types import EllipsisType

import numpy as np
import torch
from torch import Tensor

from pagemoe.pager.spill_file import Rows
from pagemoe.seeds import derive_seed

Index = slice | EllipsisType
NOISE_RUN = 1 << 20


@functools.cache
def _noise(device: torch.device) -> Tensor:
    """Every 16-bit value equally often, shuffled. `RandomState` gives the same order in every numpy release."""
    values = (np.arange(2 * NOISE_RUN, dtype=np.int32) & 0xFFFF).astype(np.int32)
    np.random.RandomState(0).shuffle(values)
    return torch.from_numpy(values).to(device)


def noise_for(count: int, device: torch.device, *seed: int | str) -> Tensor:
    """At most `NOISE_RUN` values."""
    start = derive_seed(*seed) % NOISE_RUN
    return _noise(device)[start : start + count]


def round_stochastically(block: Tensor, *seed: int | str) -> Tensor:
    """Round contiguous fp32 values in place to ones that bf16 holds, up or down so that the mean is kept.

    Drawing a random number for each weight would cost more than the whole update, so the noise
    is a seeded stretch of one fixed table.
    """
    for number, bits in enumerate(block.view(-1).view(torch.int32).split(NOISE_RUN)):
        bits.add_(noise_for(len(bits), block.device, *seed, number)).bitwise_and_(-0x10000)
    return block


class Operand:
    """One tensor during one update. `seed` names it, and so decides how it is rounded."""

    def __init__(self, rows: Rows, work: torch.dtype, device: torch.device, seed: tuple[int | str, ...]) -> None:
        self.rows, self.shape = rows, tuple(rows.shape)
        self.mirror: Tensor | None = None  # for master weights: the narrow copy that the model computes with
        self.factor = 1.0
        self.device, self._work, self.seed = device, work, seed
        self._last: tuple[Index, Tensor] | None = None

    def read(self, index: Index) -> Tensor:
        """These rows times `factor`. Change them only in order to `write` them."""
        if self._last is None or self._last[0] != index:
            block = self.rows[index].to(self.device, self._work).contiguous()
            if self.factor != 1.0:
                block = block * self.factor if self.rows.dtype == self._work else block.mul_(self.factor)
            self._last = index, block
        return self._last[1]

    def write(self, index: Index, block: Tensor) -> None:
        if self.mirror is not None:
            self.mirror[index] = block
        if self.rows.dtype == torch.bfloat16:
            round_stochastically(block, *self.seed, index.start if isinstance(index, slice) else 0)
        self.rows[index] = block

    # The rest is for kernels, which widen, scale and round for themselves.

    @property
    def is_on_device(self) -> bool:
        return isinstance(self.rows, Tensor) and self.rows.device == self.device

    def stored(self, index: Index) -> Tensor:
        """These rows on the device, in their own dtype. After changing them, call `put_back`."""
        return self.rows[index].to(self.device).contiguous()

    def put_back(self, index: Index, block: Tensor) -> None:
        if not self.is_on_device or self.rows[index].data_ptr() != block.data_ptr():
            self.rows[index] = block
        # A kernel writes behind autograd's back, and a save finds the tensors that changed by this counter.
        torch.autograd.graph.increment_version([t for t in (self.rows, self.mirror) if isinstance(t, Tensor)])

    def kernel_seed(self) -> int:
        return derive_seed(*self.seed) % 2**31
