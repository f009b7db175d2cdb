"""An unmerged low-rank adapter's update, in one CPU kernel where torch would make two casts and two thin products."""

import numpy as np
import torch
from torch import Tensor

from pagemoe.kernels.matrix import KINDS, LEAST_WEIGHTS, cpu_kernels
from pagemoe.kernels.scratch import scratch
from pagemoe.quant.codes import GROUP
from pagemoe.torch_internals import transforms_active


def add_update(y: Tensor, x: Tensor, down: Tensor, up: Tensor, scale: float) -> bool:
    """`y += scale * x @ down.T @ up.T`, unseen by autograd. False, with nothing done, if no kernel serves this case."""
    (rank, inputs), outputs = down.shape, up.shape[0]
    if inputs * outputs < LEAST_WEIGHTS or inputs % GROUP or outputs % GROUP or not x.is_cpu or transforms_active():
        return False
    if x.dtype != y.dtype or x.dtype not in KINDS or not down.dtype == up.dtype == torch.float32:
        return False
    if not (y.is_contiguous() and down.is_contiguous() and up.is_contiguous()) or (cpu := cpu_kernels()) is None:
        return False
    from pagemoe.kernels.cpu import low_rank

    x, tokens, threads = x.contiguous(), y.numel() // outputs, cpu.use_threads(torch.get_num_threads())
    addresses = x.data_ptr(), y.data_ptr(), down.data_ptr(), up.data_ptr()
    room = scratch(low_rank.scratch_bytes(tokens, rank, threads))
    task = np.array([*addresses, low_rank.bits_of(scale), tokens, rank, inputs, outputs, room])
    for stage in low_rank.kernels(KINDS[x.dtype]):
        cpu.on_threads(stage, task, threads)
    return True
