"""Paged experts for a user's own `nn.Module`."""

import os
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from pagemoe.experts.cache import ExpertCache
from pagemoe.experts.maths import BIAS, ExpertMaths
from pagemoe.experts.module import ExpertsModule
from pagemoe.experts.pager import ExpertPager
from pagemoe.memory.machine import resolve_device
from pagemoe.memory.needs import Budget
from pagemoe.options import DISPATCHES, check_choice, check_count
from pagemoe.pager.disk_tier import LayerPages
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.header import Spec
from pagemoe.pager.layout import PageLayout, Tensors
from pagemoe.pager.origins import ComputedPage
from pagemoe.seeds import generator_for
from pagemoe.units import parse_resident

_KINDS = {
    "swiglu": ExpertMaths(first="gate_up_proj", last="down_proj"),
    "mlp": ExpertMaths(first="up_proj", last="down_proj", activation=F.gelu),
    "linear": ExpertMaths(first=None, last="proj"),
}


class PagedExperts(ExpertsModule):
    """`num_experts` experts, of which `resident` are in memory at once.

    They start as `nn.Linear` does, seeded from torch's global generator, and cost no disk until they change.
    """

    def __init__(
        self,
        *,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int | None = None,
        kind: str = "swiglu",
        bias: bool = False,
        resident: int | str | None = None,
        pager: ExpertPager | None = None,
        dispatch: str = "grouped",
        workdir: str | os.PathLike[str] | None = None,
    ) -> None:
        check_count("num_experts", num_experts)
        check_choice("kind", kind, _KINDS)
        check_choice("dispatch", dispatch, DISPATCHES)
        anchor = nn.Parameter(torch.zeros(1))
        layout = _layout(kind, hidden_size, intermediate_size, bias, anchor.dtype)
        if resident is not None:
            parse_resident(resident, num_experts)
        if pager is None:
            pager = ExpertPager(ExpertCache(Budget(resident=resident), resolve_device(anchor.device), workdir))
        elif workdir is not None or resident not in (None, pager.cache.planner.budget.resident):
            raise PagemoeError("a shared pager keeps its own resident and workdir; give them to the first experts")
        seed = int(torch.randint(2**62, (), device="cpu"))
        pages = LayerPages(layout, num_experts, lambda expert: ComputedPage(partial(_initialise, seed, expert)))
        layer = pager.add(max(pager.layers, default=-1) + 1, pages, _KINDS[kind], dispatch)
        super().__init__(pager, layer.index, anchor, anchor)
        self.hidden_size = hidden_size
        pager.guard.parameters.append(self.parameters)


def _layout(kind: str, hidden: int, inner: int | None, bias: bool, dtype: torch.dtype) -> PageLayout:
    check_count("hidden_size", hidden)
    if kind == "linear":
        shapes = [(hidden, hidden)]
    else:
        check_count("intermediate_size", inner)
        assert inner is not None
        shapes = [(inner * (2 if kind == "swiglu" else 1), hidden), (hidden, inner)]
    specs = {}
    for name, shape in zip(_KINDS[kind].projections, shapes, strict=True):
        specs[name] = Spec(shape, dtype)
        if bias:
            specs[name + BIAS] = Spec(shape[:1], dtype)
    return PageLayout(specs)


def _initialise(seed: int, expert: int, page: Tensors) -> None:
    for name, tensor in page.items():
        bound = page[name.removesuffix(BIAS)].shape[1] ** -0.5
        values = torch.empty(tensor.shape, dtype=torch.float32)
        tensor.copy_(values.uniform_(-bound, bound, generator=generator_for(seed, expert, name)))
