"""Rectangle dispatch: a wave of experts, padded to its busiest, as one batched product under autograd.

This is the plain reference for grouped dispatch. It copies each wave's weights, outside the memory plan.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from pagemoe.experts.driver import Arrival
from pagemoe.experts.maths import BIAS, LORA_A, LORA_B, ExpertMaths
from pagemoe.experts.routing import Block, Routing
from pagemoe.kernels.precision import add_into, at_least_fp32
from pagemoe.pager.layout import Tensors


class _Pass:
    def __init__(self, maths: ExpertMaths, routing: Routing, hidden: Tensor) -> None:
        self._maths, self._routing, self._x = maths, routing, hidden.detach().to(at_least_fp32(hidden.dtype))
        self.experts: Sequence[int] = routing.experts

    def divide(self, experts: list[int], slots: int) -> list[list[int]]:
        return [experts[start : start + slots] for start in range(0, len(experts), slots)]

    def _stack(self, wave: Sequence[Arrival]) -> Tensors:
        pages = [_dense(self._maths, arrival.tensors) for arrival in wave]
        return {name: torch.stack([page[name].to(self._x.dtype) for page in pages]) for name in pages[0]}

    def _outputs(self, wave: Sequence[Arrival], stack: Tensors) -> list[tuple[Block, Tensor]]:
        busiest = max(self._routing.loads[arrival.expert] for arrival in wave)
        blocks = self._routing.blocks({arrival.expert: busiest for arrival in wave}).values()
        y = _batched(self._maths, stack, torch.stack([self._x[block.tokens] for block in blocks]))
        return [(block, rows[: len(block.assignments)]) for block, rows in zip(blocks, y, strict=True)]


class Forward(_Pass):
    def __init__(self, maths: ExpertMaths, routing: Routing, hidden: Tensor, weights: Tensor, outputs: int) -> None:
        super().__init__(maths, routing, hidden)
        self._weights, self._rows = weights, routing.new_rows(outputs, self._x.dtype)

    def add_wave(self, wave: Sequence[Arrival]) -> None:
        for block, rows in self._outputs(wave, self._stack(wave)):
            self._rows[block.assignments] = rows

    def finish(self) -> Tensor:
        return self._routing.combine(self._rows, self._weights)


class Backward(_Pass):
    def __init__(self, maths: ExpertMaths, routing: Routing, hidden: Tensor, weights: Tensor, dy: Tensor) -> None:
        super().__init__(maths, routing, hidden)
        self._weights, self._dy = weights.detach().to(self._x.dtype).flatten(), dy
        self._found = torch.zeros_like(self._x), torch.zeros_like(self._weights)

    def add_wave(self, wave: Sequence[Arrival]) -> None:
        stack = self._stack(wave)
        leaves = [tensor.requires_grad_() for tensor in (self._x, self._weights, *stack.values())]
        with torch.enable_grad():
            terms = [
                (rows * self._weights[own, None] * self._dy[tokens[: len(own)]]).sum()
                for (own, tokens), rows in self._outputs(wave, stack)
            ]
            found = torch.autograd.grad(terms, leaves)
        self._found = self._found[0] + found[0], self._found[1] + found[1]
        d_stack = dict(zip(stack, found[2:], strict=True))
        for place, (_, _, gradient, _) in enumerate(wave):
            for name, target in gradient.tensors.items() if gradient else ():
                add_into(target, d_stack[name][place], fresh=bool(gradient and gradient.fresh))

    def finish(self) -> tuple[Tensor, Tensor]:
        return self._found


def _dense(maths: ExpertMaths, page: Tensors) -> Tensors:
    dense = {name: tensor for name, tensor in page.items() if name not in maths.quantised_tensors()}
    for name in maths.projections:
        if format := maths.format_of(name):
            weight = format.dequantise(*maths.matrix(page, name).tensors)
            dense[name] = weight.T if maths.transposed else weight
    return dense


def _batched(maths: ExpertMaths, stack: Tensors, x: Tensor) -> Tensor:
    def project(name: str, x: Tensor) -> Tensor:
        y = x @ (stack[name] if maths.transposed else stack[name].mT)
        if name + BIAS in stack:
            y = y + stack[name + BIAS].unsqueeze(1)
        if maths.lora_scale:
            y = y + maths.lora_scale * (x @ stack[name + LORA_A].mT @ stack[name + LORA_B].mT)
        return y

    return project(maths.last, maths.activation(project(maths.first, x)) if maths.first else x)
