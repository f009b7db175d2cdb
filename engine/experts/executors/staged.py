"""The executor of many tokens on the CPU: all experts that have arrived in one call, straight from their slots.

Nothing is padded or dequantised, and each output row depends only on its token and its expert's bytes.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from pagemoe.experts.driver import Arrival
from pagemoe.experts.executors.slot_layout import SlotLayout
from pagemoe.experts.maths import ExpertMaths
from pagemoe.experts.routing import Routing
from pagemoe.kernels.matrix import KINDS
from pagemoe.kernels.projection import Projection
from pagemoe.pager import interrupts
from pagemoe.pager.layout import PageLayout
from pagemoe.quant.codes import GROUP

if TYPE_CHECKING:  # it imports Numba
    from pagemoe.kernels.cpu.expert_stages import ExpertStages

_PIECES_AT_ONCE = 32  # between looks for a Ctrl-C


class StagedKernel:
    """A layer's experts as stages, which are compiled when a pass first takes them."""

    def __init__(self, maths: ExpertMaths, layouts: Sequence[PageLayout], dtype: torch.dtype) -> None:
        self.layouts, self.dtype, self.slots = layouts, dtype, SlotLayout(maths, layouts)

    def serves(self, routing: Routing) -> bool:
        load = sum(routing.loads) // max(1, len(routing.experts))
        return all(self._suits(p, load) for p in self.slots.projections) and self.slots.activation is not None

    def _suits(self, projection: Projection, load: int) -> bool:
        adapter, bias = projection.adapter, projection.bias
        if adapter and (projection.outputs % GROUP or not adapter.down.dtype == adapter.up.dtype == torch.float32):
            return False
        return (bias is None or bias.dtype in KINDS) and projection.matrix.takes_many(self.dtype, load)

    @cached_property
    def stages(self) -> "ExpertStages":
        from pagemoe.kernels.cpu.expert_stages import ExpertStages

        assert self.slots.activation is not None
        return ExpertStages(self.slots.projections, self.slots.activation, self.dtype)


class Forward:
    def __init__(self, kernel: StagedKernel, routing: Routing, hidden: Tensor, weights: Tensor) -> None:
        self._kernel, self._routing, self._x, self._weights = kernel, routing, hidden.contiguous(), weights
        self._rows, self._order = (
            routing.new_rows(kernel.slots.projections[-1].outputs, hidden.dtype),
            routing.by_expert(),
        )
        self.experts: Sequence[int] = routing.experts

    def divide(self, experts: list[int], slots: int) -> None:
        return None

    def add_wave(self, wave: Sequence[Arrival]) -> None:
        stages, starts, pieces = self._kernel.stages, self._routing.starts, []
        x, y, tokens, assignments = (t.data_ptr() for t in (self._x, self._rows, *self._order[::-1]))
        for arrival in wave:
            first, stop = starts[arrival.expert : arrival.expert + 2]
            slots, step = (
                (arrival.address, self._kernel.slots.adapters_of(arrival)),
                stages.tokens_at_once(stop - first),
            )
            for start in range(first, stop, step):
                pieces.append(
                    (0, *slots, x, y, tokens + 8 * start, assignments + 8 * start, 0, min(step, stop - start))
                )
        for start in range(0, len(pieces), _PIECES_AT_ONCE):
            interrupts.check()
            stages.run(np.array(pieces[start : start + _PIECES_AT_ONCE], np.int64))

    def finish(self) -> Tensor:
        return self._routing.combine(self._rows, self._weights)
