"""The quantised formats, in plain torch. Kernels are held to `dequantise`. docs/quantisation.md has the layouts."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from pagemoe.pager.header import Spec
from pagemoe.quant import codes
from pagemoe.quant.codes import GROUP

SCALES = "_scales"  # the usual suffix of a quantised matrix's second tensor
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_REFITS = 3
_LARGEST_BLOCK = 1 << 20


class Unit(NamedTuple):
    """The shortest run of a row that decodes alone."""

    columns: int
    nbytes: int  # in the format's first tensor


@dataclass(frozen=True)
class Format:
    """All that is known of a way to store a matrix, which is `[out, in]` here whichever way the model keeps it.

    Methods take and return a tensor for each of `suffixes`, of which there are up to three. The first has a row for
    each of the matrix's, the second one for each `block[0]` rows, and the third one for each equal run of rows.
    """

    name: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]] = ("", SCALES)  # a page holds a matrix's tensors under its name and these
    unit: ClassVar[Unit]
    cpu_decoder: ClassVar[str | None] = None  # "module.function" in `kernels.cpu`; without one, torch dequantises
    gpu_decoder: ClassVar[str | None] = None  # its branch in `kernels.triton.formats`
    block: tuple[int, int] = (1, GROUP)  # the rows and columns that share a scale

    def specs(self, rows: int, columns: int) -> tuple[Spec, ...]:
        raise NotImplementedError

    def dequantise(self, *tensors: Any, **named: Any) -> Tensor:
        """In fp32. The tensors may be a run of rows that starts a block."""
        raise NotImplementedError

    def quantise(self, weight: Tensor) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def sample(self, rows: int, columns: int, generator: torch.Generator) -> tuple[Tensor, ...]:
        """A random matrix in this format, to check a kernel with."""
        return self.quantise(torch.randn(rows, columns, generator=generator, dtype=torch.float32))

    def shape(self, data: Spec | Tensor) -> tuple[int, int]:
        """The matrix's, from its first tensor."""
        rows, width = data.shape
        return rows, width * data.dtype.itemsize * self.unit.columns // self.unit.nbytes


# The formats of a layer's experts: one for all projections, or one for each by name. None is dense.
LayerFormat = Format | Mapping[str, Format | None] | None


def format_for(formats: LayerFormat, projection: str) -> Format | None:
    return formats.get(projection) if isinstance(formats, Mapping) else formats


@dataclass(frozen=True)
class Dense(Format):
    """Weights that are not quantised, as the CPU kernels see them."""

    name, suffixes, cpu_decoder = "dense", ("",), "decoders.dense"
    kind: int = codes.F32

    @property
    def unit(self) -> Unit:  # type: ignore[override]
        return Unit(GROUP, GROUP * (4 if self.kind == codes.F32 else 2))

    def dequantise(self, data: Tensor) -> Tensor:
        return data.float()

    def quantise(self, weight: Tensor) -> tuple[Tensor]:
        return (weight.to({codes.F32: torch.float32, codes.BF16: torch.bfloat16, codes.F16: torch.float16}[self.kind]),)


class Int8(Format):
    name, unit, cpu_decoder, gpu_decoder = "int8", Unit(GROUP, GROUP), "decoders.int8", "int8"

    def specs(self, rows: int, columns: int) -> tuple[Spec, Spec]:
        return Spec((rows, columns), torch.int8), Spec((rows, 1), torch.float32)

    def dequantise(self, data: Tensor, scales: Tensor) -> Tensor:
        return data * scales

    def quantise(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        weight = weight.float()
        scales = weight.abs().amax(1, keepdim=True) / 127
        return (weight / scales.where(scales > 0, 1)).round_().to(torch.int8), scales


class Int4(Format):
    name, unit, cpu_decoder, gpu_decoder = "int4", Unit(GROUP, GROUP // 2), "decoders.int4", "int4"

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
    name, unit, cpu_decoder, gpu_decoder = "mxfp4", Unit(GROUP, GROUP // 2), "decoders.mxfp4", "mxfp4"

    def specs(self, rows: int, columns: int) -> tuple[Spec, Spec]:
        return Spec((rows, columns // 2), torch.uint8), Spec((rows, columns // GROUP), torch.uint8)

    def dequantise(self, data: Tensor, scales: Tensor) -> Tensor:
        table = torch.tensor([*E2M1, *(-value for value in E2M1)], dtype=torch.float32, device=data.device)
        values = table[torch.stack([data & 15, data >> 4], dim=2).int()].view(len(data), -1, GROUP)
        return (values * torch.exp2(scales.float() - 127).unsqueeze(2)).flatten(1)

    def sample(self, rows: int, columns: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        data, scales = self.specs(rows, columns)
        random = partial(torch.randint, generator=generator, dtype=torch.uint8)
        return random(0, 256, data.shape), random(120, 128, scales.shape)


class BlockFp8(Format):
    name, unit, cpu_decoder, gpu_decoder = "fp8", Unit(GROUP, GROUP), "decoders.fp8", "fp8"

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


STORABLE = Int8, Int4, Mxfp4, BlockFp8  # what a store may hold


def format_named(name: str, block: tuple[int, int] = (1, GROUP)) -> Format:
    return {kind.name: kind for kind in STORABLE}[name](block)
