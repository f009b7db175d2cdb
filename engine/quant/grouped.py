"""The formats that published 4-bit safetensors take in a page. docs/quantisation.md has the layouts."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from pagemoe.pager.header import Spec
from pagemoe.quant.codes import GROUP
from pagemoe.quant.formats import E2M1, SCALES, Format, Unit


def unpacked(data: Tensor, bits: int) -> Tensor:
    """The levels along the last axis of bytes or words, from the lowest bits up, as `uint8`."""
    data = data.contiguous().view(torch.uint8)
    return data if bits == 8 else torch.stack([data & 15, data >> 4], dim=-1).flatten(-2)


@dataclass(frozen=True)
class GroupedInt(Format):
    """`(level - zero) * scale`, for each `block[1]` columns. Without zeros, the zero is the middle level."""

    cpu_decoder = "grouped.grouped_int"
    bits: int = 4  # or 8
    scale_type: torch.dtype = torch.float16
    has_zeros: bool = False

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"int{self.bits}-g{self.block[1]}"

    @property
    def gpu_decoder(self) -> str:  # type: ignore[override]
        return f"{'zeroed' if self.has_zeros else 'grouped'}{self.bits}"

    @property
    def suffixes(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("", SCALES, "_zeros") if self.has_zeros else ("", SCALES)

    @property
    def unit(self) -> Unit:  # type: ignore[override]
        return Unit(GROUP, GROUP * self.bits // 8)

    def specs(self, rows: int, columns: int) -> tuple[Spec, ...]:
        grid = rows, -(-columns // self.block[1])
        data = Spec((rows, columns * self.bits // 32), torch.int32)
        return (data, Spec(grid, self.scale_type), Spec(grid, torch.uint8))[: len(self.suffixes)]

    def dequantise(
        self, data: Tensor, scales: Tensor, zeros: Tensor | None = None, groups: Tensor | None = None
    ) -> Tensor:
        """`groups` gives each column's group, if they are not in order."""
        levels = unpacked(data, self.bits).float()
        groups = torch.arange(levels.shape[1], device=data.device) // self.block[1] if groups is None else groups
        levels -= 1 << self.bits - 1 if zeros is None else zeros.index_select(1, groups)
        return levels.mul_(scales.float().index_select(1, groups))

    def sample(self, rows: int, columns: int, generator: torch.Generator) -> tuple[Tensor, ...]:
        data, scales, *zeros = self.specs(rows, columns)
        random = partial(torch.randint, generator=generator, dtype=torch.uint8)
        sizes = torch.randn(scales.shape, generator=generator, dtype=torch.float32) / (16 << self.bits)
        levels = random(256, (rows, 4 * data.shape[1])).view(data.dtype)
        return levels, sizes.to(scales.dtype), *(random(1 << self.bits, spec.shape) for spec in zeros)


class Nvfp4(Format):
    """E2M1 values, with an E4M3 scale for each 16 and an fp32 factor for each row."""

    name, suffixes, unit, cpu_decoder = "nvfp4", ("", SCALES, "_factors"), Unit(GROUP, GROUP // 2), "grouped.nvfp4"
    gpu_decoder = "nvfp4"

    def specs(self, rows: int, columns: int) -> tuple[Spec, ...]:
        data, scales = Spec((rows, columns // 2), torch.uint8), Spec((rows, columns // 16), torch.float8_e4m3fn)
        return data, scales, Spec((rows, 1), torch.float32)

    def dequantise(self, data: Tensor, scales: Tensor, factors: Tensor) -> Tensor:
        table = torch.tensor([*E2M1, *(-value for value in E2M1)], dtype=torch.float32, device=data.device)
        values = table[unpacked(data, 4).int()].view(len(data), -1, 16)
        return (values * scales.float().unsqueeze(2)).flatten(1) * factors

    def sample(self, rows: int, columns: int, generator: torch.Generator) -> tuple[Tensor, ...]:
        data, scales, factors = self.specs(rows, columns)
        random = partial(torch.randint, generator=generator, dtype=torch.uint8)
        sizes = torch.rand(factors.shape, generator=generator, dtype=torch.float32) / 4096
        return random(256, data.shape), random(127, scales.shape).view(scales.dtype), sizes
