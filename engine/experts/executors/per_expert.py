"""Grouped dispatch: each expert computes only its own load, or that load's bucket.

An expert's shapes and kernels depend on its load alone, never on which others are resident. That is
what makes results bit-identical for every number of slots. On a GPU that runs Triton, `tiled` does the computing.
"""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from pagemoe.experts import driver as waves
from pagemoe.experts.executors.tiled_check import uses_tiles
from pagemoe.experts.routing import Block, Routing
from pagemoe.kernels.matrix import cpu_kernels
from pagemoe.kernels.precision import at_least_fp32, needs_widening
from pagemoe.pager.layout import Tensors
from pagemoe.pager.pool import Page

if TYPE_CHECKING:
    from pagemoe.experts.executors import tiled
    from pagemoe.experts.executors.token import TokenExperts
    from pagemoe.experts.layer import ExpertLayer


def pads(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether loads round up to buckets.

    Half-precision libraries build and keep a kernel for each shape, at about 2 ms and 1 MiB apiece.
    The CPU's fp32 kernels take any shape, so there padding would only add work.
    """
    return device.type != "cpu" or dtype.itemsize < 4


def forward(bank: "ExpertLayer", routing: Routing, hidden: Tensor, weights: Tensor) -> Tensor:
    if kernel := token_kernel(bank, routing):
        row = hidden[0].detach().float().contiguous().numpy()
        threads = cpu_kernels().use_threads(torch.get_num_threads())
        return routing.combine(torch.from_numpy(kernel.run(row, routing.choices(), threads)), weights)
    work = begin_forward(bank, routing, hidden, weights)
    if not isinstance(work, Forward):
        return waves.forward(bank, routing, work)
    with bank.pages(list(work.blocks)) as pages:
        for expert, page in pages:
            work.add(expert, page)
    return work.finish()


def backward(
    bank: "ExpertLayer", routing: Routing, hidden: Tensor, weights: Tensor, dy: Tensor, train: bool
) -> tuple[Tensor, Tensor]:
    work = begin_backward(bank, routing, hidden, weights, dy)
    if not isinstance(work, Backward):
        return waves.backward(bank, routing, work, train)
    with bank.pages_and_gradients(list(work.blocks), train=train) as pages:
        for expert, page, gradient in pages:
            work.add(expert, page, gradient)
    return work.finish()


def begin_forward(bank: "ExpertLayer", routing: Routing, hidden: Tensor, weights: Tensor) -> "Forward | tiled.Forward":
    if not uses_tiles(bank, routing, hidden):
        return Forward(bank, routing, hidden, weights)
    from pagemoe.experts.executors import tiled  # it imports Triton

    return tiled.Forward(bank.maths, routing, hidden, weights, bank.output_size)


def begin_backward(
    bank: "ExpertLayer", routing: Routing, hidden: Tensor, weights: Tensor, dy: Tensor
) -> "Backward | tiled.Backward":
    if not uses_tiles(bank, routing, hidden):
        return Backward(bank, routing, hidden, weights, dy)
    from pagemoe.experts.executors import tiled

    return tiled.Backward(bank.maths, routing, hidden, weights, dy)


def token_kernel(bank: "ExpertLayer", routing: Routing) -> "TokenExperts | None":
    return bank.token_experts() if routing.tokens == 1 and len(routing.experts) == routing.top_k else None


class Forward:
    """A pass that takes the experts of `blocks` in any order, so that several passes can share one stream of pages."""

    def __init__(self, bank: "ExpertLayer", routing: Routing, hidden: Tensor, weights: Tensor) -> None:
        self._maths, self._routing, self._weights = bank.maths, routing, weights
        # Widening costs more than it saves for a single row, except in the transposed layout.
        self._x = hidden if routing.tokens == 1 and not bank.maths.transposed else _widened(hidden)
        self.blocks = _blocks(routing, self._x)
        self._rows = routing.new_rows(bank.output_size, self._x.dtype)

    def add(self, expert: int, page: Tensors) -> None:
        x, (assignments, tokens) = self._x, self.blocks[expert]
        y = self._maths.forward(page, x if len(x) == len(tokens) == 1 else x.index_select(0, tokens))
        _put_rows(self._rows, assignments, y)

    def finish(self) -> Tensor:
        return self._routing.combine(self._rows, self._weights)


class Backward:
    """As `Forward`, for the gradients of `hidden` and of the flattened `weights`."""

    def __init__(self, bank: "ExpertLayer", routing: Routing, hidden: Tensor, weights: Tensor, dy: Tensor) -> None:
        self._maths, self._routing, self._weights = bank.maths, routing, weights.reshape(-1)
        self._x, self._dy = _widened(hidden), _widened(dy)
        self.blocks = _blocks(routing, self._x)
        self._d_rows = routing.new_rows(self._x.shape[1], self._x.dtype)
        self._d_weights = torch.zeros_like(self._weights, dtype=at_least_fp32(self._x.dtype))

    def add(self, expert: int, page: Tensors, gradient: Page | None = None) -> None:
        assignments, tokens = self.blocks[expert]
        x, dy, load = self._x.index_select(0, tokens), self._dy.index_select(0, tokens), len(assignments)
        # Padding has a scale of zero, so it adds nothing to any gradient.
        scales = F.pad(self._weights.index_select(0, assignments), (0, len(tokens) - load))
        found = self._maths.backward(page, x, dy, scales, gradient)
        _put_rows(self._d_rows, assignments, found.inputs)
        self._d_weights.index_copy_(0, assignments, found.scales[:load])

    def finish(self) -> tuple[Tensor, Tensor]:
        return self._routing.combine(self._d_rows), self._d_weights


def _put_rows(target: Tensor, places: Tensor, rows: Tensor) -> None:
    """Rows past the places are padding."""
    rows = rows[: len(places)]
    if target.is_cpu and target.dtype == torch.float32:  # numpy copies whole rows, and torch single values
        target.numpy()[places.numpy()] = rows.detach().numpy()
    else:
        target.index_copy_(0, places, rows)


def _widened(rows: Tensor) -> Tensor:
    return rows.float() if needs_widening(rows.dtype, rows.device) else rows


def _blocks(routing: Routing, x: Tensor) -> dict[int, Block]:
    padded = pads(x.dtype, x.device)
    groups = routing.groups().items()
    return routing.blocks({e: size if padded else routing.loads[e] for size, experts in groups for e in experts})
