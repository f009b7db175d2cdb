"""Cross-entropy through a linear head, a tile of logits at a time, in buffers that every tile reuses.

A tile has many rows and part of the vocabulary, so its products are efficient however large the vocabulary is. Both
gradients are summed in fp32, and the head's needs a sum only for the part in hand.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from pagemoe.kernels.precision import at_least_fp32, needs_widening
from pagemoe.memory.needs import LOSS_CHUNK_ELEMENTS, LOSS_COLUMNS
from pagemoe.pager import interrupts

TILE_ROWS = 2048
_CPU_SHARE = 4  # of the plan's tile. A smaller one stays in the cache, and a CPU pays nothing for more launches


@dataclass(frozen=True)
class Squash:
    """What a family does to its head's products: `cap * tanh(scale * x / cap)`, or with no cap `scale * x`."""

    scale: float = 1.0
    cap: float | None = None

    def apply_(self, x: Tensor) -> Tensor:
        if self.cap is not None:
            return x.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return x if self.scale == 1 else x.mul_(self.scale)


def tiled_loss(rows: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, squash: Squash) -> Tensor:
    """The sum over `rows`, each of which has a target."""
    return _TiledLoss.apply(in_product_dtype(rows, weight), weight, bias, targets, squash)


def in_product_dtype(rows: Tensor, weight: Tensor) -> Tensor:
    kind = rows.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
    return rows.to(torch.float32 if needs_widening(dtype, rows.device) else dtype)


def _spans(length: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


class Tiles:
    def __init__(self, rows: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, squash: Squash) -> None:
        self._rows, self._weight, self._bias, self._targets, self._squash = rows, weight, bias, targets, squash
        self.wide = at_least_fp32(rows.dtype)
        height = max(1, -(-len(rows) // max(1, -(-len(rows) // TILE_ROWS))))  # all alike, so none is a sliver
        elements = LOSS_CHUNK_ELEMENTS // (_CPU_SHARE if rows.is_cpu else 1)
        width = min(LOSS_COLUMNS, len(weight), max(1, elements // TILE_ROWS) * (TILE_ROWS // height))
        self.chunks, self._parts = _spans(len(rows), height), _spans(len(weight), width)
        self._buffers: dict[tuple[str, torch.dtype], Tensor] = {}

    def buffer(self, name: str, dtype: torch.dtype, height: int, width: int) -> Tensor:
        """The first use of each is the largest."""
        if (name, dtype) not in self._buffers:
            self._buffers[name, dtype] = self._rows.new_empty(height * width, dtype=dtype)
        return self._buffers[name, dtype][: height * width].view(height, width)

    def cast(self, name: str, matrix: Tensor, dtype: torch.dtype) -> Tensor:
        return matrix if matrix.dtype == dtype else self.buffer(name, dtype, *matrix.shape).copy_(matrix)

    def parts(self) -> Iterator[tuple[slice, Tensor]]:
        """Of the vocabulary, with their rows of the head."""
        return ((part, self.cast("head", self._weight[part], self._rows.dtype)) for part in self._parts)

    def logits(self, chunk: slice, part: slice, head: Tensor) -> Tensor:
        interrupts.check()
        rows = self._rows[chunk]
        tile = torch.mm(rows, head.T, out=self.buffer("tile", rows.dtype, len(rows), len(head)))
        tile = self.cast("tile", tile, self.wide)
        return self._squash.apply_(tile if self._bias is None else tile.add_(self._bias[part]))

    def places(self, chunk: slice, part: slice) -> tuple[Tensor, Tensor]:
        """A column of the tile for each row, and whether that is the row's target."""
        columns = self._targets[chunk, None] - part.start
        inside = columns.clamp(0, part.stop - part.start - 1)
        return inside, inside == columns

    def minus_targets_(self, probabilities: Tensor, chunk: slice, part: slice) -> Tensor:
        """The cross-entropy's gradient for a tile."""
        columns, hit = self.places(chunk, part)
        return probabilities.scatter_(1, columns, probabilities.gather(1, columns) - hit.to(self.wide))

    def gradients(
        self, wanted: Sequence[bool], derive: Callable[[Tensor, slice, slice], Tensor], factor: Tensor
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """Of the rows, the weight and the bias. `derive` turns a tile of logits into its gradient over `factor`."""
        rows, weight, bias, squash = self._rows, self._weight, self._bias, self._squash
        d_rows = torch.zeros_like(rows, dtype=self.wide) if wanted[0] else None
        d_weight = torch.empty_like(weight) if wanted[1] else None
        d_bias = torch.zeros_like(bias, dtype=self.wide) if bias is not None and wanted[2] else None
        factor = factor * squash.scale  # applied to the fp32 sums, where it cannot underflow
        with torch.autocast(rows.device.type, enabled=False):
            for part, head in self.parts():
                d_head = None if d_weight is None else self.buffer("sum", self.wide, *head.shape).zero_()
                for chunk in self.chunks:
                    logits, slopes = self.logits(chunk, part, head), None
                    if squash.cap is not None:
                        slopes = torch.square(logits, out=self.buffer("slopes", self.wide, *logits.shape))
                        slopes.mul_(-(squash.cap**-2)).add_(1)
                    d_logits = derive(logits, chunk, part)
                    d_logits = d_logits if slopes is None else d_logits.mul_(slopes)
                    if d_bias is not None:
                        d_bias[part] += d_logits.sum(0)
                    d_logits = self.cast("tile", d_logits, rows.dtype)
                    if d_rows is not None:
                        self.add_product("rows", d_rows[chunk], d_logits, head)
                    if d_head is not None:
                        self.add_product("part", d_head, d_logits.T, rows[chunk])
                if d_weight is not None and d_head is not None:
                    d_weight[part] = d_head.mul_(factor)
        d_rows = None if d_rows is None else d_rows.mul_(factor).to(rows.dtype)
        return d_rows, d_weight, None if d_bias is None or bias is None else d_bias.mul_(factor).to(bias.dtype)

    def add_product(self, name: str, total: Tensor, left: Tensor, right: Tensor) -> None:
        if total.dtype == left.dtype:
            total.addmm_(left, right)
        else:
            product = torch.mm(left, right, out=self.buffer(name, left.dtype, *total.shape))
            total.add_(self.cast(name, product, total.dtype))


class _TiledLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, squash: Squash) -> Tensor:
        tiles = Tiles(rows, weight, bias, targets, squash)
        totals = rows.new_full((len(rows), 1), -torch.inf, dtype=tiles.wide)  # each row's log-sum-exp
        picked = torch.zeros_like(totals)
        with torch.autocast(rows.device.type, enabled=False):
            for part, head in tiles.parts():
                for chunk in tiles.chunks:
                    logits, (columns, hit) = tiles.logits(chunk, part, head), tiles.places(chunk, part)
                    picked[chunk] = logits.gather(1, columns).where(hit, picked[chunk])
                    peaks = logits.amax(1, keepdim=True)
                    sums = logits.sub_(peaks).exp_().sum(1, keepdim=True)
                    totals[chunk] = torch.logaddexp(totals[chunk], sums.log_().add_(peaks))
        ctx.save_for_backward(rows, weight, bias, targets, totals)
        ctx.squash = squash
        return (totals - picked).sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, bias, targets, totals = ctx.saved_tensors
        tiles = Tiles(rows, weight, bias, targets, ctx.squash)

        def derive(logits: Tensor, chunk: slice, part: slice) -> Tensor:
            return tiles.minus_targets_(logits.sub_(totals[chunk]).exp_(), chunk, part)

        return *tiles.gradients(ctx.needs_input_grad, derive, d_loss), None, None
