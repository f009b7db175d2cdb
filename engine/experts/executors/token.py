"""One token through a layer's experts on the CPU: all that are resident in one call, while the misses load."""

from typing import TYPE_CHECKING

import numpy as np
import torch

from pagemoe.experts.maths import BIAS, swiglu
from pagemoe.kernels.matrix import cpu_kernels
from pagemoe.pager.layout import PageLayout
from pagemoe.quant import codes

if TYPE_CHECKING:
    from pagemoe.decode.cpu.lockstep import Token
    from pagemoe.experts.layer import ExpertLayer


class TokenExperts:
    """Each output row depends only on its own expert's bytes, so how experts fall into waves changes no bit."""

    def __init__(self, bank: "ExpertLayer", layout: PageLayout) -> None:
        self._bank, self._pool = bank, bank.pager.weights
        self._matrices: np.ndarray | None = None
        self.layout, maths = layout, bank.maths
        plain = maths.activation is swiglu and maths.first and not maths.lora_scale
        if not plain or any(name.endswith(BIAS) for name in layout.specs) or (maths.transposed and not maths.format):
            return
        # A meta tensor's address is its offset, which is just what the kernel wants.
        page = layout.views(torch.empty(layout.nbytes, dtype=torch.uint8, device="meta"))
        matrices = [maths.matrix(page, name) for name in maths.projections]
        if all(matrix.suits_kernels for matrix in matrices) and cpu_kernels():
            self._matrices = np.stack([matrix.descriptor() for matrix in matrices])
            self._make_room(0)

    @property
    def usable(self) -> bool:
        return self._matrices is not None

    def run(self, x: np.ndarray, experts: list[int], threads: int) -> np.ndarray:
        """A row for each of these distinct experts, valid until the next call. `x` is contiguous fp32."""
        if len(experts) != len(self._rows):
            self._make_room(len(experts))
        kernel, keys = cpu_kernels().swiglu_experts, self._bank.keys(experts)
        scratch = x, self._inner, self._rows, self._jobs, threads
        if self._bank.pager.holds_everything and (slots := self._pool.addresses_if_ready(keys)):
            kernel(self._matrices, np.array(slots), self._in_order, *scratch)
            return self._rows
        with self._pool.waves(self._pool.table.resident_first(keys)) as waves:
            self._bank.read_ahead()
            for wave in waves:
                choices = np.array([experts.index(expert) for _, expert in wave])
                kernel(self._matrices, np.array(list(wave.values())), choices, *scratch)
        self._bank.read_ahead()
        return self._rows

    def run_many(self, tokens: list["Token"], threads: int) -> np.ndarray:
        """`[tokens, top_k, width]`. An expert serves all its tokens in a row, while the CPU's cache still holds it."""
        self._make_room(len(tokens[0].experts))
        kernel, rows = cpu_kernels().swiglu_experts, np.empty((len(tokens), *self._rows.shape), np.float32)
        users: dict[int, list[tuple[np.ndarray, np.ndarray, np.ndarray]]] = {}
        for token, own_rows in zip(tokens, rows, strict=True):
            for choice, expert in enumerate(token.experts):
                users.setdefault(expert, []).append((token.x, self._in_order[choice : choice + 1], own_rows))
        with self._pool.waves(self._pool.table.resident_first(self._bank.keys(list(users)))) as waves:
            self._bank.read_ahead()
            for wave in waves:
                for (_, expert), address in wave.items():
                    slot = np.array([address])
                    for x, place, own_rows in users[expert]:
                        kernel(self._matrices, slot, place, x, self._inner, own_rows, self._jobs, threads)
        self._bank.read_ahead()
        return rows

    def _make_room(self, top_k: int) -> None:
        assert self._matrices is not None
        self._inner, self._rows = (np.empty((top_k, rows), np.float32) for rows in self._matrices[:, codes.ROWS])
        self._jobs, self._in_order = np.empty((top_k, codes.FIELDS), np.int64), np.arange(top_k)
