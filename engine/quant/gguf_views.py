"""Formats for the matrices that transformers lays out otherwise than a GGUF does. No weight is quantised again."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from pagemoe.pager.header import Spec
from pagemoe.quant.codes import GROUP
from pagemoe.quant.formats import Format, Unit
from pagemoe.quant.gguf import GgufFormat


@dataclass(frozen=True)
class HeadOrder:
    """A dimension that a file holds as `[repeats, heads, width]`, and the model as `[heads, repeats, width]`."""

    heads: int
    repeats: int
    width: int

    def restore(self, tensor: Tensor, dim: int = 0) -> Tensor:
        split = tensor.unflatten(dim, (self.repeats, self.heads, self.width))
        return split.transpose(dim, dim + 1).flatten(dim, dim + 2)


@dataclass(frozen=True, kw_only=True)
class Regrouped(GgufFormat):
    """Blocks that span several heads. A unit has one block of each repeat, and its columns are put in `order`."""

    inner: GgufFormat
    order: HeadOrder

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.inner.name

    @property
    def unit(self) -> Unit:  # type: ignore[override]
        columns = self.order.heads * self.order.repeats * self.order.width
        return Unit(columns, columns // self.inner.unit.columns * self.inner.unit.nbytes)

    @property
    def cpu_decoder(self) -> str | None:  # type: ignore[override]
        return "gguf.regrouped" if self.inner.cpu_decoder and self.order.width % GROUP == 0 else None

    @property
    def gpu_decoder(self) -> str | None:  # type: ignore[override]
        return self.inner.gpu_decoder

    def values(self, blocks: Tensor) -> Tensor:
        return self.order.restore(self.inner.dequantise(blocks), 1)

    def sample(self, rows: int, columns: int, generator: torch.Generator) -> tuple[Tensor, ...]:
        return self.inner.sample(rows, columns, generator)


def with_columns_restored(format: GgufFormat, order: HeadOrder) -> tuple[GgufFormat, HeadOrder] | None:
    """The format of such a matrix once whole blocks have moved, and the order in which to move its bytes."""
    run = math.lcm(format.unit.columns, order.width)
    runs, rest = divmod(order.heads * order.width, run)
    if rest:  # a block spans two repeats
        return None
    moved = HeadOrder(runs, order.repeats, run // format.unit.columns * format.unit.nbytes)
    within = HeadOrder(run // order.width, order.repeats, order.width)
    return (format if within.heads == 1 else Regrouped(inner=format, order=within)), moved


@dataclass(frozen=True, kw_only=True)
class Mixed(Format):
    """Rows of two types, as when gate and up differ. They are padded to one length, and a byte says each one's type."""

    suffixes = ("", "_types")
    kinds: tuple[GgufFormat, GgufFormat]

    @property
    def name(self) -> str:  # type: ignore[override]
        return " and ".join(kind.name for kind in self.kinds)

    @property
    def unit(self) -> Unit:  # type: ignore[override]
        columns = max(kind.unit.columns for kind in self.kinds)
        return Unit(columns, max(kind.specs(1, columns)[0].nbytes for kind in self.kinds))

    @property
    def cpu_decoder(self) -> str | None:  # type: ignore[override]
        return "gguf.mixed" if all(kind.cpu_decoder for kind in self.kinds) else None

    def specs(self, rows: int, columns: int) -> tuple[Spec, ...]:
        return Spec((rows, columns // self.unit.columns * self.unit.nbytes), torch.uint8), Spec((rows, 1), torch.uint8)

    def padded(self, parts: list[Tensor]) -> list[Tensor]:
        width = max(part.shape[1] for part in parts)
        return [F.pad(part, (0, width - part.shape[1])) for part in parts]

    def types(self, counts: list[int]) -> list[Tensor]:
        """For so many rows of the first kind, and of the second."""
        return [torch.full((count, 1), number, dtype=torch.uint8) for number, count in enumerate(counts)]

    def dequantise(self, data: Tensor, types: Tensor) -> Tensor:
        weights = data.new_empty(self.shape(data), dtype=torch.float32)
        for number, kind in enumerate(self.kinds):
            if (chosen := types[:, 0] == number).any():
                weights[chosen] = kind.dequantise(data[chosen, : kind.specs(1, weights.shape[1])[0].nbytes])
        return weights

    def sample(self, rows: int, columns: int, generator: torch.Generator) -> tuple[Tensor, ...]:
        counts = [rows // 2, rows - rows // 2]
        parts = [kind.sample(count, columns, generator)[0] for kind, count in zip(self.kinds, counts, strict=True)]
        return torch.cat(self.padded(parts)), torch.cat(self.types(counts))
