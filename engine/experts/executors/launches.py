"""A wave: some of a layer's experts, all in their slots, and the launches that compute for them together."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pagemoe.experts.maths import LORA_A
from pagemoe.kernels import backends
from pagemoe.kernels.matrix import Matrix
from pagemoe.kernels.triton import formats, grouped
from pagemoe.pager.layout import Tensors
from pagemoe.pager.pool import Page

_NORM_PARTS, _NORM_STEP = 32, 2048
_NARROW = 32  # the tile for an adapter's rank


class Tiling(NamedTuple):
    """Never tuned at run time, since the order of each sum follows from it. It fits 99 KiB of shared memory."""

    side: int
    depth: int
    warps: int

    @classmethod
    def of(cls, dtype: torch.dtype) -> "Tiling":
        # fp32 is multiplied exactly, and so without tensor cores.
        return cls(64, 32, 4) if dtype == torch.float32 else cls(128, 64, 8)

    def covering(self, size: int, *, gate_gradient: bool = False) -> int:
        """The gate's gradient holds four values for each output, and would spill a whole tile out of registers."""
        return _NARROW if size <= _NARROW else self.side // 2 if gate_gradient else self.side

    def tiles(self, size: int, *, gate_gradient: bool = False) -> int:
        return -(-size // self.covering(size, gate_gradient=gate_gradient))


class Member(NamedTuple):
    expert: int
    start: int  # among the layer's sorted assignments
    load: int
    page: Tensors  # weights, then any adapters
    gradient: Page | None


class Rows(NamedTuple):
    """A contiguous matrix. `places` has the row of each sorted assignment; without it, this is the wave's scratch."""

    values: Tensor
    places: Tensor | None = None


class Adapter(NamedTuple):
    low: Tensor  # scratch, [rows, rank]
    matrix: Tensor  # [outputs, rank]


class GateGradient(NamedTuple):
    gate_up: Tensor  # scratch, replaced by its gradient
    assignments: Tensor  # sorted
    factors: Tensor  # by assignment
    dots: Tensor  # [assignments, tiles]: the gradient of `factors`, in parts


class Wave:
    """Methods take tensors of the first member's pages, which stand for the same tensor of each member."""

    def __init__(self, members: Sequence[Member], like: Tensor) -> None:
        self.members, self.page, self._like = members, members[0].page, like
        self._tiling = Tiling.of(like.dtype)
        ends = np.cumsum([member.load for member in members]).tolist()
        self.spans = [slice(end - member.load, end) for member, end in zip(members, ends, strict=True)]
        self.gradient = next((member.gradient.tensors for member in members if member.gradient), {})
        entries = np.array([self._entry(*pair) for pair in zip(members, self.spans, strict=True)], np.int64)
        trained = entries[[member.gradient is not None for member in members]]
        table = backends.upload(np.concatenate([trained, _cut(entries, self._tiling.side)]), like.device)
        self._trained, self._tiles = table[: len(trained)], table[len(trained) :]

    def scratch(self, width: int) -> Rows:
        return Rows(self._like.new_empty((self.spans[-1].stop, width)))

    def project(
        self,
        x: Rows,
        matrix: Matrix,
        *,
        back: bool = False,
        into: Rows | None = None,
        bias: Tensor | None = None,
        adapter: Adapter | None = None,
        gate: bool | GateGradient = False,
    ) -> Rows:
        """`x @ W.T`, or with `back`, `x @ W`. `project_kernel` says what the gate does."""
        outputs = matrix.shape[1 if back else 0]
        into = into or self.scratch(outputs // 2 if gate is True else outputs)
        ending = grouped.GATE if gate is True else grouped.GATE_GRADIENT if gate else grouped.PLAIN
        weights = _stored(matrix, back) | {"bias": bias, "PAGE": grouped.WEIGHTS.value, "alpha": 1.0}
        self._project(x, into, outputs, adapter, gate, ENDING=ending.value, **weights)
        return into

    def lower(self, x: Rows, matrix: Tensor, alpha: float) -> Rows:
        """`alpha * x @ matrix.T`, for a matrix of the adapter page."""
        into = self.scratch(len(matrix))
        weights = _stored(Matrix(matrix), False) | {"bias": None, "PAGE": grouped.ADAPTERS.value, "alpha": alpha}
        self._project(x, into, len(matrix), None, False, ENDING=grouped.PLAIN.value, **weights)
        return into

    def add_outer(self, name: str, left: Rows, right: Rows) -> None:
        """Add `left.T @ right` to each member's gradient of this name."""
        tiling, target = self._tiling, self.gradient[name]
        height, width = target.shape
        grid = tiling.tiles(height) * tiling.tiles(width), len(self._trained)
        sizes = {"HEIGHT": tiling.covering(height), "WIDTH": tiling.covering(width), "DEPTH": tiling.depth}
        arguments = self._trained, *left, *right, target, height, width
        backends.launch(grouped.outer_kernel, grid, *arguments, **sizes, num_warps=tiling.warps, num_stages=3)

    def squares(self, experts: int) -> Tensor:
        """The squared norm of each gradient page, by expert. Its shape is the layer's, so no wave changes a sum."""
        parts = self._like.new_zeros((experts, _NORM_PARTS), dtype=torch.float32)
        for tensor in self.gradient.values():
            arguments = self._trained, tensor, parts, tensor.numel(), _NORM_PARTS, _NORM_STEP
            busy = min(_NORM_PARTS, -(-tensor.numel() // _NORM_STEP))
            backends.launch(grouped.squares_kernel, (busy, len(self._trained)), *arguments)
        return parts.sum(1)

    def _project(
        self, x: Rows, y: Rows, outputs: int, adapter: Adapter | None, gate: bool | GateGradient, **given: Any
    ) -> None:
        tiling, gate_gradient = self._tiling, isinstance(gate, GateGradient)
        backends.launch(
            grouped.project_kernel,
            (len(self._tiles) * tiling.tiles(outputs, gate_gradient=gate_gradient),),
            self._tiles,
            *x,
            *y,
            low=adapter.low if adapter else None,
            adapter=adapter.matrix if adapter else None,
            rank=adapter.low.shape[1] if adapter else 0,
            ADAPTER_FLIPPED=adapter is not None and not adapter.matrix.is_contiguous(),
            **(gate._asdict() if isinstance(gate, GateGradient) else dict.fromkeys(GateGradient._fields)),
            outputs=outputs,
            inputs=x.values.shape[1],
            HEIGHT=tiling.side,
            WIDTH=tiling.covering(outputs, gate_gradient=gate_gradient),
            DEPTH=tiling.depth,
            num_warps=tiling.warps,
            num_stages=3 if given["KIND"] == "dense" and given["weight"].dtype == x.values.dtype else 2,
            **given,
        )

    def _entry(self, member: Member, span: slice) -> tuple[int, ...]:
        def distance(tensors: Tensors, first: Tensors, name: str | None) -> int:
            return 0 if name is None else tensors[name].data_ptr() - first[name].data_ptr()

        adapter, gradient = next((name for name in self.page if name.endswith(LORA_A)), None), member.gradient
        pages = (distance(member.page, self.page, name) for name in (next(iter(self.page)), adapter))
        target = distance(gradient.tensors, self.gradient, next(iter(self.gradient))) if gradient else 0
        return member.start, span.start, member.load, *pages, target, bool(gradient and gradient.fresh), member.expert


def _cut(entries: np.ndarray, height: int) -> np.ndarray:
    """An entry for each tile. Only an expert's last tile is short, and its spare rows are never stored."""
    counts = -(-entries[:, grouped.COUNT.value] // height)
    tiles = np.repeat(entries, counts, axis=0)
    skipped = height * (np.arange(len(tiles)) - np.repeat(counts.cumsum() - counts, counts))
    tiles[:, [grouped.SORTED.value, grouped.ROW.value]] += skipped[:, None]
    tiles[:, grouped.COUNT.value] -= skipped
    return tiles


def _stored(matrix: Matrix, back: bool) -> dict[str, Any]:
    """The kernel's arguments that describe a matrix. A tensor is aligned alike in every slot, but as its file was."""
    data, scales, extra = formats.tensors_of(matrix)
    # A dense matrix's sizes are arguments, so that one binary serves all.
    constants = formats.constants_of(matrix) | ({} if matrix.format else {"MAJOR": 0, "MINOR": 0})
    places = {"ALIGNMENT": math.gcd(data.data_ptr(), 16), "FLIPPED": back == data.is_contiguous()}
    return {"weight": data, "scales": scales, "extra": extra} | places | constants
