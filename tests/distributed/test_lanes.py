"""Each rule of lanes, on two and four ranks."""

from dataclasses import asdict
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from distributed_support import WIDTH, Stack, refusal, rows
from torch import nn
from training_support import build

import pagemoe
from pagemoe.distributed import lanes
from pagemoe.experts.parallel import PADDED
from pagemoe.experts.routing import DROPPED, Routing
from support import NaiveExperts, assert_same_bits, assert_within, paged_gradients, random_routing, token_batch

LOADS_3_2_4 = torch.tensor([[2], [0], [1], [2], [0], [2], [1], [0], [2]])


def linear_experts(count):
    torch.manual_seed(0)
    return pagemoe.PagedExperts(num_experts=count, hidden_size=WIDTH, kind="linear", bias=True, resident=1)


def in_order(rows, weights):
    """The unpartitioned combine, from `[tokens, k, width]`."""
    total = torch.zeros_like(rows[:, 0], dtype=torch.promote_types(rows.dtype, torch.float32))
    for choice in range(rows.shape[1]):
        total = torch.addcmul(total, rows[:, choice], weights[:, choice, None].to(total.dtype))
    return total.to(rows.dtype)


def test_an_experts_assignments_are_dealt_in_turn_in_stable_order():
    assert lanes.deal(LOADS_3_2_4, 2).view(-1).tolist() == [0, 0, 0, 1, 1, 0, 1, 0, 1]
    index = random_routing(500, 7, 3, 1)[1]
    for expert in range(7):
        dealt = lanes.deal(index, 3)[index == expert].tolist()
        assert dealt == [number % 3 for number in range(len(dealt))]


def test_padded_and_dropped_assignments_take_no_turn():
    index = torch.tensor([[0, DROPPED], [PADDED, PADDED], [DROPPED, 0], [0, 1]])
    assert lanes.deal(index, 2).tolist() == [[0, -1], [-1, -1], [-1, 1], [0, 0]]


def loads_computed():
    experts = linear_experts(3)
    pagemoe.distribute(experts, lanes=2)
    experts(torch.ones(9, WIDTH), LOADS_3_2_4, torch.ones(9, 1))
    return experts.local.uses


def test_loads_of_3_2_and_4_become_2_1_2_and_1_1_2(worlds):
    assert worlds[2](loads_computed) == [[2, 1, 2], [1, 1, 2]]


def counted(spread):
    """Ten equal tokens, of which three are padding. Each of their two experts has room for five."""
    layer = Stack((4,), top_k=2, capacity_factor=1.25).layers[0]
    ranks = spread and pagemoe.distribute(layer, lanes=2)
    output = layer(torch.ones(10, WIDTH), mask=torch.arange(10) % 3 != 1).detach()
    return output, spread and asdict(ranks.lane_counts(layer.experts)), sum(layer.experts.local.uses)


def test_padded_and_dropped_assignments_are_left_out_and_counted_apart(worlds):
    expected = counted(False)[0]
    assert expected.any(1).nonzero().view(-1).tolist() == [0, 2, 3, 5, 6]
    for (output, counts, computed), local in zip(worlds[2](counted, True), (6, 4), strict=True):
        assert counts == {"total": 10, "local": local, "padded": 6, "dropped": 4}
        assert computed == local
        assert_within(output, expected, 1e-6)


def padded_model(folder, spread):
    """Two passes with different padding, and then one backward pass through both."""
    model, loss, counts = build(folder, resident=2).train(), 0, []
    ranks = spread and pagemoe.distribute(model, lanes=2)
    optimizer = pagemoe.PagedAdamW(model, lr=0.0)
    for seed, lengths in enumerate(([[9], [4]], [[3], [9]])):
        ids, mask = token_batch(seed)["input_ids"], torch.arange(9) < torch.tensor(lengths)
        loss += model(ids, attention_mask=mask.long(), labels=ids.masked_fill(~mask, -100)).loss
        counts += [ranks.lane_counts(model.model.layers[1].mlp.experts)] if spread else []
    loss.backward()
    optimizer.step()
    return paged_gradients(model), [(each.total, each.padded, each.dropped) for each in counts]


def test_a_built_models_attention_mask_marks_its_padding(worlds, tiny):
    for gradients, counts in worlds[2](padded_model, tiny, True):
        assert counts == [(26, 10, 0), (24, 12, 0)]
        assert_within(gradients, padded_model(tiny, False)[0], 1e-5)


def combine_case(dtype):
    generator = torch.Generator().manual_seed(0)
    _, index, weights = random_routing(40, 5, 3, WIDTH)
    index = index.masked_fill(torch.rand(index.shape, generator=generator) < 0.2, DROPPED)
    outputs = torch.randn(40, 3, WIDTH, generator=generator).to(dtype) * (index >= 0)[..., None]
    return index, outputs.requires_grad_(), weights


def lane_loss(output, lane):
    return (output * torch.randn(output.shape, generator=torch.Generator().manual_seed(lane))).mean(1).sin().sum()


def combining(dtype):
    group = pagemoe.distribute(nn.Identity(), lanes=dist.get_world_size()).lanes
    index, outputs, weights = combine_case(dtype)
    own = (group.take(index).view(-1) >= 0).nonzero().view(-1).flip(0)
    output = group.combine(Routing(index, 5), own, outputs.view(-1, WIDTH)[own], weights)
    lane_loss(output, dist.get_rank()).backward()
    return output.detach(), outputs.grad, weights.grad


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_every_lane_gets_the_unpartitioned_combine_exactly_in_the_same_dtype(worlds, size, dtype):
    _, outputs, weights = combine_case(dtype)
    assert_same_bits([output for output, *_ in worlds[size](combining, dtype)], [in_order(outputs, weights)] * size)


@pytest.mark.parametrize("size", [2, 4])
def test_gradients_of_outputs_and_weights_add_up_to_those_of_the_summed_loss(worlds, size):
    index, outputs, weights = combine_case(torch.float32)
    sum(lane_loss(in_order(outputs * (index >= 0)[..., None], weights), lane) for lane in range(size)).backward()
    _, of_outputs, of_weights = zip(*worlds[size](combining, torch.float32), strict=True)
    assert_within((sum(of_outputs), sum(of_weights)), (outputs.grad, weights.grad), 1e-6)


def through_experts(expert_parallel):
    experts = linear_experts(5)
    ranks = pagemoe.distribute(experts, lanes=2, expert_parallel=expert_parallel)
    hidden, index, weights = random_routing(12, 5, 3, WIDTH)
    output = experts(hidden, index, weights)
    lane_loss(output, dist.get_rank()).backward()
    biases = torch.zeros(5, WIDTH)
    for expert in ranks.held(experts):  # a page holds the mean over the ranks that share the layer
        biases[expert] = experts.pager.grad(0, expert)["proj_bias"] * expert_parallel
    return output.detach(), hidden.grad, weights.grad, biases


@pytest.mark.parametrize("expert_parallel", [1, 2])
def test_the_same_holds_through_paged_experts(worlds, expert_parallel):
    naive, (hidden, index, weights) = NaiveExperts(linear_experts(5).state_dict()), random_routing(12, 5, 3, WIDTH)
    expected = naive(hidden, index, weights)
    (lane_loss(expected, 0) + lane_loss(expected, 1)).backward()
    outputs, *gradients = zip(*worlds[2](through_experts, expert_parallel), strict=True)
    assert_same_bits(*outputs)
    assert_within(outputs[0], expected, 1e-6)
    assert_within([sum(each) for each in gradients], [hidden.grad, weights.grad, naive.gradients()["proj_bias"]], 1e-6)


def cancelling(dtype):
    """The second token's first and last rows are computed on one lane, and its middle row on the other."""
    experts = linear_experts(4)
    biases = torch.tensor([1e20, 1, -1e20, 0])[:, None].expand(4, WIDTH)
    experts.load_state_dict({"proj": torch.zeros(4, WIDTH, WIDTH), "proj_bias": biases})
    pagemoe.distribute(experts.to(dtype), lanes=2)
    index = torch.tensor([[1, 3, DROPPED], [0, 1, 2], [2, 0, 1]])
    return experts(torch.ones(3, WIDTH, dtype=dtype), index, torch.ones(3, 3)).detach()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_rows_are_summed_in_top_k_order_whichever_lane_computed_them(worlds, dtype):
    expected = torch.tensor([1, 0, 1], dtype=dtype)[:, None].expand(3, WIDTH)
    assert_same_bits(worlds[2](cancelling, dtype), [expected] * 2)


def with_a_bad_deal(lane, **checks):
    """Lane 1 believes that token 4's only assignment belongs to `lane`, or that token 0's is its own."""
    experts, deal = linear_experts(3), lanes.deal(LOADS_3_2_4, 2)
    pagemoe.distribute(experts, lanes=2, **checks)
    deal[0 if lane else 4] = lane if dist.get_rank() else deal[0 if lane else 4]
    with mock.patch.object(lanes, "deal", lambda *_: deal):
        arguments = torch.ones(9, WIDTH), LOADS_3_2_4, torch.ones(9, 1)
        return experts(*arguments).any(1).tolist() if checks else refusal(experts, *arguments)


def test_the_coverage_check_finds_an_assignment_that_no_lane_computed_or_two_did(worlds):
    assert worlds[2](with_a_bad_deal, 0) == ["no lane computed choice 0 of token 4"] * 2
    assert worlds[2](with_a_bad_deal, 1) == ["the lanes computed too many rows for choice 0 of token 0"] * 2
    assert worlds[2](with_a_bad_deal, 0, check_coverage=False) == [[token != 4 for token in range(9)]] * 2


def with_other_routing(fault, **checks):
    experts = linear_experts(8)
    pagemoe.distribute(experts, lanes=4, **checks)
    hidden, index, weights = (tensor.detach() for tensor in random_routing(5000, 8, 2, WIDTH))
    if dist.get_rank() == 2 and fault == "order":
        index[3217] = index[3217].flip(0)
    if dist.get_rank() == 2 and fault == "weight":
        weights[3217, 1] *= 1.1
    tokens = 4999 if dist.get_rank() == 2 and fault == "length" else 5000
    arguments = hidden[:tokens], index[:tokens], weights[:tokens]
    return len(experts(*arguments)) if checks else refusal(experts, *arguments)


@pytest.mark.parametrize(
    ("fault", "detail"),
    [
        ("order", "lanes 0 and 2 disagree on 1 of 5000 tokens, first on token 3217"),
        ("weight", "lanes 0 and 2 disagree on 1 of 5000 tokens, first on token 3217"),
        ("length", "lane 0 has 10000 assignments and lane 2 has 9998"),
    ],
)
def test_the_routing_check_finds_one_row_in_thousands_on_every_lane(worlds, fault, detail):
    for message in worlds[4](with_other_routing, fault):
        assert message.startswith(f"routing differs between lanes: {detail}")


def test_the_routing_check_can_be_turned_off(worlds):
    assert worlds[4](with_other_routing, "weight", check_routing=False) == [5000] * 4


def noisy_outputs():
    model = Stack(seed=dist.get_rank(), jitter=0.5)
    pagemoe.distribute(model, lanes=2)
    return model(**rows(64, 0)).item()


def test_lanes_draw_the_same_noise_and_other_ranks_their_own(worlds):
    losses = worlds[4](noisy_outputs)
    assert losses[0] == losses[1] != losses[2] == losses[3]
