"""The chunked loss, recompute, the balance loss and the widened trunk."""

import pytest
import torch
import torch.nn.functional as F
from mixer_support import save_kind
from torch.utils._python_dispatch import TorchDispatchMode

import pagemoe
from pagemoe.experts.layer import ExpertLayer
from pagemoe.kernels import precision
from pagemoe.models import loss, tiled_loss
from pagemoe.pager.errors import PagemoeError
from pagemoe.torch_internals import in_backward
from support import (
    EXPERTS,
    TOP_K,
    VOCABULARY,
    assert_same_bits,
    assert_within,
    load_stock,
    paged_gradients,
    token_batch,
)


class Watch(TorchDispatchMode):
    """Records each operation's name and result, in backward too. `change` may replace the result."""

    def __init__(self, change=lambda name, result, args: result):
        super().__init__()
        self.seen, self._change = [], change

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        result = self._change(name, func(*args, **kwargs or {}), args)
        if isinstance(result, torch.Tensor):
            self.seen.append((name, result.shape, result.dtype))
        return result


def build(folder, **options):
    return pagemoe.build_paged(folder, "cpu", resident=3, **options).train()


def stock_gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(loss, "LOSS_CHUNK_ELEMENTS", 35 * VOCABULARY)
    monkeypatch.setattr(tiled_loss, "TILE_ROWS", 35)
    monkeypatch.setattr(tiled_loss, "LOSS_COLUMNS", 100)


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe", "gemma4"])
@pytest.mark.parametrize("extra", [{}, {"num_items_in_batch": 200}])
def test_a_loss_in_chunks_equals_stock_and_never_makes_full_logits(tmp_path, small_chunks, family, extra):
    stock, paged = load_stock(save_kind(tmp_path, family)).train(), build(tmp_path)
    batch = token_batch(rows=3, length=41) | extra
    batch["labels"] = batch["labels"].masked_fill(batch["labels"] % 5 == 0, -100)
    expected = stock(**batch).loss
    expected.backward()
    with Watch() as watch:
        found = paged(**batch).loss
        found.backward()
    assert_within((found, paged_gradients(paged)), (expected, stock_gradients(stock)), 1e-5)
    whole = [
        shape.numel() // VOCABULARY for name, shape, _ in watch.seen if shape[-1:] == (VOCABULARY,) and name != "t"
    ]
    assert max(whole) == 3  # the last token of each row


def test_a_head_that_is_not_plain_is_called_on_a_few_rows_at_a_time(tiny, small_chunks):
    stock, paged, rows = load_stock(tiny).train(), build(tiny), []
    for model in (stock, paged):
        model.lm_head.register_forward_hook(lambda _, __, logits: rows.append(logits.shape[1]) or logits.flip(-1))
        model(**token_batch(length=41)).loss.backward()
    assert_within(paged_gradients(paged), stock_gradients(stock), 1e-5)
    assert max(rows[1:]) == 35


def test_a_label_outside_the_vocabulary_is_refused(tiny, small_chunks):
    ids = token_batch(length=41)["input_ids"]
    with pytest.raises(PagemoeError, match="a token below 260"):
        build(tiny)(ids, labels=ids + 10)


def test_tiles_share_buffers_and_sum_bf16_gradients_in_fp32(monkeypatch):
    monkeypatch.setattr(tiled_loss, "TILE_ROWS", 8)
    monkeypatch.setattr(tiled_loss, "LOSS_COLUMNS", 24)
    torch.manual_seed(0)
    narrow = [
        t.bfloat16().requires_grad_() for t in (torch.randn(2048, 16), 0.2 * torch.randn(60, 16), torch.randn(60))
    ]
    wide, targets = [t.detach().double().requires_grad_() for t in narrow], torch.randint(60, (2048,))
    F.cross_entropy(F.linear(*wide), targets, reduction="sum").backward()
    tiled_loss.tiled_loss(*narrow, targets, tiled_loss.Squash()).backward()
    for found, expected in zip(narrow, wide, strict=True):  # 256 sums in bf16 would be 2% off
        assert (found.grad - expected.grad).norm() < 0.004 * expected.grad.norm()
    made = []
    for rows in (8, 32):
        with Watch() as watch:
            tiled_loss.tiled_loss(narrow[0][:rows], *narrow[1:], targets[:rows], tiled_loss.Squash()).backward()
        made.append(sum(name in ("new_empty", "_to_copy") and shape.numel() >= 8 * 12 for name, shape, _ in watch.seen))
    assert made[0] == made[1]


@pytest.mark.parametrize("length", [9, 41])
def test_a_batch_with_no_labels_has_a_loss_and_gradients_of_zero(tiny, small_chunks, length):
    paged, ids = build(tiny), token_batch(length=length)["input_ids"]
    found = paged(ids, labels=torch.full_like(ids, -100)).loss
    found.backward()
    assert found == 0
    assert not any(gradient.any() for gradient in paged_gradients(paged).values())


READERS = {
    "attribute": lambda output: output.logits,
    "key": lambda output: output["logits"],
    "position": lambda output: output[1],
    "get": lambda output: output.get("logits"),
    "dict": lambda output: dict(output)["logits"],
    "iteration": lambda output: output[list(output)[1]],
}


def test_logits_beside_a_loss_are_computed_when_read(tiny):
    paged, expected = build(tiny).eval(), load_stock(tiny)(**token_batch()).logits
    for read in READERS.values():
        output = paged(**token_batch())
        with Watch() as watch:
            assert output.loss is output["loss"] is output[0] is output.get("loss")
        assert not watch.seen
        assert_within(read(output), expected, 1e-5)
    assert_within(paged(**token_batch(), return_dict=False)[1], expected, 1e-5)


def test_logits_read_after_a_step_are_refused(tiny):
    paged = build(tiny)
    optimizer, output = pagemoe.PagedAdamW(paged, lr=0.1), paged(**token_batch())
    output.loss.backward()
    optimizer.step()
    with pytest.raises(PagemoeError, match="before the optimiser steps"):
        _ = output.logits


def test_recompute_counts_nothing_twice_and_stops_short_of_the_experts(tiny, monkeypatch):
    paged, forward, experts, attention = build(tiny), ExpertLayer.forward, [], []
    monkeypatch.setattr(
        ExpertLayer, "forward", lambda layer, *args: experts.append(layer.index) or forward(layer, *args)
    )
    paged.model.layers[0].self_attn.register_forward_hook(lambda *_: attention.append(in_backward()))
    output = paged(**token_batch(), output_router_logits=True)
    output.loss.backward()
    assert (attention, experts, len(output.router_logits)) == ([False, True], [0, 1], 2)
    assert [sum(layer.uses) for layer in paged.pager.layers.values()] == [18 * TOP_K] * 2


def test_a_tie_that_recompute_would_break_the_other_way_keeps_its_first_routing(tiny):
    def break_ties_differently(name, result, args):
        if name != "topk" or not in_backward():
            return result
        return result[0], (result[1] + 1) % EXPERTS

    stock, paged = load_stock(tiny).train(), build(tiny)
    for model in (stock, paged):
        for layer in model.model.layers:
            layer.mlp.gate.weight.data.zero_()
        with Watch(break_ties_differently):
            model(**token_batch()).loss.backward()
    assert_within(paged_gradients(paged), stock_gradients(stock), 1e-5)


def test_the_balance_loss_is_stock_per_layer_and_ignores_padding(tiny):
    from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

    ids, mask = token_batch()["input_ids"], torch.arange(9) < torch.tensor([[9], [4]])
    stock, paged = load_stock(tiny), build(tiny)
    routers = stock(ids, attention_mask=mask, output_router_logits=True).router_logits
    expected = sum(load_balancing_loss_func((logits[mask.flatten()],), EXPERTS, TOP_K) for logits in routers) / 2
    found = paged(ids.masked_fill(~mask, 7), attention_mask=mask, output_router_logits=True).aux_loss
    assert_within(found, expected, 1e-5)
    expected.backward()
    found.backward()
    name = "model.layers.0.mlp.gate.weight"
    assert_within(paged_gradients(paged)[name], stock_gradients(stock)[name], 1e-5)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_disable` is deprecated")
def test_the_balance_loss_is_linear_in_its_coefficient_and_the_same_with_recompute(tiny):
    def gradients(coefficient, recompute=True):
        paged = build(tiny)
        paged.config.router_aux_loss_coef = coefficient
        if not recompute:
            paged.gradient_checkpointing_disable()
        paged(**token_batch(), output_router_logits=True).loss.backward()
        return paged_gradients(paged)

    none, once, twice = (gradients(c)["model.layers.1.mlp.gate.weight"] for c in (0.0, 1.0, 2.0))
    assert (once - none).abs().max() > 1e-2
    assert_within(twice - none, 2 * (once - none), 1e-5)
    assert_within(gradients(1.0), gradients(1.0, recompute=False), 1e-6)


@pytest.mark.parametrize("autocast", [False, True])
def test_without_bf16_instructions_weights_stay_bf16_and_products_are_fp32(
    tiny_bf16, monkeypatch, small_chunks, autocast
):
    monkeypatch.setattr(precision, "cpu_has_bf16", lambda: False)
    paged, exact, batch = build(tiny_bf16), load_stock(tiny_bf16, dtype=torch.float32), token_batch(length=30)
    with Watch() as watch:
        with torch.autocast("cpu", enabled=autocast):
            found = paged(**batch).loss
        found.backward()
    assert {dtype for name, _, dtype in watch.seen if name in ("mm", "bmm", "addmm")} == {torch.float32}
    assert_same_bits(paged.state_dict(), load_stock(tiny_bf16).state_dict())
    expected = exact(**batch).loss
    expected.backward()
    assert_within(found, expected, 0.01)
    for name, gradient in paged_gradients(paged).items():
        assert gradient.dtype == torch.bfloat16
        assert torch.cosine_similarity(gradient.flatten().float(), stock_gradients(exact)[name].flatten(), 0) > 0.97


@pytest.mark.parametrize("trainable", ["all", "experts"])
def test_trainable_chooses_what_gets_a_gradient(tiny, trainable):
    paged = build(tiny, trainable=trainable)
    paged(**token_batch()).loss.backward()
    found = paged_gradients(paged)
    assert "model.layers.0.mlp.experts.down_proj" in found
    assert ("model.layers.0.mlp.gate.weight" in found, "lm_head.weight" in found) == (True, trainable == "all")
    assert not build(tiny, trainable=None)(**token_batch()).loss.requires_grad
