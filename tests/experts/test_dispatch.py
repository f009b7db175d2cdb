"""Grouped dispatch against the rectangle and a naive loop, and its independence of paging."""

import pytest
import torch

import pagemoe
from pagemoe.experts.executors import per_expert
from pagemoe.experts.routing import Routing, bucket
from pagemoe.kernels import precision
from support import (
    NaiveExperts,
    assert_same_bits,
    assert_within,
    paged_gradients,
    poison_free_slots,
    random_routing,
)

COUNT, TOP_K, WIDTH = 8, 2, 19
KINDS = [("swiglu", False), ("swiglu", True), ("mlp", True), ("linear", True)]


def make(**options):
    torch.manual_seed(0)
    return pagemoe.PagedExperts(**{"num_experts": COUNT, "hidden_size": WIDTH, "intermediate_size": 13} | options)


def run(experts, tokens, seed=0, dtype=torch.float32, device="cpu"):
    """The output and the inputs' gradients, of a loss that is a mean over tokens."""
    hidden, index, weights = random_routing(tokens, COUNT, TOP_K, WIDTH, seed, skew=0.6)
    output = experts(hidden.to(device, dtype), index.to(device), weights.to(device, dtype))
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(seed))
    (output.cpu() * direction).sum().div(tokens).backward()
    return output.detach().cpu(), hidden.grad, weights.grad


def test_loads_round_up_to_few_sizes():
    table = {0: 0, 1: 1, 3: 4, 65: 128, 128: 128, 129: 256, 1000: 1024, 1025: 1152}
    assert {load: bucket(load) for load in table} == table
    assert len({bucket(load) for load in range(2049)}) <= 24
    assert all(load <= bucket(load) < load + min(load, 128) for load in range(1, 2049))


def test_the_uneven_chunk_splits_into_several_groups():
    groups = Routing(random_routing(300, COUNT, TOP_K, WIDTH, skew=0.6)[1], COUNT).groups()
    assert len(groups) >= 4
    assert max(groups) > 128


@pytest.mark.parametrize("tokens", [1, 2, 300])
@pytest.mark.parametrize(("kind", "bias"), KINDS)
@pytest.mark.parametrize("padded", [False, True], ids=["ragged", "padded"])
def test_grouped_equals_the_rectangle_and_a_naive_loop(monkeypatch, tokens, kind, bias, padded):
    monkeypatch.setattr(per_expert, "pads", lambda *_: padded)
    experts, rectangle = (make(kind=kind, bias=bias, resident=3, dispatch=name) for name in ("grouped", "rectangle"))
    naive, found = NaiveExperts(experts.state_dict()), run(experts, tokens)
    assert_within(found, run(rectangle, tokens), 1e-5)
    assert_within(found, run(naive, tokens), 1e-5)
    assert_within(paged_gradients(experts), paged_gradients(rectangle), 1e-6)
    assert_within(paged_gradients(experts), naive.gradients(), 1e-6)


def test_bucket_padding_changes_nothing(monkeypatch):
    ragged, padded = make(bias=True), make(bias=True)
    expected = run(ragged, 300), paged_gradients(ragged)
    monkeypatch.setattr(per_expert, "pads", lambda *_: True)
    assert_within((run(padded, 300), paged_gradients(padded)), expected, 1e-6)


@pytest.mark.parametrize(
    ("dtype", "native"), [(torch.float32, False), (torch.bfloat16, False), (torch.bfloat16, True), (torch.half, False)]
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_accumulated_results_have_the_same_bits_for_every_resident_and_history(monkeypatch, dtype, native, device):
    monkeypatch.setattr(precision, "cpu_has_bf16", lambda: native)

    def results(resident):
        experts = make(bias=True, resident=resident).to(device, dtype)
        run(experts, resident, seed=resident, dtype=dtype, device=device)
        experts.zero_grad()
        found = []
        for seed, tokens in enumerate([1, 37, 2, 150]):
            poison_free_slots(experts.pager)
            found.append((run(experts, tokens, seed, dtype, device), paged_gradients(experts)))
        return found

    expected = results(COUNT)
    for resident in (1, TOP_K, 5):
        assert_same_bits(results(resident), expected)


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("tokens", [1, 40])
def test_bf16_agrees_with_fp32_on_the_same_weights_to_bf16_precision(monkeypatch, native, tokens):
    monkeypatch.setattr(precision, "cpu_has_bf16", lambda: native)
    monkeypatch.setattr(precision, "_CAST_ELEMENTS", 64)  # several blocks for each matrix
    experts = make(bias=True, resident=3).bfloat16()
    naive = NaiveExperts(experts.state_dict()).float()
    found = (*run(experts, tokens, dtype=torch.bfloat16), *paged_gradients(experts).values())
    for ours, exact in zip(found, (*run(naive, tokens), *naive.gradients().values()), strict=True):
        assert (ours - exact).norm() < 0.02 * exact.norm()


@pytest.mark.parametrize("dispatch", ["grouped", "rectangle"])
def test_nan_in_free_slots_and_scratch_reaches_nothing(monkeypatch, dispatch):
    experts, empty = make(bias=True, resident=5, dispatch=dispatch), torch.empty
    naive = NaiveExperts(experts.state_dict())
    hidden, index, weights = random_routing(9, COUNT, TOP_K, WIDTH)
    index[::2, 1] = index[3] = -1  # rows that no expert writes
    monkeypatch.setattr(per_expert, "pads", lambda *_: True)
    monkeypatch.setattr(torch, "empty", lambda *a, **k: (t := empty(*a, **k)).fill_(torch.nan * t.is_floating_point()))
    experts.pager.cache.planner.begin_training()
    poison_free_slots(experts.pager)
    found = []
    for module in (experts, naive):
        hidden.grad = weights.grad = None
        output = module(hidden, index, weights)
        output.mean().backward()
        found.append((output, hidden.grad, weights.grad))
    assert_within((found[0], paged_gradients(experts)), (found[1], naive.gradients()), 1e-6)


def test_autograd_saves_only_inputs_and_routing():
    inputs, saved = random_routing(5, COUNT, TOP_K, WIDTH), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        make(resident=1)(*inputs)
    assert [tensor.data_ptr() for tensor in saved] == [tensor.data_ptr() for tensor in inputs]


def test_only_routed_experts_get_a_gradient_and_one_may_be_chosen_twice():
    experts, hidden = make(resident=1), torch.randn(4, WIDTH)
    naive = NaiveExperts(experts.state_dict())
    for module in (experts, naive):
        module(hidden, torch.tensor([[6, 6], [1, 6], [1, 1], [6, 1]]), torch.full((4, 2), 0.5)).mean().backward()
    assert [e for e in range(COUNT) if experts.pager.grad(0, e)] == [1, 6]
    assert_within(paged_gradients(experts), naive.gradients(), 1e-6)


@pytest.mark.cuda
@pytest.mark.parametrize("tokens", [1, 300])
def test_a_gpu_agrees_with_the_naive_loop(tokens):
    experts = make(bias=True, resident=3)
    naive = NaiveExperts(experts.state_dict())
    assert_within(run(experts.cuda(), tokens, device="cuda"), run(naive, tokens), 1e-5)
    assert_within({name: g.cpu() for name, g in paged_gradients(experts).items()}, naive.gradients(), 1e-6)
