"""Every kind of block in a graph, against stock transformers on the whole text at once."""

import copy

import pytest
import stand_in
import torch
from block_support import MODELS, choosing_without_groups, doubled, randomise_adapters, whole
from fake_gpu import FakeGpu
from gguf_support import mixed_types, write_gguf
from graph_support import build_on, module_passes
from quant_support import run, tokens

import pagemoe
from pagemoe.decode.paths import path_of
from support import assert_same_bits, assert_within, load_stock, save_stock

pytestmark = [pytest.mark.kernels, pytest.mark.filterwarnings("error:.*failed the check")]
TOLERANCE = 3e-5
RECURRENT = {"gated delta net", "Mamba-2", "short convolution"}


def saved(name, folder):
    family, settings, _ = MODELS[name]
    return save_stock(folder, family, **settings)


@pytest.mark.parametrize("name", MODELS)
def test_a_graph_continues_a_cache_with_stocks_logits_and_never_needs_the_host(tmp_path, gpu, name):
    """The fake GPU refuses a capture that reads a value, or makes a tensor from the host's."""
    model, ids, kinds = build_on(gpu, saved(name, tmp_path), resident=5), tokens(9), set(MODELS[name][2])
    with module_passes(model, 1):
        found, cache = run(model, ids[:, :8].to(model.device), [6, 1, 1])
    path = path_of(model)
    assert (path.name, set(path.fast)) == ("graph", {"norms", "router and experts", *kinds - RECURRENT})
    assert len(path.stock) == len(kinds & RECURRENT)
    stock = load_stock(tmp_path).to(model.device)
    rest = run(stock, ids[:, 8:].to(model.device), 1, copy.deepcopy(cache))[0]
    assert_within(torch.cat([found, rest], dim=1), whole(stock, ids.to(model.device)), TOLERANCE)


@pytest.mark.parametrize("name", ["window-sinks-clamped-experts", "latent"])
def test_unmerged_adapters_give_the_merged_models_logits_in_each_tier(tmp_path, gpu, name):
    source, lora, found = saved(name, tmp_path / "source"), pagemoe.LoraConfig(rank=3, targets="all"), []
    for resident, path in ((3, "graph"), (1, "layer-graphs")):
        model = randomise_adapters(build_on(gpu and FakeGpu(), source, resident=resident, trainable="lora", lora=lora))
        with module_passes(model, 1):
            found.append(run(model, tokens(4).to(model.device), [3, 1])[0].cpu())
        assert path_of(model).name == path
    model.save_pretrained(tmp_path / "merged")
    assert_same_bits(*found)
    assert_within(found[0], whole(load_stock(tmp_path / "merged"), tokens(4)), TOLERANCE)


def test_each_sequence_of_a_padded_batch_has_its_own_recurrent_state(tmp_path, gpu):
    model, ids = build_on(gpu, saved("delta-net", tmp_path), resident=6), tokens(8).view(2, 4)
    mask = torch.tensor([[1] * 4, [0, 0, 1, 1]])
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    with module_passes(model, 1):
        found = model.generate(ids.to(model.device), attention_mask=mask.to(model.device), pad_token_id=0, **options)
    expected = load_stock(tmp_path).generate(ids, attention_mask=mask, pad_token_id=0, **options)
    assert_within(torch.stack(found.logits).cpu(), torch.stack(expected.logits), TOLERANCE)


@pytest.mark.parametrize(
    ("name", "path", "change", "resident"),
    [
        ("window-sinks-clamped-experts", "layers.0.self_attn", doubled, 3),
        ("groups-partial-rotary", "layers.1.mlp.gate", choosing_without_groups, 1),
    ],
)
def test_a_look_alike_is_captured_as_its_stock_module(tmp_path, gpu, monkeypatch, name, path, change, resident):
    model, stock = build_on(gpu, saved(name, tmp_path), resident=resident), load_stock(tmp_path)
    kind = type(stock.model.get_submodule(path))
    monkeypatch.setattr(kind, "forward", change(kind.forward))
    with module_passes(model, 1):
        found = run(model, tokens(7).to(model.device), [5, 1, 1])[0]
    assert len(path_of(model).stock) == 1
    assert_within(found.cpu(), whole(stock, tokens(7)), TOLERANCE)


def test_a_gguf_decodes_from_its_blocks(tmp_path, gpu, monkeypatch):
    monkeypatch.setattr("pagemoe.kernels.matrix.LEAST_WEIGHTS", 1 << 30)  # the fake cannot record the CPU's kernels
    path, _ = write_gguf(
        tmp_path / "model.gguf", types=lambda name, shape: mixed_types(name.replace("ffn_up", "ffn_gate"), shape)
    )
    model, plain = build_on(gpu, path, resident=3, dtype="float32"), pagemoe.build_paged(path, "cpu", dtype="float32")
    with module_passes(model, 1):
        found = run(model, tokens(4).to(model.device), [3, 1])[0]
    assert_within(found.cpu(), whole(plain, tokens(4)), 1e-4)


@pytest.mark.stand_in
@pytest.mark.parametrize(("name", "resident", "path"), [("delta-net", 5, "graph"), ("latent", 1, "layer-graphs")])
def test_no_tensor_of_a_step_is_left_on_the_host(tmp_path, name, resident, path):
    with stand_in.with_graphs():
        model = pagemoe.build_paged(saved(name, tmp_path), "cuda", resident=resident, max_context=256)
        with module_passes(model, 1):
            found = run(model, tokens(4).cuda(), [3, 1])[0]
        assert path_of(model).name == path
    assert_within(found.cpu(), whole(load_stock(tmp_path), tokens(4)), TOLERANCE)
