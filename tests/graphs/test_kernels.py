"""The kernels of norms, activations, routers and attention, against float64."""

from types import SimpleNamespace

import pytest
import torch
from triton_support import DEVICE, AtOnce, assert_near, integers, normal, rms_norm, unwritten

from pagemoe.decode.blocks import Norm, Pairing, Rotary, Router
from pagemoe.decode.graphs.attention import CacheLayer
from pagemoe.decode.graphs.operations import Operations, Pending
from pagemoe.kernels.projection import Activation, Curve, Gating
from pagemoe.pager.header import Spec

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("seeded")]


class Program(Operations):
    def __init__(self, dtype=torch.float32):
        super().__init__(AtOnce, torch.device(DEVICE), dtype)

    def given(self, rows):
        self._count, value = len(rows), self.program.kept(rows.shape[1], rows.dtype)
        self.program.keep(value)[: len(rows)] = rows
        return value

    def results(self, *values):
        kept = [self.program.keep(value)[: self._count] for value in values]
        self.program.queue(0, self._count)
        return kept


@pytest.mark.parametrize(("terms", "dtype"), [(1, torch.bfloat16), (3, torch.float16)])
def test_the_residual_and_the_norm(terms, dtype):
    do, hidden, update, gain = Program(dtype), normal(2, 45), normal(2, terms * 45), normal(45, dtype=dtype)
    weights = normal(2, terms) if terms > 1 else torch.ones(2, 1, device=DEVICE)
    pending = Pending(do.given(hidden), do.given(update), do.given(weights) if terms > 1 else None, 0.25)
    normed, summed = do.results(do.norm(Norm(size=45, epsilon=0.125, gain=gain, offset=1.0), pending), pending.summed)
    expected = hidden.double() + 0.25 * (update.double().view(2, terms, 45) * weights[..., None]).sum(1)
    assert_near(summed, expected)
    assert_near(normed, rms_norm(expected, gain.double() + 1, 0.125))


@pytest.mark.parametrize("curve", Curve)
def test_activations(curve):
    for activation in (Activation(curve=curve), Activation(curve=curve, gating=Gating.HALVES, limit=2.0, shift=1.0)):
        do, x = Program(), 3 * normal(2, 150)
        assert_near(*do.results(do.activate(activation, [do.given(x)])), activation(x.double()))


def routed(logits, **settings):
    do, choices = Program(), integers([-1] * 3 * len(logits))
    weights = do.program.kept(3, torch.float32)
    do.route(Router(logits=(), top_k=3, **settings), do.given(logits), choices, weights)
    return *do.results(weights), choices.view(-1, 3)


@pytest.mark.parametrize("renormalise", [False, True])
def test_routing_with_ties_and_nan(renormalise):
    logits = torch.stack([normal(11), torch.zeros(11, device=DEVICE), unwritten(11), 200 * normal(11)])
    weights, choices = routed(logits, renormalise=renormalise)
    best = logits.double().softmax(1).topk(3)
    expected = best.values / (best.values.sum(1, keepdim=True) if renormalise else 1)
    assert choices[:3].tolist() == [best.indices[0].tolist(), [0, 1, 2], [0, 1, 2]]
    assert choices[3].tolist() == logits[3].topk(3).indices.tolist()
    assert_near(weights[[0, 1, 3]], expected[[0, 1, 3]])
    assert not weights[2].isfinite().any()


def test_routing_among_the_best_groups():
    logits, bias, factors = torch.cat([normal(4, 15), unwritten(1, 15)]), normal(15), normal(15)
    settings = {"groups": 5, "top_groups": 2, "factor": 2.5, "epsilon": 0.125, "expert_factors": factors}
    weights, choices = routed(logits, sigmoid=True, choice_bias=bias, **settings)
    scores = logits[:4].double().sigmoid()
    keys = (scores + bias).view(4, 5, 3)
    worst = keys.topk(2).values.sum(2).topk(3, largest=False).indices
    index = keys.scatter(1, worst[..., None].expand(4, 3, 3), -torch.inf).flatten(1).topk(3).indices
    kept = scores.gather(1, index)
    assert torch.equal(choices[:4].long(), index) and len(set(choices[4].tolist()) & set(range(15))) == 3
    assert_near(weights[:4], 2.5 * factors[index] * kept / (kept.sum(1, keepdim=True) + 0.125))


def cached(lengths, heads, sizes, dtype):
    """A layer, its table, and each sequence's keys and values, with NaN wherever a step must not look."""
    stores = [[unwritten(heads, length + 3, size, dtype=dtype) for size in sizes] for length in lengths]
    for store, length in zip(stores, lengths, strict=True):
        for part in store:
            part[:, :length] = normal(heads, length, part.shape[2])
    rows = [[0] * 4 + [*(p.data_ptr() for p in store), n + 3, n] for store, n in zip(stores, lengths, strict=True)]
    keeps = SimpleNamespace(specs=[Spec((heads, size), dtype) for size in sizes])
    return CacheLayer(AtOnce, keeps, 1), integers(rows, torch.int64), stores


@pytest.mark.parametrize("pairing", Pairing)
def test_a_head_is_normed_clipped_rotated_and_appended(pairing):
    lengths, (x, gain, angles) = (3, 7), (normal(2, 5 + 3 * 12), normal(12), normal(2, 8))
    layer, table, stores = cached(lengths, 3, (12, 6), torch.float32)
    before, rotary = [store[0].clone() for store in stores], Rotary(angles=None, pairs=4, pairing=pairing)
    norm = Norm(size=12, epsilon=0.125, gain=gain)
    layer.append(x, table, 0, start=5, norm=norm, clip=1.0, rotary=rotary, angles=angles)
    y, (cos, sin) = rms_norm(x[:, 5:].double().view(2, 3, 12), gain, 0.125).clamp(-1, 1), angles[:, None].chunk(2, 2)
    first, second = y[..., :8].chunk(2, 2) if pairing == Pairing.HALVES else (y[..., :8:2], y[..., 1:8:2])
    turned = torch.stack(
        [first * cos - second * sin, second * cos + first * sin], 3 if pairing.name == "ADJACENT" else 2
    )
    for (keys, _), old, length, expected in zip(
        stores, before, lengths, torch.cat([turned.flatten(2), y[..., 8:]], 2), strict=True
    ):
        assert_near(keys[:, length - 1], expected)
        old[:, length - 1] = keys[:, length - 1]
        torch.testing.assert_close(keys, old, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("dtype", "extras"), [(torch.float32, False), (torch.float32, True), (torch.bfloat16, False)])
def test_attention_over_caches_of_different_lengths(dtype, extras):
    """The first leaves a split with nothing to do, and the second gives one several blocks."""
    lengths, queries, mixed = (3, 77), 3 * normal(2, 6, 20, dtype=dtype), unwritten(2, 6 * 12)
    layer, table, stores = cached(lengths, 2, (20, 12), dtype)
    given = {"sinks": normal(6), "gates": normal(2, 6, 2, 12), "cap": 2.0} if extras else {}
    layer.attend(mixed, queries.flatten(1), table, 0.25, **given)
    for row, (store, length) in enumerate(zip(stores, lengths, strict=True)):
        keys, values = (part[:, :length].double().repeat_interleave(3, 0) for part in store)
        scores = 0.25 * keys @ queries[row, :, :, None].double()
        if extras:
            scores = torch.cat([2 * (scores / 2).tanh(), given["sinks"].view(6, 1, 1)], 1)
        expected = (scores.softmax(1)[:, :length] * values).sum(1) * (
            given["gates"][row, :, 1].sigmoid() if extras else 1
        )
        assert_near(mixed[row], expected.flatten(), 2**-8 if dtype == torch.bfloat16 else 0)


def test_latent_attention_with_more_heads_than_one_tile():
    layer, table, ((latent, turned),) = cached([21], 1, (24, 4), torch.float32)
    queries, rotated, mixed = normal(18, 24), normal(18, 4), unwritten(1, 18 * 24)
    layer.attend(mixed, queries.view(1, -1), table, 0.25, rotated=rotated.view(1, -1))
    latent, turned = latent[0, :21].double(), turned[0, :21].double()
    assert_near(
        mixed.view(18, 24), (0.25 * (queries.double() @ latent.T + rotated.double() @ turned.T)).softmax(1) @ latent
    )


def test_recurrent_states_are_gathered_and_put_back():
    layer, table, stores = cached([2, 2], 3, (7, 9), torch.bfloat16)
    layer.move(batch := unwritten(2, 3, 5, 9, dtype=torch.bfloat16), table, 1, back=False)
    torch.testing.assert_close(batch, torch.stack([store[1] for store in stores]), rtol=0, atol=0, equal_nan=True)
    layer.move(batch := normal(2, 3, 5, 9, dtype=torch.bfloat16), table, 1, back=True)
    assert torch.equal(batch, torch.stack([store[1] for store in stores]))
