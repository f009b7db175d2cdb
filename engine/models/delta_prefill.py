"""A delta net's prefill on the CPU. transformers' chunked form suits a GPU, and here costs as much as the products."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pagemoe.checkpoint import internals
from pagemoe.kernels import selfcheck
from pagemoe.kernels.matrix import KINDS, LEAST_WEIGHTS, cpu_kernels
from pagemoe.kernels.scratch import scratch
from pagemoe.quant.codes import GROUP
from pagemoe.torch_internals import transforms_active

Rule = Callable[..., tuple[Tensor, Tensor | None]]
_L2_EPSILON = 1e-6


def speed_up_delta_nets(model: nn.Module) -> None:
    for module in model.modules():
        internals.replace_chunked_delta_rule(module, _rule)


def _rule(stock: Rule, *inputs: Tensor, **options: Any) -> tuple[Tensor, Tensor | None]:
    value = inputs[-1]
    known = len(inputs) == 3 and options.get("use_qk_l2norm_in_kernel") and options.get("cu_seqlens") is None
    plain = value.is_cpu and value.dtype in KINDS and not (torch.is_grad_enabled() or transforms_active())
    worthwhile = value.shape[1] and inputs[0].shape[-1] * value.shape[-2] * value.shape[-1] >= LEAST_WEIGHTS
    if not (known and plain and worthwhile and value.shape[-1] % GROUP == 0 and cpu_kernels() and _agrees(stock)):
        return stock(*inputs, **options)
    output, state = delta_rule(*inputs, g=options["g"], beta=options["beta"], state=options.get("initial_state"))
    return output, state if options.get("output_final_state") else None


def delta_rule(*inputs: Tensor, g: Tensor, beta: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """Queries, keys and values are `[batch, tokens, heads, size]`, and the log decay `g` and `beta` lack the size."""
    from pagemoe.kernels.cpu import delta_rule as kernel

    query, key, value = (_fresh(tensor.transpose(1, 2)) for tensor in inputs)
    (batch, heads, tokens, value_size), key_size = value.shape, key.shape[-1]
    for tensor, factor in ((query, key_size**-0.5), (key, 1.0)):
        tensor *= torch.linalg.vector_norm(tensor, dim=-1, keepdim=True).square_().add_(_L2_EPSILON).rsqrt_() * factor
    sharing = heads // key.shape[1]
    overlap = (query * key).sum(-1).repeat_interleave(sharing, 1)
    controls = torch.stack([g.float().exp().mT, beta.float().mT, overlap], -1).contiguous()
    state = value.new_zeros((batch, heads, key_size, value_size)) if state is None else _fresh(state)
    cpu = cpu_kernels()
    threads, addresses = (
        cpu.use_threads(torch.get_num_threads()),
        [t.data_ptr() for t in (query, key, value, controls, state)],
    )
    room = scratch(4 * kernel.COLUMNS * key_size * threads)
    task = np.array([*addresses, batch * heads, sharing, tokens, key_size, value_size, room], np.int64)
    cpu.on_threads(kernel.kernel(), task, threads)
    return value.transpose(1, 2).to(inputs[0].dtype, memory_format=torch.contiguous_format, copy=True), state


def _fresh(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


@functools.cache
def _agrees(stock: Rule) -> bool:
    """So that a family whose function has this name and other mathematics keeps its own."""

    def compare() -> None:
        random = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
        inputs, state = [random(2, 9, 2, GROUP) for _ in range(3)], random(2, 2, GROUP, GROUP)
        g, beta = -random(2, 9, 2).abs(), random(2, 9, 2).sigmoid()
        found = delta_rule(*inputs, g=g, beta=beta, state=state)
        options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        for ours, theirs in zip(found, stock(*inputs, g=g, beta=beta, **options), strict=True):
            assert theirs is not None
            selfcheck.assert_near(ours, theirs, 1e-4)

    return selfcheck.passes("the delta rule's kernel", compare)
