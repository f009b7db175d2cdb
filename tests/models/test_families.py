"""Every family, in both disk layouts, against stock transformers."""

import pytest
import torch
from safetensors.torch import load_file

import pagemoe
from support import (
    FAMILIES,
    assert_same_bits,
    assert_within,
    load_stock,
    paged_gradients,
    save_stock,
    tiny_config,
    token_batch,
)

pytestmark = [pytest.mark.families, pytest.mark.parametrize("family", FAMILIES)]


@pytest.mark.parametrize("fused", [False, True], ids=["original", "fused"])
def test_logits_and_every_gradient_match_stock(tmp_path, family, fused):
    folder = save_stock(tmp_path, family, fused=fused, shard="40KB" if fused else "5GB")
    stock, paged = load_stock(folder).train(), pagemoe.build_paged(folder, "cpu", resident=3).train()
    expected, found = stock(**token_batch(), use_cache=False), paged(**token_batch())
    assert_within(found.loss, expected.loss, 1e-5)
    assert_within(found.logits, expected.logits, 1e-5)
    expected.loss.backward()
    found.loss.backward()
    gradients = {name: p.grad for name, p in stock.named_parameters() if p.grad is not None}
    assert_within(paged_gradients(paged), gradients, 1e-5)
    assert paged.pager.stats().peak_resident == 3


def test_generation_matches_stock_and_guesses_the_next_layer(tmp_path, family):
    folder = save_stock(tmp_path, family)
    paged, prompt = pagemoe.build_paged(folder, "cpu", resident=5), token_batch(rows=1, length=3)["input_ids"]
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}
    assert_same_bits(paged.generate(prompt, **options), load_stock(folder).generate(prompt, **options))
    assert paged.pager.stats().prefetch_hits > 0


def test_router_logits_are_raw_scores_and_the_balance_loss_trains_each_router(tmp_path, family):
    paged = pagemoe.build_paged(save_stock(tmp_path, family), "cpu").train()
    output = paged(**token_batch(), output_router_logits=True)
    assert len(output.router_logits) == len(paged.pager.layers)
    assert all(logits.shape == (18, 8) and logits.min() < 0 for logits in output.router_logits)
    output.aux_loss.backward()
    routers = [p for name, p in paged.named_parameters() if name.endswith((".gate.weight", ".router.weight"))]
    assert len(routers) == len(paged.pager.layers)
    assert all(router.grad.abs().max() > 0 for router in routers)


def test_export_gives_the_file_that_stock_transformers_wrote(tmp_path, family):
    for fused in (False, True):
        source, out = save_stock(tmp_path / f"source-{fused}", family, fused=fused), tmp_path / f"out-{fused}"
        pagemoe.build_paged(source, resident=1).save_pretrained(out)
        assert_same_bits(load_file(out / "model.safetensors"), load_file(source / "model.safetensors"))


def test_created_checkpoint_loads_whole_in_stock_transformers(tmp_path, family):
    folder = pagemoe.create(tmp_path / "model", config=tiny_config(family))
    stock, report = load_stock(folder, output_loading_info=True)
    assert not any(report.values())
    ids = token_batch()["input_ids"]
    with torch.no_grad():
        assert_within(pagemoe.build_paged(folder, "cpu", resident=2)(ids).logits, stock(ids).logits, 1e-5)
