"""`create` writes a quantised store directly."""

import pytest
import torch
from quant_support import dequantised_stock, tokens
from training_support import cli

import pagemoe
from pagemoe.pager.errors import PagemoeError
from support import assert_within, folder_bytes, tiny_config


@pytest.mark.parametrize(("family", "quant"), [("qwen3_moe", "int4"), ("granitemoe", "int8"), ("gpt_oss", "int4")])
def test_the_store_holds_weights_of_the_configs_deviation_and_runs_as_stock_would(tmp_path, family, quant):
    sizes = {"intermediate_size": 64} | ({"moe_intermediate_size": 64} if family == "qwen3_moe" else {})
    config = tiny_config(family, **sizes)
    store, dense = (pagemoe.create(tmp_path / str(q), config=config, quant=q) for q in (quant, None))
    stock, model = dequantised_stock(store, dense), pagemoe.build_paged(store, "cpu", resident=2)
    experts = next(tensor for name, tensor in stock.state_dict().items() if name.endswith("experts.down_proj"))
    assert len(experts.unique(dim=0)) == len(experts)
    assert (experts.std().item(), experts.mean().item()) == pytest.approx((0.1, 0), abs=0.004)
    assert {layer.maths.quantised.name for layer in model.pager.layers.values()} == {quant}
    with torch.no_grad():
        assert_within(model(tokens(9)).logits, stock(tokens(9)).logits, 2e-5)


@pytest.mark.parametrize("quant", [None, "int4"])
def test_the_command_and_any_number_of_threads_write_the_same_bytes(tmp_path, monkeypatch, quant):
    assert cli("create", tmp_path / "one", "--layers", 1, "--json", *(("--quant", quant) if quant else ())).json
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    three = pagemoe.create(tmp_path / "three", overrides={"num_hidden_layers": 1}, quant=quant)
    assert folder_bytes(three) == folder_bytes(tmp_path / "one")


@pytest.mark.parametrize(("quant", "cause"), [("int4", "multiple of 32, but .*down_proj has 19"), ("fp8", "one of")])
def test_an_impossible_format_is_refused_before_anything_is_written(tmp_path, quant, cause):
    with pytest.raises(PagemoeError, match=cause):
        pagemoe.create(tmp_path / "model", config=tiny_config(), quant=quant)
    assert not list(tmp_path.iterdir())
