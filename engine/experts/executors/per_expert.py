"""The executor of torch's own products: each expert computes only its own load, or that load's bucket.

An expert's shapes and kernels depend on its load alone, never on which others are resident. That is
what makes results bit-identical for every number of slots.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from pagemoe.experts.driver import Arrival
from pagemoe.experts.maths import ExpertMaths
from pagemoe.experts.routing import Routing
from pagemoe.kernels.precision import at_least_fp32, needs_widening


def pads(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether loads round up to buckets.

    Half-precision libraries build and keep a kernel for each shape, at about 2 ms and 1 MiB apiece.
    The CPU's fp32 kernels take any shape, so there padding would only add work.
    """
    return device.type != "cpu" or dtype.itemsize < 4


class _Pass:
    def __init__(self, maths: ExpertMaths, routing: Routing, x: Tensor) -> None:
        self._maths, self._routing, self._x, padded = maths, routing, x, pads(x.dtype, x.device)
        sizes = {e: size if padded else routing.loads[e] for size, group in routing.groups().items() for e in group}
        self._blocks = routing.blocks(sizes)
        self.experts: Sequence[int] = list(sizes)

    def divide(self, experts: list[int], slots: int) -> list[list[int]]:
        return [[expert] for expert in experts]


class Forward(_Pass):
    def __init__(self, maths: ExpertMaths, routing: Routing, hidden: Tensor, weights: Tensor, outputs: int) -> None:
        # Widening costs more than it saves for a single row, except in the transposed layout.
        super().__init__(maths, routing, hidden if routing.tokens == 1 and not maths.transposed else _widened(hidden))
        self._weights, self._rows = weights, routing.new_rows(outputs, self._x.dtype)

    def add_wave(self, wave: Sequence[Arrival]) -> None:
        for expert, page, _, _ in wave:
            x, (assignments, tokens) = self._x, self._blocks[expert]
            y = self._maths.forward(page, x if len(x) == len(tokens) == 1 else x.index_select(0, tokens))
            put_rows(self._rows, assignments, y)

    def finish(self) -> Tensor:
        return self._routing.combine(self._rows, self._weights)


class Backward(_Pass):
    def __init__(self, maths: ExpertMaths, routing: Routing, hidden: Tensor, weights: Tensor, dy: Tensor) -> None:
        super().__init__(maths, routing, _widened(hidden))
        self._weights, self._dy = weights.reshape(-1), _widened(dy)
        self._d_rows = routing.new_rows(self._x.shape[1], self._x.dtype)
        self._d_weights = torch.zeros_like(self._weights, dtype=at_least_fp32(self._x.dtype))

    def add_wave(self, wave: Sequence[Arrival]) -> None:
        for expert, page, gradient, _ in wave:
            assignments, tokens = self._blocks[expert]
            x, dy, load = self._x.index_select(0, tokens), self._dy.index_select(0, tokens), len(assignments)
            # Padding has a scale of zero, so it adds nothing to any gradient.
            scales = F.pad(self._weights.index_select(0, assignments), (0, len(tokens) - load))
            found = self._maths.backward(page, x, dy, scales, gradient)
            put_rows(self._d_rows, assignments, found.inputs)
            self._d_weights.index_copy_(0, assignments, found.scales[:load])

    def finish(self) -> tuple[Tensor, Tensor]:
        return self._routing.combine(self._d_rows), self._d_weights


def put_rows(target: Tensor, places: Tensor, rows: Tensor) -> None:
    """Rows past the places are padding."""
    rows = rows[: len(places)]
    if target.is_cpu:  # numpy copies whole rows, and torch single values
        target.view(torch.uint8).numpy()[places.numpy()] = rows.detach().contiguous().view(torch.uint8).numpy()
    else:
        target.index_copy_(0, places, rows)


def _widened(rows: Tensor) -> Tensor:
    return rows.float() if needs_widening(rows.dtype, rows.device) else rows
