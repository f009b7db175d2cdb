"""Many tokens through the CPU's compiled stages, against a loop in float64."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from kernel_cases import CASES, case, exact_weights

from pagemoe.experts.cache import ExpertCache
from pagemoe.experts.executors import per_expert
from pagemoe.experts.maths import ExpertMaths
from pagemoe.experts.pager import ExpertPager
from pagemoe.experts.routing import DROPPED
from pagemoe.experts.step import StepContext
from pagemoe.memory.needs import Budget
from pagemoe.pager.disk_tier import LayerPages
from pagemoe.pager.header import Spec
from pagemoe.pager.layout import PageLayout
from pagemoe.pager.origins import ComputedPage
from support import assert_same_bits, poison_free_slots

COUNT, HIDDEN, INNER, RANK, TOKENS = 4, 288, 352, 6, 203
SWIGLU = ExpertMaths(first="gate_up_proj", last="down_proj")


def interleaved_gate(h):
    return F.silu(h[..., ::2]) * (h[..., 1::2] + 1)


KINDS = {  # the maths, each projection's format, and whether there are biases
    "dense": (SWIGLU, ("bfloat16", "bfloat16"), False),
    "adapted, in two formats": (replace(SWIGLU, lora_scale=1.5), ("int4", "int8"), False),
    "biased and interleaved": (replace(SWIGLU, activation=interleaved_gate, transposed=True), ("mxfp4", "mxfp4"), True),
    "without a gate, half dense": (
        ExpertMaths(first="up_proj", last="down_proj", activation=F.gelu),
        ("fp8", "bfloat16"),
        True,
    ),
}


def layer_of(pages):
    def origin(expert):
        return ComputedPage(lambda tensors: [tensor.copy_(pages[expert][name]) for name, tensor in tensors.items()])

    return LayerPages(PageLayout({name: Spec.of(tensor) for name, tensor in pages[0].items()}), len(pages), origin)


class Experts:
    def __init__(self, kind):
        maths, names, biased = KINDS[kind]
        self.maths = replace(maths, formats=tuple(map(CASES.get, names)) if set(names) & set(CASES) else ())
        self.weights, self.adapters, self.exact = ([{} for _ in range(COUNT)] for _ in range(3))
        random = torch.Generator().manual_seed(0)
        shapes = (INNER * (1 + (maths.first == "gate_up_proj")), HIDDEN), (HIDDEN, INNER)
        for weights, adapters, exact in zip(self.weights, self.adapters, self.exact, strict=True):
            for name, format, (rows, columns) in zip(maths.projections, names, shapes, strict=True):
                matrix = case(format, rows, columns)
                matrix = replace(
                    matrix,
                    data=matrix.data.view(torch.uint8)[torch.randperm(rows, generator=random)].view(matrix.data.dtype),
                )
                weights |= dict(zip((name, name + "_scales"), matrix.tensors, strict=False))
                exact[name] = exact_weights(matrix)
                size = float(exact[name].std())
                if biased:
                    weights[name + "_bias"] = (size * torch.randn(rows, generator=random)).bfloat16()
                if maths.lora_scale:
                    down, up = (torch.randn(shape, generator=random) for shape in ((RANK, columns), (rows, RANK)))
                    adapters |= {name + "_lora_A": down * size / 4, name + "_lora_B": up}
                    exact[name] = exact[name] + maths.lora_scale * up.double() @ adapters[name + "_lora_A"].double()
        # Expert 0 has more tokens than one piece holds, and expert 3 has one.
        self.index = torch.stack([torch.zeros(TOKENS).long(), 1 + torch.arange(TOKENS) % 2], 1)
        self.index[1, 1], self.index[2, 1], self.index[3] = 3, DROPPED, self.index[3].flip(0)
        self.x = (torch.randn(TOKENS, HIDDEN, generator=random) / 16).bfloat16()
        self.factors = torch.rand(TOKENS, 2, generator=random).bfloat16()

    def run(self, resident=None, tokens=slice(None)):
        adapted = bool(self.maths.lora_scale)
        pager = ExpertPager(
            ExpertCache(Budget(resident=resident), torch.device("cpu"), None, "lora" if adapted else "all")
        )
        layer = pager.add(
            0, layer_of(self.weights), self.maths, "grouped", layer_of(self.adapters) if adapted else None
        )
        poison_free_slots(pager)
        with mock.patch.object(per_expert, "Forward", side_effect=AssertionError("torch did the work")):
            return layer.forward(StepContext(), self.x[tokens], self.index[tokens], self.factors[tokens])

    def reference(self):
        y = 0
        for expert, (weights, exact) in enumerate(zip(self.weights, self.exact, strict=True)):
            h = self.x.double()
            for name in self.maths.projections:
                h = h @ exact[name].T + weights.get(name + "_bias", 0)
                h = self.maths.activation(h) if name == self.maths.first else h
            y = y + h * (self.factors * (self.index == expert)).sum(1, keepdim=True)
        return y


@pytest.fixture(autouse=True)
def without_amx(monkeypatch):
    monkeypatch.setattr("pagemoe.kernels.matrix.cpu_has_amx", lambda: False)


@pytest.mark.parametrize("kind", KINDS)
def test_each_token_is_within_bf16s_rounding_of_a_plain_loop(kind):
    experts = Experts(kind)
    expected = experts.reference()
    errors = (experts.run() - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < 2**-8


@pytest.mark.parametrize("kind", KINDS)
def test_neither_residency_nor_threads_nor_other_tokens_change_a_bit(kind):
    experts = Experts(kind)
    expected = experts.run()
    assert_same_bits(experts.run(resident=1), expected)
    with mock.patch("pagemoe.kernels.cpu.products.use_threads", return_value=7):  # whatever this machine has
        assert_same_bits(experts.run(resident=3, tokens=slice(9)), expected[:9])
