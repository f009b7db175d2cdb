"""The grouped kernels, as the engine calls them, against float64 autograd and against each other."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from gpu_support import DEVICE, KERNEL_MARKS, kernels_in_use
from kernel_cases import CASES, case, exact_weights

from pagemoe.distributed.all_to_all import Arrivals
from pagemoe.experts.cache import ExpertCache
from pagemoe.experts.executors import tiled_check
from pagemoe.experts.maths import ExpertMaths
from pagemoe.experts.pager import ExpertPager
from pagemoe.experts.routing import DROPPED
from pagemoe.experts.step import StepContext
from pagemoe.kernels import backends, selfcheck
from pagemoe.memory.needs import Budget
from pagemoe.pager.disk_tier import LayerPages
from pagemoe.pager.header import Spec
from pagemoe.pager.layout import PageLayout
from pagemoe.pager.origins import ComputedPage
from pagemoe.remote.wire import BACKWARD, FORWARD
from pagemoe.tools.expert_server.batching import run_batch
from support import assert_same_bits, poison_free_slots

pytestmark = KERNEL_MARKS

COUNT = 4
SWIGLU = ExpertMaths(first="gate_up_proj", last="down_proj")

STEP = StepContext()


def interleaved_gate(h):
    return F.silu(h[..., ::2]) * (h[..., 1::2] + 1)


KINDS = {  # the maths, whether there are biases, and the hidden and inner widths
    "swiglu": (SWIGLU, False, 70, 67),
    "swiglu, biased": (SWIGLU, True, 19, 13),
    "lora": (replace(SWIGLU, lora_scale=1.5), False, 37, 13),
    "transposed": (replace(SWIGLU, activation=interleaved_gate, transposed=True), True, 19, 13),
    "mlp": (ExpertMaths(first="up_proj", last="down_proj", activation=F.gelu), False, 19, 13),
    "linear": (ExpertMaths(first=None, last="proj"), True, 19, 19),
    **{name: (replace(SWIGLU.with_format(format), lora_scale=0.5), False, 64, 32) for name, format in CASES.items()},
}


@pytest.fixture
def launched(monkeypatch):
    """The first-use check has tests of its own."""
    monkeypatch.setattr(tiled_check, "checked", lambda kind: True)
    with kernels_in_use() as launched:
        yield launched


class Experts:
    """A layer of experts, and the same experts as float64 leaves."""

    def __init__(self, kind, dtype, resident=None):
        self.maths, biased, self.width, inner = maths, *_ = KINDS[kind]
        self.dtype, self.random = dtype, torch.Generator().manual_seed(0)
        shapes = [(inner * (1 + (maths.first == "gate_up_proj")), self.width), (self.width, inner)]
        pages = [self._page(kind, shapes[-len(maths.projections) :], biased, e) for e in range(COUNT)]
        weights, adapters, self.exact = zip(*pages, strict=True)
        self.pager = ExpertPager(
            ExpertCache(Budget(resident=resident), DEVICE, None, "lora" if maths.lora_scale else "all")
        )
        self.local = self.pager.add(0, layer_of(weights), maths, "grouped", layer_of(adapters) if adapters[0] else None)
        self.pager.cache.planner.begin_training()
        poison_free_slots(self.pager)

    def normal(self, *shape):
        return torch.randn(shape, generator=self.random)

    def _page(self, kind, shapes, biased, expert):
        weights, adapters, exact = {}, {}, {}
        for name, (rows, columns) in zip(self.maths.projections, shapes, strict=True):
            if self.maths.quantised:
                matrix = case(kind, rows, columns)
                matrix = replace(matrix, data=matrix.data.view(torch.uint8).roll(expert, 0).view(matrix.data.dtype))
                weights |= {name: matrix.data, name + "_scales": matrix.scales}
                exact[name] = exact_weights(matrix)
            else:
                shape = (columns, rows) if self.maths.transposed else (rows, columns)
                weights[name] = (self.normal(*shape) * columns**-0.5).to(self.dtype)
            if biased:
                weights[name + "_bias"] = self.normal(rows).to(self.dtype)
            if self.maths.lora_scale:
                adapters |= {
                    name + "_lora_A": self.normal(18, columns) / 9,
                    name + "_lora_B": self.normal(rows, 18) / 5,
                }
        exact = {name: t.double() for name, t in (weights | adapters).items()} | exact
        return weights, adapters, {name: tensor.requires_grad_() for name, tensor in exact.items()}

    def inputs(self, tokens):
        """Expert 0 has every token, and expert 3 has one."""
        index = torch.stack([torch.zeros(tokens).long(), 1 + torch.arange(tokens) % 2], 1)
        index[1, 1], index[2, 1], index[3] = 3, DROPPED, index[3].flip(0)
        x, factors, dy = (self.normal(tokens, n).to(self.dtype) for n in (self.width, 2, self.width))
        return x, index, factors, dy

    def run(self, *inputs):
        x, index, factors, dy = (tensor.to(DEVICE) for tensor in inputs)
        found = self.local.forward(STEP, x, index, factors), *self.local.backward(STEP, x, index, factors, dy, True)
        return [tensor.cpu() for tensor in found]

    def reference(self, x, index, factors, dy):
        def project(page, name, x):
            y = x @ (page[name] if self.maths.transposed else page[name].T) + page.get(name + "_bias", 0)
            if self.maths.lora_scale:
                y = y + self.maths.lora_scale * x @ page[name + "_lora_A"].T @ page[name + "_lora_B"].T
            return y

        x, factors, y = x.double().requires_grad_(), factors.double().requires_grad_(), 0
        for expert, page in enumerate(self.exact):
            inner = self.maths.activation(project(page, self.maths.first, x)) if self.maths.first else x
            y = y + project(page, self.maths.last, inner) * (factors * (index == expert)).sum(1, keepdim=True)
        y.backward(dy.double())
        return y.detach(), x.grad, factors.grad

    def gradients(self):
        return [self.pager.grad(0, expert) for expert in range(COUNT)]


def layer_of(pages):
    def origin(expert):
        return ComputedPage(lambda tensors: [tensor.copy_(pages[expert][name]) for name, tensor in tensors.items()])

    return LayerPages(PageLayout({name: Spec.of(tensor) for name, tensor in pages[0].items()}), len(pages), origin)


def assert_near(found, expected, dtype):
    share = 2e-6 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps
    assert (found.cpu().double() - expected).abs().max() <= share * expected.abs().max()


@pytest.mark.parametrize(
    ("kind", "dtype", "tokens"),
    [
        ("swiglu", torch.float32, 70),
        ("swiglu", torch.bfloat16, 130),
        ("swiglu", torch.float16, 7),
        ("lora", torch.bfloat16, 7),
        *((kind, torch.float32, 7) for kind in KINDS if kind != "swiglu"),
    ],
    ids=str,
)
def test_outputs_and_every_gradient_match_float64(launched, kind, dtype, tokens):
    experts = Experts(kind, dtype)
    for size in (tokens, 5)[: 1 if kind in CASES else 2]:  # the second pass adds to the first's gradients
        inputs = experts.inputs(size)
        for found, expected in zip(experts.run(*inputs), experts.reference(*inputs), strict=True):
            assert_near(found, expected, dtype)
    for expert, gradients in enumerate(experts.gradients()):
        for name, gradient in gradients.items():
            assert_near(gradient, experts.exact[expert][name].grad, dtype)
        square = sum(gradient.double().square().sum().cpu() for gradient in gradients.values())
        assert_near(experts.pager.cache.gradients.squares[0, expert], square, torch.float32)
    assert set(launched) == {"project_kernel", "outer_kernel", "squares_kernel"}


@pytest.mark.parametrize(
    ("kind", "dtype"), [("swiglu, biased", torch.bfloat16), ("transposed", torch.float32)], ids=str
)
def test_the_bits_do_not_depend_on_the_waves(launched, kind, dtype):
    results, launches = [], []
    for resident in (COUNT, 1):
        experts = Experts(kind, dtype, resident)
        found = [experts.run(*experts.inputs(9)) for _ in range(2)]
        results.append((found, experts.gradients(), experts.pager.cache.gradients.squares))
        launches.append(len(launched) - sum(launches))
    assert_same_bits(*results)
    assert launches[1] == COUNT * launches[0]


def test_only_chosen_experts_get_gradients(launched):
    every, some = Experts("swiglu, biased", torch.float32), Experts("swiglu, biased", torch.float32)
    some.pager.cache.train_only(0, {1, 3})
    assert_same_bits(some.run(*some.inputs(6)), every.run(*every.inputs(6)))
    assert_same_bits(some.gradients(), [found if e % 2 else None for e, found in enumerate(every.gradients())])


def test_assignments_that_came_from_other_ranks_share_their_tokens(launched):
    experts = Experts("swiglu, biased", torch.float32)
    x, index, factors, dy = experts.inputs(6)
    index, (tokens, choices) = index.clamp(min=0), torch.ones(6, 2).nonzero().T
    arrivals = Arrivals(index[tokens, choices].to(DEVICE), tokens.to(DEVICE), 6, COUNT)
    given = [tensor.to(DEVICE) for tensor in (x, factors.view(-1, 1), dy)]
    rows = experts.local.run_forward(STEP, arrivals, *given[:2], []).cpu()
    found = (
        (rows.view(6, 2, -1) * factors[..., None]).sum(1),
        *experts.local.run_backward(STEP, arrivals, *given, False),
    )
    for tensor, expected in zip(found, experts.reference(x, index, factors, dy), strict=True):
        assert_near(tensor.view(expected.shape), expected, torch.float32)
    assert launched


def test_calls_that_a_server_batches_have_the_bits_of_calls_alone(launched):
    experts = Experts("swiglu, biased", torch.bfloat16)
    tensors = dict(zip(("hidden", "index", "weights", "dy"), experts.inputs(5), strict=True))
    forward = {name: tensor for name, tensor in tensors.items() if name != "dy"}
    calls = [
        SimpleNamespace(layer=experts.local, method=method, tensors=given, ahead=[])
        for method, given in ((FORWARD, forward), (BACKWARD, tensors))
    ]
    assert_same_bits(run_batch(calls), [run_batch([call])[0] for call in calls])
    assert len(launched) == (COUNT + 1) * 5


@pytest.mark.parametrize("kind", ["swiglu", "transposed", "int4"])
def test_the_first_use_check_passes(kind):
    maths, biased, *_ = KINDS[kind]
    maths = replace(maths, activation=F.gelu) if maths.transposed else maths
    with kernels_in_use():
        assert tiled_check.checked(tiled_check.Kind(maths, DEVICE, torch.bfloat16, torch.bfloat16, biased))


@pytest.mark.parametrize("sizes", [(19, 13), (1024, 200)], ids=str)
def test_the_check_launches_the_binaries_that_the_layer_will(monkeypatch, sizes):
    """Triton compiles a kernel anew for each constant, dtype, and integer that is 1 or a multiple of 16."""

    def compiled_for(name, value):
        if isinstance(value, torch.Tensor):
            return value.dtype
        return (value == 1, value % 16 == 0) if type(value) is int and not name.isupper() else value

    def launch(kernel, grid, *arguments, **options):
        given = dict(zip(kernel.arg_names, arguments, strict=False)) | options
        variants[-1].add(frozenset((name, compiled_for(name, value)) for name, value in given.items()))

    def checked(kind):
        variants.append(tried)
        tiled_check._compare(kind)
        return variants.pop() is tried

    tried, variants = set(), [set()]
    monkeypatch.setitem(KINDS, "lora", (*KINDS["lora"][:2], *sizes))
    monkeypatch.setattr(tiled_check, "checked", checked)
    monkeypatch.setattr(backends, "launch", launch)
    monkeypatch.setattr(backends, "runs_triton", bool)
    monkeypatch.setattr(selfcheck, "assert_near", lambda *_, **__: None)
    experts = Experts("lora", torch.float32)
    experts.run(*experts.inputs(6))
    assert variants[0] and variants[0] <= tried


@pytest.mark.parametrize("broken", ["project_kernel", "outer_kernel"])
def test_a_kernel_that_fails_its_check_is_replaced_by_torch(monkeypatch, broken):
    def launch(kernel, *arguments, **options):
        if kernel.__name__ != broken:
            working(kernel, *arguments, **options)
        elif broken == "project_kernel":
            raise RuntimeError("out of resource:\nshared memory")

    monkeypatch.setattr(tiled_check, "checked", tiled_check.cache(tiled_check.checked.__wrapped__))
    with kernels_in_use(), monkeypatch.context() as patch:
        working, experts = backends.launch, Experts("swiglu", torch.float16)
        patch.setattr(backends, "launch", launch)
        inputs = experts.inputs(6)
        with pytest.warns(UserWarning, match="grouped kernels failed the check.*(shared memory|an error of)"):
            found = experts.run(*inputs)
    for tensor, expected in zip(found, experts.reference(*inputs), strict=True):
        assert_near(tensor, expected, torch.float16)
    assert_near(experts.gradients()[0]["down_proj"], experts.exact[0]["down_proj"].grad, torch.float16)
