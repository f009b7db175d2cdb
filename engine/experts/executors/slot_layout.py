"""An expert as compiled executors see it, with addresses counted from the start of its slots."""

from collections.abc import Sequence
from functools import cached_property

import torch

from pagemoe.experts.cache import ExpertCache
from pagemoe.experts.driver import Arrival
from pagemoe.experts.maths import BIAS, LORA_A, LORA_B, ExpertMaths
from pagemoe.kernels.projection import Activation, Adapter, Projection, activation_like
from pagemoe.pager.layout import PageLayout


class SlotLayout:
    def __init__(self, maths: ExpertMaths, layouts: Sequence[PageLayout]) -> None:
        """`layouts` is that of the weights, then that of any adapters."""
        self._maths, self._adapters = maths, layouts[-1]
        # A meta tensor's address is its offset, which is just what a kernel wants.
        page = {
            name: tensor
            for layout in layouts
            for name, tensor in layout.views(torch.empty(layout.nbytes, dtype=torch.uint8, device="meta")).items()
        }
        self.projections = [
            Projection(
                maths.matrix(page, name),
                page.get(name + BIAS),
                Adapter(page[name + LORA_A], page[name + LORA_B], maths.lora_scale) if maths.lora_scale else None,
            )
            for name in maths.projections
        ]

    @classmethod
    def of(cls, cache: ExpertCache, layer: int, maths: ExpertMaths) -> "SlotLayout":
        return cls(maths, [pool.layers[layer].layout for pool in cache.inputs_of(layer)])

    @cached_property
    def activation(self) -> Activation | None:
        """None for a linear expert, or an activation that no kernel knows."""
        return activation_like(self._maths.activation, self.projections[0].outputs) if self._maths.first else None

    def adapters_of(self, arrival: Arrival) -> int:
        """The address of its adapters' slot, or 0."""
        name = self._maths.last + LORA_A
        return arrival.tensors[name].data_ptr() - self._adapters.offsets[name] if self._maths.lora_scale else 0
