"""The fused decoder against the stock forward, and the cases that it must leave to transformers."""

import copy
import sys
from contextlib import contextmanager

import pytest
import torch
from quant_support import CACHE, calls_to, prefill_and_decode, run, step, tokens
from torch import nn
from training_support import build, train

import pagemoe
from pagemoe.kernels.matrix import cpu_kernels
from support import assert_same_bits, assert_within, load_stock

TOLERANCE = 2e-5
each_family = pytest.mark.parametrize("family", ["granitemoe", "mixtral", "olmoe", "qwen3_moe"])


def pair(folder, resident=3):
    return pagemoe.build_paged(folder, "cpu", resident=resident), load_stock(folder)


def whole(stock, ids):
    with torch.no_grad():
        return stock(ids).logits


@contextmanager
def unfused_passes(model, count):
    """Check how many passes go through transformers' own modules."""
    with calls_to(type(model.model), "forward") as calls:
        yield
    assert sum(arguments[0] is model.model for arguments in calls) == count


@pytest.mark.families
@each_family
def test_logits_and_cache_match_stock_until_after_the_store_is_outgrown(wide, family):
    (model, stock), ids = pair(wide(family), "100%"), tokens(300)
    with unfused_passes(model, 1):
        early, cache = run(model, ids[:, :9], [5, 1, 1, 1, 1])
        first_store = cache.layers[0].keys.untyped_storage().nbytes()
        late, cache = run(model, ids[:, 9:], 1, cache)
    assert cache.layers[0].keys.untyped_storage().nbytes() > first_store
    expected, stock_cache = step(stock, ids)
    assert_within(torch.cat([early, late], dim=1), expected, TOLERANCE)
    assert_within(*([(layer.keys, layer.values) for layer in c.layers] for c in (cache, stock_cache)), TOLERANCE)


@pytest.mark.families
@each_family
def test_a_cache_can_be_cropped_extended_and_copied(wide, family):
    (model, stock), ids, others = pair(wide(family)), tokens(24), tokens(24, seed=1)
    with unfused_passes(model, 2):
        _, cache = run(model, torch.cat([ids[:, :8], others[:, :4]], dim=1), [4, *[1] * 8])
        cache.crop(-4)
        found, cache = run(model, ids[:, 8:20], [1, 1, 1, 6, 1, 1, 1], cache)
        twin = copy.deepcopy(cache)
        turns = [[step(model, x[:, [n]], c)[0] for x, c in ((ids, cache), (others, twin))] for n in range(20, 24)]
    own, branch = (torch.cat(logits, dim=1) for logits in zip(*turns, strict=True))
    assert_within(torch.cat([found, own], dim=1), whole(stock, ids)[:, 8:], TOLERANCE)
    assert_within(branch, whole(stock, torch.cat([ids[:, :20], others[:, 20:]], dim=1))[:, 20:], TOLERANCE)


@pytest.mark.families
@each_family
def test_generate_gives_stocks_tokens(wide, family):
    (model, stock), options = pair(wide(family)), {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False}
    with unfused_passes(model, 1), torch.inference_mode():
        found = model.generate(tokens(5), **options)
    assert_same_bits(found, stock.generate(tokens(5), **options))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_as_close_to_fp32_as_stock_is(wide, dtype):
    model, stock = pagemoe.build_paged(wide(), "cpu", dtype=dtype), load_stock(wide(), dtype=dtype)
    with unfused_passes(model, 1):
        found = run(model, tokens(24), [2, *[1] * 22])[0]
    theirs, exact = whole(stock, tokens(24)), whole(stock.float(), tokens(24))
    assert found.dtype == dtype
    assert (found - exact).abs().median() <= (theirs - exact).abs().median()


def test_given_positions_are_used(wide):
    model, stock = pair(wide())
    with unfused_passes(model, 1):
        results = [
            step(m, tokens(1), step(m, tokens(4))[1], position_ids=torch.tensor([[40]]))[0] for m in (model, stock)
        ]
    assert_within(*results, TOLERANCE)


def halve(_, __, output):
    return output / 2


def patch_forward(model):
    head = model.lm_head
    head.forward = lambda x: nn.functional.linear(x, head.weight) / 2


def swap_weight(model):
    weight = model.model.layers[1].self_attn.o_proj.weight
    weight.data = -weight.data


def scale_in_place(model):
    model.model.layers[1].self_attn.o_proj.weight.data.neg_()


CHANGES = {  # and whether the kernel can go on
    "hook": (lambda m: m.model.layers[1].self_attn.o_proj.register_forward_hook(halve), False),
    "pre-hook": (lambda m: m.model.layers[0].mlp.register_forward_pre_hook(lambda _, x: (-x[0],)), False),
    "patch": (patch_forward, False),
    "wrapper": (lambda m: setattr(m.model, "norm", nn.Sequential(m.model.norm, nn.Tanh())), True),
    "new-weight": (swap_weight, True),
    "changed-weight": (scale_in_place, True),
}


@pytest.mark.parametrize("decoded_first", [0, 2])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_the_model_takes_effect_at_the_next_token(wide, name, decoded_first):
    (model, stock), (change, stays_fused), results = pair(wide()), CHANGES[name], []
    with unfused_passes(model, 1 if stays_fused else 4):
        for each in (model, stock):
            _, cache = run(each, tokens(4 + decoded_first), [4, *[1] * decoded_first])
            change(each)
            results.append(run(each, tokens(3, seed=1), 1, cache)[0])
    assert_within(*results, TOLERANCE)


def test_a_global_hook_sees_every_module(wide):
    model, seen = pagemoe.build_paged(wide(), "cpu"), []
    _, cache = run(model, tokens(5), [4, 1])
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        step(model, tokens(1), cache)
    assert model.model.layers[1].self_attn in seen


def test_a_lora_run_decodes_without_merging(wide, tmp_path):
    model = train(build(wide(), "lora", resident=3), 2).model.eval()
    model.save_pretrained(tmp_path / "merged")
    with unfused_passes(model, 2):
        found = prefill_and_decode(model)
    assert_within(found, prefill_and_decode(load_stock(tmp_path / "merged")), TOLERANCE)
    assert (found - prefill_and_decode(load_stock(wide()))).abs().max() > 0.1


def test_it_steps_aside_for_a_mask_with_a_hole(wide):
    (model, stock), ids = pair(wide()), torch.cat([tokens(6, seed) for seed in range(2)])
    mask = torch.ones_like(ids)
    mask[0, 2] = 0
    options = {"attention_mask": mask, "max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    with unfused_passes(model, 4):
        found, expected = (
            m.generate(ids, output_logits=True, return_dict_in_generate=True, **options) for m in (model, stock)
        )
    assert_within(found.logits, expected.logits, TOLERANCE)


def test_it_steps_aside_for_hidden_states_and_gradients(wide):
    model, stock = pair(wide())
    outputs = [m(tokens(1), output_hidden_states=True, **{CACHE: step(m, tokens(4))[1]}) for m in (model, stock)]
    assert_within(*(output.hidden_states for output in outputs), TOLERANCE)
    assert model(tokens(1), **{CACHE: step(model, tokens(4))[1]}).logits.requires_grad
    model.config.output_hidden_states = True
    with torch.no_grad():
        assert len(model(tokens(1), **{CACHE: step(model, tokens(4))[1]}).hidden_states) == 3


def test_without_numba_a_model_decodes_through_torch(wide, monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", None)
    cpu_kernels.cache_clear()
    try:
        model, stock = pair(wide())
        with pytest.warns(UserWarning, match="CPU kernels failed the check"), unfused_passes(model, 8):
            found = prefill_and_decode(model)
    finally:
        cpu_kernels.cache_clear()
    assert_within(found, prefill_and_decode(stock), TOLERANCE)
