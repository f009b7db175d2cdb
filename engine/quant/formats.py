"""The quantised formats, in plain torch. Kernels are held to `dequantise`. docs/quantisation.md has the layouts."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from pagemoe.pager.header import Spec
from pagemoe.quant import codes
from pagemoe.quant.codes import GROUP

SCALES = "_scales"  # a quantised matrix is two tensors: its own name holds the data, and this suffix the scales
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_REFITS = 3
_LARGEST_BLOCK = 1 << 20


@dataclass(frozen=True)
class Format:
    """A matrix is always `[out, in]` here, whichever way round the model keeps it."""

    name: ClassVar[str]
    code: ClassVar[int]
    per_byte: ClassVar[int] = 1
    block: tuple[int, int] = (1, GROUP)  # the rows and columns that share a scale

    def specs(self, rows: int, columns: int) -> tuple[Spec, Spec]:
        """Of the data and of the scales."""
        raise NotImplementedError

    def dequantise(self, data: Tensor, scales: Tensor) -> Tensor:
        """In fp32. `data` may be a run of rows that starts a block, with its scales."""
        raise NotImplementedError

    def quantise(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def sample(self, rows: int, columns: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """A random matrix in this format, to check a kernel with."""
        return self.quantise(torch.randn(rows, columns, generator=generator, dtype=torch.float32))


class Int8(Format):
    name, code = "int8", codes.INT8

    def specs(self, rows: int, columns: int) -> tuple[Spec, Spec]:
        return Spec((rows, columns), torch.int8), Spec((rows, 1), torch.float32)

    def dequantise(self, data: Tensor, scales: Tensor) -> Tensor:
        return data * scales

    def quantise(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        weight = weight.float()
        scales = weight.abs().amax(1, keepdim=True) / 127
        return (weight / scales.where(scales > 0, 1)).round_().to(torch.int8), scales


class Int4(Format):
    name, code, per_byte = "int4", codes.INT4, 2

    def specs(self, rows: int, columns: int) -> tuple[Spec, Spec]:
        return Spec((rows, columns // 2), torch.uint8), Spec((rows, columns // GROUP, 2), torch.bfloat16)

    def dequantise(self, data: Tensor, scales: Tensor) -> Tensor:
        packed = data.unflatten(1, (-1, GROUP // 2))
        scale, offset = scales.float().split(1, dim=2)
        return torch.addcmul(offset, torch.cat([packed & 15, packed >> 4], dim=2), scale).flatten(1)

    def quantise(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Starts from each group's range, then fits the scale and offset to the levels by least squares.

        Such a fit shrinks weights a little, and that error adds up over experts, so each row is then scaled back.
        """
        groups = weight.float().unflatten(1, (-1, GROUP))
        offset, mean = groups.amin(2, keepdim=True), groups.mean(2, keepdim=True)
        scale = (groups.amax(2, keepdim=True) - offset) / 15
        for _ in range(_REFITS):
            levels = _levels(groups, scale, offset)
            middle = levels.mean(2, keepdim=True)
            levels -= middle
            spread = torch.linalg.vecdot(levels, levels).clamp_(min=1e-6)
            scale = (torch.linalg.vecdot(levels, groups) / spread).unsqueeze(2)
            offset = mean - scale * middle
        levels, rows = _levels(groups, scale, offset), groups.flatten(1)
        kept = torch.linalg.vecdot(rows, torch.addcmul(offset, levels, scale).flatten(1))
        gain = (torch.linalg.vecdot(rows, rows) / kept).nan_to_num_(1, 1, 1)[:, None, None]
        low, high = levels.to(torch.uint8).chunk(2, dim=2)
        return (low | high << 4).flatten(1), (torch.cat([scale, offset], dim=2) * gain).bfloat16()


def _levels(groups: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
    return (groups - offset).div_(scale.where(scale > 0, 1)).round_().clamp_(0, 15)


class Mxfp4(Format):
    name, code, per_byte = "mxfp4", codes.MXFP4, 2

    def specs(self, rows: int, columns: int) -> tuple[Spec, Spec]:
        return Spec((rows, columns // 2), torch.uint8), Spec((rows, columns // GROUP), torch.uint8)

    def dequantise(self, data: Tensor, scales: Tensor) -> Tensor:
        table = torch.tensor([*_E2M1, *(-value for value in _E2M1)], dtype=torch.float32, device=data.device)
        values = table[torch.stack([data & 15, data >> 4], dim=2).int()].view(len(data), -1, GROUP)
        return (values * torch.exp2(scales.float() - 127).unsqueeze(2)).flatten(1)

    def sample(self, rows: int, columns: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        data, scales = self.specs(rows, columns)
        random = partial(torch.randint, generator=generator, dtype=torch.uint8)
        return random(0, 256, data.shape), random(120, 128, scales.shape)


class BlockFp8(Format):
    name, code = "fp8", codes.FP8

    def specs(self, rows: int, columns: int) -> tuple[Spec, Spec]:
        grid = -(-rows // self.block[0]), -(-columns // self.block[1])
        return Spec((rows, columns), torch.float8_e4m3fn), Spec(grid, torch.float32)

    def dequantise(self, data: Tensor, scales: Tensor) -> Tensor:
        rows, columns = (torch.arange(n, device=data.device) // b for n, b in zip(data.shape, self.block, strict=True))
        return scales.float().index_select(1, columns).index_select(0, rows).mul_(data.float())

    def sample(self, rows: int, columns: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        data, scales = self.specs(rows, columns)
        bits = torch.randint(0, 256, data.shape, generator=generator, dtype=torch.uint8)
        finite = bits.where(bits & 127 != 127, 0).view(data.dtype)
        return finite, torch.rand(scales.shape, generator=generator, dtype=torch.float32) / 64


def is_block(sizes: Any) -> bool:
    """Whether a value from a JSON file is the rows and columns of a block."""
    return (
        isinstance(sizes, list) and len(sizes) == 2 and all(type(n) is int and 0 < n <= _LARGEST_BLOCK for n in sizes)
    )


def format_named(name: str, block: tuple[int, int] = (1, GROUP)) -> Format:
    return {kind.name: kind for kind in (Int8, Int4, Mxfp4, BlockFp8)}[name](block)
