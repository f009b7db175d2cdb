"""ggml's block types, in plain torch. A row is a run of blocks, and each block holds its own scales."""

import functools
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from pagemoe.pager.header import Spec
from pagemoe.quant.formats import E2M1, Format, Unit

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
MXFP4_LEVELS = tuple(int(sign * 2 * value) for sign in (1, -1) for value in E2M1)  # doubled, to be whole


@dataclass(frozen=True)
class GgufFormat(Format):
    suffixes = ("",)
    halves: ClassVar[tuple[int, ...]] = (0,)  # where a block's fp16 scales start

    @property
    def gpu_decoder(self) -> str | None:  # type: ignore[override]
        return self.name

    def specs(self, rows: int, columns: int) -> tuple[Spec, ...]:
        return (Spec((rows, columns // self.unit.columns * self.unit.nbytes), torch.uint8),)

    def dequantise(self, data: Tensor) -> Tensor:
        return self.values(data.reshape(-1, self.unit.nbytes)).reshape(self.shape(data))

    def values(self, blocks: Tensor) -> Tensor:
        """The weights of `[blocks, bytes]`, in order."""
        raise NotImplementedError

    def sample(self, rows: int, columns: int, generator: torch.Generator) -> tuple[Tensor, ...]:
        count = rows * columns // self.unit.columns
        blocks = torch.randint(0, 256, (count, self.unit.nbytes), generator=generator, dtype=torch.uint8)
        self._tame(blocks, generator)
        return (blocks.view(rows, -1),)

    def _tame(self, blocks: Tensor, generator: torch.Generator) -> None:
        """Give random blocks finite scales."""
        for start in self.halves:
            scales = torch.randn(len(blocks), 1, generator=generator, dtype=torch.float32) / 512
            blocks[:, start : start + 2] = scales.half().view(torch.uint8)


def _half(blocks: Tensor, start: int) -> Tensor:
    return torch.stack([blocks[:, start], blocks[:, start + 1]], 1).view(torch.float16).float()


def _fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` bytes give their lowest `bits` bits, then their next, and so on."""
    runs = packed.unflatten(1, (-1, run))
    return torch.cat([runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], 2).flatten(1)


def _looked_up(nibbles: Tensor, table: tuple[int, ...]) -> Tensor:
    return _table(table, nibbles.device)[nibbles.long()]


@functools.cache
def _table(values: tuple[int, ...], device: torch.device) -> Tensor:
    """Kept, since a CUDA graph cannot capture the copy to the device."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=torch.float32, device=device)


def _scaled(levels: Tensor, scales: Tensor, minimums: Tensor | None = None) -> Tensor:
    """Each of `scales` serves an equal run of `levels`."""
    values = levels.unflatten(1, (scales.shape[1], -1)) * scales.unsqueeze(2)
    return values if minimums is None else values - minimums.unsqueeze(2)


class Q4_0(GgufFormat):
    name, unit, cpu_decoder = "Q4_0", Unit(32, 18), "gguf.q4_0"

    def values(self, blocks: Tensor) -> Tensor:
        return _half(blocks, 0) * (_fields(blocks[:, 2:], 4, 16).float() - 8)


class Q4_1(GgufFormat):
    name, unit, cpu_decoder, halves = "Q4_1", Unit(32, 20), "gguf.q4_1", (0, 2)

    def values(self, blocks: Tensor) -> Tensor:
        return _half(blocks, 0) * _fields(blocks[:, 4:], 4, 16) + _half(blocks, 2)


def _five_bits(packed: Tensor) -> Tensor:
    return _fields(packed[:, 4:], 4, 16) | _fields(packed[:, :4], 1, 1) << 4


class Q5_0(GgufFormat):
    name, unit, cpu_decoder = "Q5_0", Unit(32, 22), "gguf.q5_0"

    def values(self, blocks: Tensor) -> Tensor:
        return _half(blocks, 0) * (_five_bits(blocks[:, 2:]).float() - 16)


class Q5_1(GgufFormat):
    name, unit, cpu_decoder, halves = "Q5_1", Unit(32, 24), "gguf.q5_1", (0, 2)

    def values(self, blocks: Tensor) -> Tensor:
        return _half(blocks, 0) * _five_bits(blocks[:, 4:]) + _half(blocks, 2)


class Q8_0(GgufFormat):
    name, unit, cpu_decoder = "Q8_0", Unit(32, 34), "gguf.q8_0"

    def values(self, blocks: Tensor) -> Tensor:
        return _half(blocks, 0) * blocks[:, 2:].view(torch.int8)


class Q2_K(GgufFormat):
    name, unit, cpu_decoder, halves = "Q2_K", Unit(256, 84), "gguf.q2_k", (80, 82)

    def values(self, blocks: Tensor) -> Tensor:
        both, levels = blocks[:, :16], _fields(blocks[:, 16:80], 2, 32)
        return _scaled(levels, _half(blocks, 80) * (both & 15), _half(blocks, 82) * (both >> 4))


class Q3_K(GgufFormat):
    name, unit, cpu_decoder, halves = "Q3_K", Unit(256, 110), "gguf.q3_k", (108,)

    def values(self, blocks: Tensor) -> Tensor:
        levels = _fields(blocks[:, 32:96], 2, 32) | _fields(blocks[:, :32], 1, 32) << 2
        scales = _fields(blocks[:, 96:104], 4, 8) | _fields(blocks[:, 104:108], 2, 4) << 4
        return _scaled(levels.float() - 4, _half(blocks, 108) * (scales.float() - 32))


def _six_bit_scales(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Eight scales and eight minimums. The last four of each borrow the top bits of the first four's bytes."""
    scales, minimums, rest = blocks[:, 4:16].split(4, 1)
    scales = torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], 1)
    minimums = torch.cat([minimums & 63, rest >> 4 | minimums >> 6 << 4], 1)
    return _half(blocks, 0) * scales, _half(blocks, 2) * minimums


class Q4_K(GgufFormat):
    name, unit, cpu_decoder, halves = "Q4_K", Unit(256, 144), "gguf.q4_k", (0, 2)

    def values(self, blocks: Tensor) -> Tensor:
        return _scaled(_fields(blocks[:, 16:], 4, 32), *_six_bit_scales(blocks))


class Q5_K(GgufFormat):
    name, unit, cpu_decoder, halves = "Q5_K", Unit(256, 176), "gguf.q5_k", (0, 2)

    def values(self, blocks: Tensor) -> Tensor:
        levels = _fields(blocks[:, 48:], 4, 32) | _fields(blocks[:, 16:48], 1, 32) << 4
        return _scaled(levels, *_six_bit_scales(blocks))


class Q6_K(GgufFormat):
    name, unit, cpu_decoder, halves = "Q6_K", Unit(256, 210), "gguf.q6_k", (208,)

    def values(self, blocks: Tensor) -> Tensor:
        levels = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
        return _scaled(levels.float() - 32, _half(blocks, 208) * blocks[:, 192:208].view(torch.int8))


class IQ4_NL(GgufFormat):
    name, unit, cpu_decoder = "IQ4_NL", Unit(32, 18), "gguf.iq4_nl"

    def values(self, blocks: Tensor) -> Tensor:
        return _half(blocks, 0) * _looked_up(_fields(blocks[:, 2:], 4, 16), IQ4_LEVELS)


class IQ4_XS(GgufFormat):
    name, unit, cpu_decoder = "IQ4_XS", Unit(256, 136), "gguf.iq4_xs"

    def values(self, blocks: Tensor) -> Tensor:
        scales = _fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1) << 4
        return _scaled(_looked_up(_fields(blocks[:, 8:], 4, 16), IQ4_LEVELS), _half(blocks, 0) * (scales.float() - 32))


class MXFP4(GgufFormat):
    name, unit, cpu_decoder = "MXFP4", Unit(32, 17), "gguf.mxfp4"

    def values(self, blocks: Tensor) -> Tensor:
        return torch.exp2(blocks[:, :1].float() - 128) * _looked_up(_fields(blocks[:, 1:], 4, 16), MXFP4_LEVELS)

    def _tame(self, blocks: Tensor, generator: torch.Generator) -> None:
        blocks[:, 0] = blocks[:, 0] % 8 + 116


class _Grid(GgufFormat):
    """Indices into a grid that the `gguf` package holds. Where no kernel serves, it dequantises them on the CPU."""

    gpu_decoder = None

    def values(self, blocks: Tensor) -> Tensor:
        import gguf

        values = gguf.dequantize(blocks.cpu().numpy(), gguf.GGMLQuantizationType[self.name])
        return torch.from_numpy(values).to(blocks.device, torch.float32)


class IQ1_S(_Grid):
    name, unit, cpu_decoder = "IQ1_S", Unit(256, 50), "gguf_grids.iq1_s"


class IQ1_M(_Grid):
    name, unit, cpu_decoder = "IQ1_M", Unit(256, 56), "gguf_grids.iq1_m"

    def _tame(self, blocks: Tensor, generator: torch.Generator) -> None:
        blocks[:, 55] = blocks[:, 55] & 15 | 16  # the scale's top four bits


class IQ2_XXS(_Grid):
    name, unit, cpu_decoder = "IQ2_XXS", Unit(256, 66), "gguf_grids.iq2_xxs"


class IQ2_XS(_Grid):
    name, unit, cpu_decoder = "IQ2_XS", Unit(256, 74), "gguf_grids.iq2_xs"


class IQ2_S(_Grid):
    name, unit, cpu_decoder = "IQ2_S", Unit(256, 82), "gguf_grids.iq2_s"


class IQ3_XXS(_Grid):
    name, unit, cpu_decoder = "IQ3_XXS", Unit(256, 98), "gguf_grids.iq3_xxs"


class IQ3_S(_Grid):
    name, unit, cpu_decoder = "IQ3_S", Unit(256, 110), "gguf_grids.iq3_s"


# By ggml's number for the type.
FORMATS: dict[int, GgufFormat] = {
    2: Q4_0(),
    3: Q4_1(),
    6: Q5_0(),
    7: Q5_1(),
    8: Q8_0(),
    10: Q2_K(),
    11: Q3_K(),
    12: Q4_K(),
    13: Q5_K(),
    14: Q6_K(),
    16: IQ2_XXS(),
    17: IQ2_XS(),
    18: IQ3_XXS(),
    19: IQ1_S(),
    20: IQ4_NL(),
    21: IQ3_S(),
    22: IQ2_S(),
    23: IQ4_XS(),
    29: IQ1_M(),
    39: MXFP4(),
}
