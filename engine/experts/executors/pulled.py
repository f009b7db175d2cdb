"""The backward pass of the experts that `staged` runs forward: the CPU's own kernels, on each expert's exact load."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pagemoe.experts.driver import Arrival
from pagemoe.experts.executors.per_expert import put_rows
from pagemoe.experts.executors.staged import StagedKernel
from pagemoe.experts.maths import BIAS, LORA_A, LORA_B, ExpertMaths
from pagemoe.experts.routing import Routing
from pagemoe.kernels.adapters import PaddedAdapter
from pagemoe.kernels.matrix import Matrix
from pagemoe.kernels.precision import add_into, needs_widening
from pagemoe.kernels.pulling import gate_passes, pull, pull_into, pull_passes, pull_through_gate, transpose
from pagemoe.pager import interrupts
from pagemoe.pager.layout import Tensors
from pagemoe.pager.pool import Page
from pagemoe.quant.codes import GROUP


def serves(kernel: StagedKernel, routing: Routing) -> bool:
    projections, activation = kernel.slots.projections, kernel.slots.activation
    if not kernel.serves(routing) or activation is None or any(p.outputs % GROUP for p in projections):
        return False
    formats_pass = all(pull_passes(p.matrix.cpu_format, kernel.dtype) for p in projections)
    return formats_pass and gate_passes(activation, projections[-1].inputs, kernel.dtype)


class _Projection:
    """One of an expert's, in its slots."""

    def __init__(self, maths: ExpertMaths, page: Tensors, name: str, like: Tensor) -> None:
        self._name, self._matrix, self.bias = name, maths.matrix(page, name), page.get(name + BIAS)
        self._adapter = None
        if maths.lora_scale:
            dtype = torch.float32 if needs_widening(like.dtype, like.device) else like.dtype
            self._adapter = PaddedAdapter(page[name + LORA_A], page[name + LORA_B], maths.lora_scale, dtype)

    def apply(self, x: Tensor) -> Tensor:
        y = self._matrix.by_panels(x)
        if self.bias is not None:
            y += self.bias
        if self._adapter:
            self._adapter.add_update(y, x)
        return y

    def pull(self, dy: Tensor) -> Tensor:
        dx = pull(dy, self._matrix)
        if self._adapter:
            self._adapter.add_pull(dx, dy)
        return dx

    def add_gradients(self, x: Tensor, dy: Tensor, scales: Tensor | None, gradient: Page) -> None:
        """After `pull`. Any `scales` of `dy`'s rows have been applied to `x` instead."""
        name, into, fresh = self._name, gradient.tensors, gradient.fresh
        if name in into:
            pull_into(into[name], transpose(dy), Matrix(x), fresh=fresh)
        if name + BIAS in into:
            add_into(into[name + BIAS], dy.sum(0) if scales is None else scales @ dy.float(), fresh=fresh)
        if self._adapter and name + LORA_A in into:
            for suffix, found in zip((LORA_A, LORA_B), self._adapter.gradients(x, dy), strict=True):
                add_into(into[name + suffix], found, fresh=fresh)


class Backward:
    def __init__(
        self, kernel: StagedKernel, maths: ExpertMaths, routing: Routing, hidden: Tensor, weights: Tensor, dy: Tensor
    ) -> None:
        assert kernel.slots.activation is not None
        self._activation = kernel.slots.activation
        self._maths, self._routing, self._x, self._dy = maths, routing, hidden, dy.to(hidden.dtype)
        self._blocks = routing.blocks({expert: routing.loads[expert] for expert in routing.experts})
        self._weights, self._d_rows = weights.reshape(-1).float(), routing.new_rows(hidden.shape[1], hidden.dtype)
        self._d_weights = torch.zeros_like(self._weights)
        self.experts: Sequence[int] = routing.experts

    def divide(self, experts: list[int], slots: int) -> list[list[int]]:
        return [[expert] for expert in experts]

    def add_wave(self, wave: Sequence[Arrival]) -> None:
        for expert, page, gradient, _ in wave:
            interrupts.check()
            first, last = (_Projection(self._maths, page, name, self._x) for name in self._maths.projections)
            assignments, tokens = self._blocks[expert]
            x, dy = self._x.index_select(0, tokens), self._dy.index_select(0, tokens)
            scales = self._weights.index_select(0, assignments)
            # The kernel turns these three into what they are named for.
            d_first, scaled_inner, d_scales = first.apply(x), last.pull(dy), scales.clone()
            pull_through_gate(self._activation, d_first, scaled_inner, d_scales)
            if last.bias is not None:
                d_scales += dy.float() @ last.bias.float()
            self._d_weights.index_copy_(0, assignments, d_scales)
            put_rows(self._d_rows, assignments, first.pull(d_first))
            if gradient is not None:
                first.add_gradients(x, d_first, None, gradient)
                last.add_gradients(scaled_inner, dy, scales, gradient)

    def finish(self) -> tuple[Tensor, Tensor]:
        return self._routing.combine(self._d_rows), self._d_weights
