"""The trunk's gradients and optimiser state, which leave the device when the plan has no room for them."""

import torch
from torch import Tensor

from pagemoe.experts.guard import weak_hook
from pagemoe.experts.pager import ExpertPager
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.header import Spec
from pagemoe.pager.reader import StoredTensor, row_blocks
from pagemoe.pager.spill_file import Rows, SpillFile


class TrunkStorage:
    """`pager` is that of a built model. Without one there is no plan for the trunk, and nothing spills."""

    def __init__(self, parameters: list[Tensor], pager: ExpertPager | None) -> None:
        self._pager = pager
        self._places: dict[Tensor, StoredTensor] = {}
        self._spilled = set[Tensor]() if pager is None else pager.cache.gradients.spilled
        self._hooks = []
        if pager is not None:
            self._spilled.clear()  # those were in an earlier optimiser's file
            self._spill_file = SpillFile(pager.cache.workdir, pager.cache.trunk_counters)
            self._hooks = [p.register_post_accumulate_grad_hook(weak_hook(self._spill_gradient)) for p in parameters]

    def gradient(self, parameter: Tensor) -> Rows | None:
        if self._spilled and self._pager is not None:
            self._pager.cache.gradients.refresh()
        if parameter in self._spilled:
            return self._places[parameter]
        if parameter.grad is not None and parameter.grad.is_sparse:
            raise PagemoeError("paged optimisers do not support sparse gradients")
        return parameter.grad

    def new_state(self, name: str, spec: Spec, device: torch.device) -> Rows:
        zeros = torch.zeros((), dtype=spec.dtype, device="cpu" if self._state_on_host else device).expand(spec.shape)
        return self._spill_file.put(name, zeros) if self._spills_state else zeros.clone()

    def placed(self, name: str, state: Rows) -> Rows:
        """`state`, moved to RAM or disk if a larger batch has since taken its room."""
        if not isinstance(state, Tensor):
            return state
        return (
            self._spill_file.put(name, state) if self._spills_state else state.cpu() if self._state_on_host else state
        )

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    @property
    def _spills_state(self) -> bool:
        return self._pager is not None and self._pager.cache.planner.plan.spill_trunk_state

    @property
    def _state_on_host(self) -> bool:
        return self._pager is not None and self._pager.cache.planner.plan.trunk_state_on_host

    def _spill_gradient(self, parameter: Tensor) -> None:
        assert self._pager is not None
        cache, gradient = self._pager.cache, parameter.grad
        if gradient is None or not (parameter in self._spilled or cache.planner.plan.spill_trunk_gradients):
            return
        cache.gradients.expect(cache.gradients.flags)  # `zero_grad` will find no `.grad` here
        adding = parameter in self._spilled
        if parameter not in self._places:
            self._places[parameter] = self._spill_file.put("gradient", gradient)
        else:
            place = self._places[parameter]
            for index in row_blocks(place.shape):
                place[index] = place[index].to(gradient.device) + gradient[index] if adding else gradient[index]
        self._spilled.add(parameter)
        parameter.grad = None
