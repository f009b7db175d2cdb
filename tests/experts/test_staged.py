"""Many tokens through the CPU's compiled stages and back, against a loop in float64."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from kernel_cases import CASES, case, exact_weights

from pagemoe.experts.cache import ExpertCache
from pagemoe.experts.executors import per_expert
from pagemoe.experts.gradients import squared_norm
from pagemoe.experts.maths import ExpertMaths
from pagemoe.experts.pager import ExpertPager
from pagemoe.experts.routing import DROPPED
from pagemoe.experts.step import StepContext
from pagemoe.kernels.projection import Activation, Curve, Gating
from pagemoe.kernels.pulling import pull_through_gate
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
    "dense and biased": (SWIGLU, ("bfloat16", "bfloat16"), True),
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
        # Expert 0 has more tokens than one piece holds, and expert 3 has one.
        self.index = torch.stack([torch.zeros(TOKENS).long(), 1 + torch.arange(TOKENS) % 2], 1)
        self.index[1, 1], self.index[2, 1], self.index[3] = 3, DROPPED, self.index[3].flip(0)
        self.x = (torch.randn(TOKENS, HIDDEN, generator=random) / 16).bfloat16()
        self.factors = torch.rand(TOKENS, 2, generator=random).bfloat16()
        self.dy = torch.randn(TOKENS, HIDDEN, generator=random).bfloat16()

    def _layer(self, resident):
        adapted = bool(self.maths.lora_scale)
        pager = ExpertPager(
            ExpertCache(Budget(resident=resident), torch.device("cpu"), None, "lora" if adapted else "all")
        )
        layer = pager.add(
            0, layer_of(self.weights), self.maths, "grouped", layer_of(self.adapters) if adapted else None
        )
        poison_free_slots(pager)
        return layer

    def run(self, resident=None, tokens=slice(None)):
        with mock.patch.object(per_expert, "Forward", side_effect=AssertionError("torch did the work")):
            return self._layer(resident).forward(
                StepContext(), self.x[tokens], self.index[tokens], self.factors[tokens]
            )

    def gradients(self, resident=None):
        """Of two passes, so that the second adds to the first's pages."""
        layer, trains = self._layer(resident), bool(self.maths.lora_scale) or not self.maths.formats
        if trains:
            layer.cache.planner.begin_training(tokens=TOKENS)
        with mock.patch.object(per_expert, "Backward", side_effect=AssertionError("torch did the work")):
            for _ in range(1 + trains):
                found = layer.backward(StepContext(), self.x, self.index, self.factors, self.dy, trains)
        found = dict(zip(("x", "factors"), found, strict=True))
        if trains:
            with layer.cache.in_use(), layer.cache.gradients.pool.stream(layer.keys(range(COUNT))) as pages:
                found |= {f"{n} {k}": t / 2 for n, page in enumerate(pages) for k, t in page.tensors.items()}
        return found

    def reference(self):
        """The output, and everything that it depends on."""
        y, leaves = 0, {"x": self.x, "factors": self.factors}
        for n, pages in enumerate(zip(self.weights, self.adapters, self.exact, strict=True)):
            leaves |= {f"{n} {name}": tensor for page in pages for name, tensor in page.items()}
        leaves = {name: tensor.detach().double().requires_grad_() for name, tensor in leaves.items()}
        for expert in range(COUNT):
            h = leaves["x"]
            for name in self.maths.projections:
                own, weight = f"{expert} {name}", leaves[f"{expert} {name}"]
                if self.maths.lora_scale:
                    weight = weight + self.maths.lora_scale * leaves[own + "_lora_B"] @ leaves[own + "_lora_A"]
                h = h @ weight.T + leaves.get(own + "_bias", 0)
                h = self.maths.activation(h) if name == self.maths.first else h
            y = y + h * (leaves["factors"] * (self.index == expert)).sum(1, keepdim=True)
        return y, leaves


@pytest.fixture(autouse=True)
def without_amx(monkeypatch):
    monkeypatch.setattr("pagemoe.kernels.matrix.cpu_has_amx", lambda: False)


@pytest.mark.parametrize("kind", KINDS)
def test_each_token_is_within_bf16s_rounding_of_a_plain_loop(kind):
    experts = Experts(kind)
    expected, _ = experts.reference()
    errors = (experts.run() - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < 2**-8


@pytest.mark.parametrize("kind", KINDS)
def test_neither_residency_nor_threads_nor_other_tokens_change_a_bit(kind):
    experts = Experts(kind)
    expected = experts.run()
    assert_same_bits(experts.run(resident=1), expected)
    with mock.patch("pagemoe.kernels.cpu.products.use_threads", return_value=7):  # whatever this machine has
        assert_same_bits(experts.run(resident=3, tokens=slice(9)), expected[:9])


@pytest.mark.parametrize("kind", KINDS)
def test_every_gradient_is_within_a_few_of_bf16s_roundings_of_autograd(kind):
    experts = Experts(kind)
    (y, leaves), found = experts.reference(), experts.gradients()
    y.backward(experts.dy.double())
    assert len(found) > 2 or (experts.maths.formats and not experts.adapters[0])
    for name, gradient in found.items():
        assert (gradient - leaves[name].grad).norm() < 2**-6 * leaves[name].grad.norm(), name
    with mock.patch("pagemoe.kernels.cpu.products.use_threads", return_value=7):
        assert_same_bits(experts.gradients(resident=1), found)


@pytest.mark.parametrize("gating", Gating)
@pytest.mark.parametrize("curve", Curve)
def test_the_gate_kernel_is_autograd_of_every_activation(curve, gating):
    gated = {} if gating == Gating.NONE else {"limit": 1.5, "shift": 1.0}
    activation, width = Activation(curve=curve, gating=gating, slope=1.7, **gated), 40
    generator = torch.Generator().manual_seed(0)
    h, d_inner, scales = (torch.randn(5, n, generator=generator) * 2 for n in (width * (1 + bool(gated)), width, 1))
    exact = [t.double().requires_grad_() for t in (h, scales)]
    (scaled := activation(exact[0]) * exact[1]).backward(d_inner.double())
    pull_through_gate(activation, h, d_inner, scales)
    for found, expected in ((h, exact[0].grad), (d_inner, scaled), (scales, exact[1].grad)):
        torch.testing.assert_close(found.double(), expected, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("shape", [(1536, 1024), (263, 352)])
def test_a_gradients_norm_is_summed_in_fp32(shape):
    gradient = torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert float(squared_norm(gradient)) == pytest.approx(float(gradient.double().square().sum()), rel=1e-5)
