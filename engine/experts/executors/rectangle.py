"""Rectangle dispatch: a wave of experts, padded to its busiest, as one batched product under autograd.

This is the plain reference for grouped dispatch. It copies each wave's weights, outside the memory plan.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from pagemoe.experts.maths import BIAS, LORA_A, LORA_B, ExpertMaths
from pagemoe.experts.routing import Block, Routing
from pagemoe.kernels.precision import add_into, at_least_fp32
from pagemoe.pager.layout import Tensors
from pagemoe.quant.formats import SCALES

if TYPE_CHECKING:
    from pagemoe.experts.layer import ExpertLayer


def forward(bank: "ExpertLayer", routing: Routing, hidden: Tensor, weights: Tensor) -> Tensor:
    wide = at_least_fp32(hidden.dtype)
    rows = routing.new_rows(bank.output_size, wide)
    for blocks, stack in _waves(bank, routing, wide):
        y = _batched(bank.maths, stack, torch.stack([hidden[block.tokens] for block in blocks.values()]).to(wide))
        for block, result in zip(blocks.values(), y, strict=True):
            rows[block.assignments] = result[: len(block.assignments)]
    return routing.combine(rows, weights)


def backward(
    bank: "ExpertLayer", routing: Routing, hidden: Tensor, weights: Tensor, dy: Tensor, train: bool
) -> tuple[Tensor, Tensor]:
    wide = at_least_fp32(hidden.dtype)
    hidden, weights = hidden.detach().to(wide).requires_grad_(), weights.detach().to(wide).flatten().requires_grad_()
    d_hidden, d_weights = torch.zeros_like(hidden), torch.zeros_like(weights)
    for blocks, stack in _waves(bank, routing, wide):
        leaves = [hidden, weights, *(tensor.requires_grad_() for tensor in stack.values())]
        with torch.enable_grad():
            y = _batched(bank.maths, stack, torch.stack([hidden[block.tokens] for block in blocks.values()]))
            terms = [
                (result[: len(own)] * weights[own, None] * dy[tokens[: len(own)]]).sum()
                for (own, tokens), result in zip(blocks.values(), y, strict=True)
            ]
            found = torch.autograd.grad(terms, leaves)
        d_hidden += found[0]
        d_weights += found[1]
        d_stack, places = dict(zip(stack, found[2:], strict=True)), list(blocks)
        with bank.pages_and_gradients(places if train else [], train=train) as pages:
            for expert, _, gradient in pages:
                for name, target in gradient.tensors.items() if gradient else ():
                    add_into(target, d_stack[name][places.index(expert)], fresh=bool(gradient and gradient.fresh))
    return d_hidden, d_weights


def _waves(bank: "ExpertLayer", routing: Routing, dtype: torch.dtype) -> Iterator[tuple[dict[int, Block], Tensors]]:
    experts, slots = bank.resident_first(routing.experts), len(bank.pager.weights.slots)
    for start in range(0, len(experts), slots):
        with bank.pages(experts[start : start + slots], read_ahead=False) as pages:
            wave = {expert: _dense_copy(bank.maths, page, dtype) for expert, page in pages}
        busiest = max(routing.loads[expert] for expert in wave)
        stack = {name: torch.stack([page[name] for page in wave.values()]) for name in next(iter(wave.values()))}
        yield routing.blocks(dict.fromkeys(wave, busiest)), stack


def _dense_copy(maths: ExpertMaths, page: Tensors, dtype: torch.dtype) -> Tensors:
    dense = {name: tensor for name, tensor in page.items() if not name.endswith(SCALES)}
    for name in maths.projections:
        if maths.format is not None:
            weight = maths.format.dequantise(page[name], page[name + SCALES])
            dense[name] = weight.T if maths.transposed else weight
    return {name: tensor.to(dtype, copy=True) for name, tensor in dense.items()}


def _batched(maths: ExpertMaths, stack: Tensors, x: Tensor) -> Tensor:
    def project(name: str, x: Tensor) -> Tensor:
        y = x @ (stack[name] if maths.transposed else stack[name].mT)
        if name + BIAS in stack:
            y = y + stack[name + BIAS].unsqueeze(1)
        if maths.lora_scale:
            y = y + maths.lora_scale * (x @ stack[name + LORA_A].mT @ stack[name + LORA_B].mT)
        return y

    return project(maths.last, maths.activation(project(maths.first, x)) if maths.first else x)
