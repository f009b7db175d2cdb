"""The executor of single tokens on the CPU: all experts that have arrived in one call, while the misses load."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pagemoe.experts.driver import Arrival
from pagemoe.experts.maths import BIAS, ExpertMaths, swiglu
from pagemoe.experts.routing import Routing
from pagemoe.kernels.matrix import cpu_kernels
from pagemoe.pager.layout import PageLayout
from pagemoe.quant import codes


class Token(NamedTuple):
    x: np.ndarray  # the experts' input, contiguous fp32
    experts: list[int]  # distinct
    guess: Sequence[int] = ()  # of the next layer's


class TokenKernel:
    """A layer's two projections as the kernel sees them, with addresses counted from the start of a slot."""

    def __init__(self, maths: ExpertMaths, layout: PageLayout, dtype: torch.dtype) -> None:
        self.layout, self.dtype, self.usable = layout, dtype, False
        plain = maths.activation is swiglu and maths.first and not maths.lora_scale
        if not plain or any(name.endswith(BIAS) for name in layout.specs):
            return
        # A meta tensor's address is its offset, which is just what the kernel wants.
        page = layout.views(torch.empty(layout.nbytes, dtype=torch.uint8, device="meta"))
        matrices = [maths.matrix(page, name) for name in maths.projections]
        if all(matrix.suits_kernels for matrix in matrices) and cpu_kernels():
            self.usable, self.matrices = True, np.stack([matrix.descriptor(dtype) for matrix in matrices])
            self.inner_size, self.output_size = (matrix.shape[0] for matrix in matrices)


class _Pass:
    """Each output row depends only on its token and its expert's bytes."""

    def __init__(self, kernel: TokenKernel, tokens: Sequence[Token], threads: int) -> None:
        self._matrices, self._tokens, self._threads, top_k = kernel.matrices, tokens, threads, len(tokens[0].experts)
        self.experts: Sequence[int] = list(dict.fromkeys(expert for token in tokens for expert in token.experts))
        self._rows = np.empty((len(tokens), top_k, kernel.output_size), np.float32)
        self._inner = np.empty((top_k, kernel.inner_size), np.float32)
        self._jobs = np.empty((top_k, codes.FIELDS), np.int64)

    def divide(self, experts: list[int], slots: int) -> None:
        return None

    def add_wave(self, wave: Sequence[Arrival]) -> None:
        # An expert serves all its tokens in a row, while the CPU's cache still holds it.
        for group in [wave] if len(self._tokens) == 1 else [[arrival] for arrival in wave]:
            slots = np.array([arrival.address for arrival in group])
            for (x, experts, _), rows in zip(self._tokens, self._rows, strict=True):
                if group[0].expert in experts:
                    choices = np.array([experts.index(arrival.expert) for arrival in group])
                    scratch = self._inner, rows, self._jobs
                    cpu_kernels().swiglu_experts(self._matrices, slots, choices, x, *scratch, self._threads)


class TokenExecutor(_Pass):
    def finish(self) -> np.ndarray:
        return self._rows


class LoneToken(_Pass):
    """A forward pass of one token, through the same kernel."""

    def __init__(self, kernel: TokenKernel, routing: Routing, hidden: Tensor, weights: Tensor) -> None:
        token = Token(hidden[0].detach().float().contiguous().numpy(), routing.choices())
        super().__init__(kernel, [token], cpu_kernels().use_threads(torch.get_num_threads()))
        self._routing, self._weights = routing, weights

    def finish(self) -> Tensor:
        return self._routing.combine(torch.from_numpy(self._rows[0]), self._weights)
