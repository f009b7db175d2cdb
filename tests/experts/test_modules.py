"""`PagedExperts` and `PagedMoE` inside a user's own module."""

import copy

import pytest
import torch
from torch import nn

import pagemoe
from pagemoe.experts.balance import router_losses
from pagemoe.experts.step import RouterRecord
from pagemoe.pager.errors import PagemoeError
from support import NaiveExperts, assert_same_bits, assert_within, paged_gradients, random_routing, snapshot

COUNT, WIDTH = 6, 11


def make(seed=0, **options):
    torch.manual_seed(seed)
    return pagemoe.PagedExperts(**{"num_experts": COUNT, "hidden_size": WIDTH, "intermediate_size": 7} | options)


def layer(seed=0, **options):
    return pagemoe.PagedMoE(make(seed, resident=2), **{"top_k": 2} | options)


def inputs(*shape, seed=1):
    return torch.randn(*shape, WIDTH, generator=torch.Generator().manual_seed(seed))


class NaiveMoE(nn.Module):
    def __init__(self, paged, experts=None):
        super().__init__()
        self.router, self.experts = copy.deepcopy(paged.router), experts or NaiveExperts(paged.experts.state_dict())

    def forward(self, hidden):
        tokens = hidden.reshape(-1, WIDTH)
        logits, index = self.router(tokens).topk(2)
        return self.experts(tokens, index, logits.softmax(-1)).view(hidden.shape)


def train_both(paged, naive, seed=1):
    outputs = [model(inputs(3, 5, seed=seed)) for model in (paged, naive)]
    assert_within(*outputs, 1e-6)
    for output in outputs:
        output.square().mean().backward()


def assert_same_gradients(paged, naive):
    assert_within(paged_gradients(paged.experts), naive.experts.gradients(), 1e-6)
    assert_within(paged.router.weight.grad, naive.router.weight.grad, 1e-6)


@pytest.mark.parametrize("share", ["experts", "pager"])
def test_layers_that_share_match_resident_ones_over_several_passes(share):
    first = make(resident=3)
    second = first if share == "experts" else make(1, kind="mlp", num_experts=4, bias=True, pager=first.pager)
    paged = nn.Sequential(pagemoe.PagedMoE(first, top_k=2), pagemoe.PagedMoE(second, top_k=2))
    naive = nn.Sequential(NaiveMoE(paged[0]))
    naive.append(NaiveMoE(paged[1], naive[0].experts if share == "experts" else None))
    for seed in range(3):
        train_both(paged, naive, seed)
        for pair in zip(paged, naive, strict=True):
            assert_same_gradients(*pair)
    assert first.pager.stats().peak_resident == 3


@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad_on_a_parent_clears_the_pages_and_clipping_does_not(set_to_none):
    paged = layer()
    naive, parent = NaiveMoE(paged), nn.Sequential(paged)
    parent(inputs(9)).sum().backward()
    before = paged_gradients(paged.experts)
    nn.utils.clip_grad_norm_(parent.parameters(), 1e-3)
    assert_same_bits(paged_gradients(paged.experts), before)
    parent.zero_grad(set_to_none)
    train_both(paged, naive)
    assert_same_gradients(paged, naive)
    parent.zero_grad(set_to_none)
    assert not paged_gradients(paged.experts)


def test_state_dict_round_trips_through_one_slot():
    source, target = layer(), pagemoe.PagedMoE(make(5, resident=1), top_k=2)
    assert set(source.state_dict()) == {"router.weight", "experts.gate_up_proj", "experts.down_proj"}
    assert not torch.equal(target(inputs(9)), source(inputs(9)))
    target.load_state_dict(source.state_dict())
    assert_same_bits((target(inputs(9)), snapshot(target)), (source(inputs(9)), snapshot(source)))


def test_a_bad_state_dict_fails_by_name():
    paged = layer()
    state = snapshot(paged)
    faults = {
        "Missing.*experts.down_proj": {k: v for k, v in state.items() if k != "experts.down_proj"},
        "Unexpected.*experts.scale": state | {"experts.scale": torch.ones(1)},
        "size mismatch for experts.down_proj": state | {"experts.down_proj": state["experts.down_proj"][1:]},
    }
    for message, faulty in faults.items():
        with pytest.raises(RuntimeError, match=message):
            paged.load_state_dict(faulty)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("changed", [False, True])
def test_to_casts_the_pages(dtype, changed):
    paged = layer()
    if changed:
        paged.load_state_dict(layer(3).state_dict())
    expected = {name: tensor.to(dtype) for name, tensor in paged.state_dict().items()}
    paged.to(dtype)(inputs(9).to(dtype)).sum().backward()
    assert_same_bits(snapshot(paged), expected)
    assert {gradient.dtype for gradient in paged_gradients(paged).values()} == {dtype}


def test_gradients_pass_gradcheck_in_fp64():
    hidden, index, weights = random_routing(3, COUNT, 2, WIDTH)
    experts = make(bias=True, resident=2).double()
    assert torch.autograd.gradcheck(lambda h, w: experts(h, index, w), (hidden.double(), weights.double()))


def test_experts_train_when_no_input_requires_a_gradient():
    experts, routing = make(resident=1), [tensor.detach() for tensor in random_routing(9, COUNT, 2, WIDTH)]
    naive = NaiveExperts(experts.state_dict())
    for module in (experts, naive):
        module(*routing).mean().backward()
    assert_within(paged_gradients(experts), naive.gradients(), 1e-6)


def test_gradients_asked_for_an_input_leave_the_pages_alone():
    paged, hidden = layer(), inputs(9).requires_grad_()
    expected = torch.autograd.grad(NaiveMoE(paged)(hidden).sum(), hidden)
    assert_within(torch.autograd.grad(paged(hidden).sum(), hidden), expected, 1e-6)
    paged(hidden).sum().backward(inputs=[hidden])
    assert not paged_gradients(paged)


def test_frozen_experts_pass_gradients_on_and_keep_none():
    paged = layer()
    naive = NaiveMoE(paged)
    paged.experts.requires_grad_(False)
    train_both(paged, naive)
    assert_within(paged_gradients(paged), {"router.weight": naive.router.weight.grad}, 1e-6)


def test_a_plain_optimiser_is_refused_until_the_experts_are_frozen():
    paged, other = layer(), nn.Linear(2, 2)
    optimizer = torch.optim.SGD(paged.parameters(), lr=0.1)
    paged(inputs(9)).sum().backward()
    torch.optim.SGD(other.parameters(), lr=0.1).step()
    with pytest.raises(PagemoeError, match="SGD cannot see paged experts"):
        optimizer.step()
    paged.experts.requires_grad_(False)
    optimizer.zero_grad()
    paged(inputs(9)).sum().backward()
    optimizer.step()


def test_weights_changed_between_forward_and_backward_are_noticed():
    paged = layer()
    loss = paged.experts(*random_routing(4, COUNT, 2, WIDTH)).sum()
    paged.load_state_dict(layer(1).state_dict())
    with pytest.raises(PagemoeError, match="changed between forward and backward"):
        loss.backward()


def test_training_works_after_inference_mode():
    paged = layer()
    with torch.inference_mode():
        paged(inputs(9))
    naive = NaiveMoE(paged)
    train_both(paged, naive)
    assert_same_gradients(paged, naive)


def test_autocast_gives_finite_gradients_of_the_weights_dtype():
    paged = nn.Sequential(nn.Linear(WIDTH, WIDTH), layer())
    with torch.autocast("cpu", torch.bfloat16):
        paged(inputs(9)).sum().backward()
    gradients = paged_gradients(paged)
    assert len(gradients) == 5
    assert all(g.dtype == torch.float32 and g.isfinite().all() and g.any() for g in gradients.values())


@pytest.mark.parametrize("capacity_factor", [None, 1.0])
def test_an_empty_input_gives_an_empty_output(capacity_factor):
    paged, hidden = layer(capacity_factor=capacity_factor), inputs(2, 0).requires_grad_()
    paged(hidden).sum().backward()
    assert hidden.grad.shape == (2, 0, WIDTH)
    assert not paged_gradients(paged.experts)


def test_jitter_moves_the_router_only_in_training():
    plain, noisy, hidden = layer(), layer(jitter=0.5), inputs(30)
    assert not torch.equal(noisy(hidden), plain(hidden))
    assert_same_bits(hidden, inputs(30))
    assert_same_bits(noisy.eval()(hidden), plain(hidden))


def test_capacity_drops_late_tokens_and_counts_them():
    limited, hidden = layer(capacity_factor=1.5), inputs(1).expand(12, WIDTH)  # room for 6 tokens on each expert
    output = limited(hidden)
    assert_within(output[:6], NaiveMoE(limited)(hidden)[:6], 1e-6)
    assert not output[6:].any()
    assert limited.dropped == 12


def test_the_router_learns_with_one_choice():
    paged = layer(top_k=1)
    paged(inputs(9)).sum().backward()
    assert paged.router.weight.grad.abs().max() > 1e-3


def test_one_layers_imbalance_does_not_cancel_anothers():
    records = [RouterRecord(50.0 * torch.eye(4)[[e] * 8], torch.full((8, 1), e)) for e in range(4)]
    even = RouterRecord(50.0 * torch.eye(4), torch.arange(4)[:, None])
    assert (router_losses(records, None).balance.item(), router_losses([even], None).balance.item()) == pytest.approx(
        (4, 1)
    )
    assert router_losses([even], torch.zeros(2, 2)).balance == 0


@pytest.mark.parametrize("dtype", [torch.int32, torch.int16, torch.uint8])
def test_indices_may_be_any_integer_type(dtype):
    experts, (hidden, index, weights) = make(), random_routing(9, COUNT, 2, WIDTH)
    assert_same_bits(experts(hidden, index.to(dtype), weights), experts(hidden, index, weights))


def test_mistakes_are_named():
    experts, (hidden, index, weights) = make(), random_routing(9, COUNT, 2, WIDTH)
    mistakes = {
        "must hold integers": lambda: experts(hidden, weights, index),
        "must be below 6": lambda: experts(hidden, index + 1, weights),
        r"not \[9, 10\]": lambda: experts(hidden[:, 1:], index, weights),
        "kind must be": lambda: make(kind="glu"),
        "intermediate_size must be": lambda: make(intermediate_size=None),
        "resident must be": lambda: make(resident=0),
        "shared pager": lambda: make(pager=experts.pager, resident=2),
        "only 6 experts": lambda: layer(top_k=7),
        "no expert 6": lambda: experts.pager.grad(0, 6),
        "deep-copied": lambda: copy.deepcopy(experts),
        "is closed": lambda: (experts.pager.close(), experts(hidden, index, weights)),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(PagemoeError, match=message):
            mistake()
