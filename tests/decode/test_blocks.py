"""Every kind of block on the fast path, against stock transformers on the whole text at once."""

import copy
import functools
import logging
from contextlib import contextmanager

import pytest
import torch
import transformers
from block_support import MODELS, choosing_without_groups, doubled, randomise_adapters, whole
from quant_support import CACHE, calls_to, dequantised_stock, packed, run, step, tokens
from training_support import cli

import pagemoe
from pagemoe.decode.paths import path_of
from pagemoe.experts.layer import ExpertLayer
from support import assert_same_bits, assert_within, load_stock, poison_free_slots, save_stock

TOLERANCE = 3e-5
each_model = pytest.mark.parametrize("name", MODELS)
pytestmark = pytest.mark.families


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def get(name):
        family, settings, _ = MODELS[name]
        return save_stock(tmp_path_factory.mktemp(family), family, **settings)

    return get


@contextmanager
def passes_through_modules(model, count):
    with calls_to(type(model.base_model), "forward") as calls:
        yield
    assert sum(arguments[0] is model.base_model for arguments in calls) == count


def with_random_adapters(folder, **options):
    lora = pagemoe.LoraConfig(rank=4)
    return randomise_adapters(pagemoe.build_paged(folder, "cpu", trainable="lora", lora=lora, **options))


@each_model
def test_fast_and_stock_steps_continue_one_cache_with_stocks_logits(folder_of, name):
    model, ids = pagemoe.build_paged(folder_of(name), "cpu", resident=3), tokens(20)
    path = path_of(model)
    assert (path.name, path.fast, path.stock) == ("fused", ("norms", *MODELS[name][2], "router and experts"), ())
    with passes_through_modules(model, 2):
        found, cache = run(model, ids[:, :17], [2, *[1] * 9, 3, 1, 1, 1])
    stock = load_stock(folder_of(name))
    rest = run(stock, ids[:, 17:], 1, copy.deepcopy(cache))[0]
    assert_within(torch.cat([found, rest], dim=1), whole(stock, ids), TOLERANCE)


@each_model
def test_unmerged_adapters_give_the_merged_models_logits(folder_of, name, tmp_path):
    model, ids = with_random_adapters(folder_of(name), resident=5), tokens(12)
    with passes_through_modules(model, 1):
        found = run(model, ids, [2, *[1] * 10])[0]
    model.save_pretrained(tmp_path / "merged")
    assert path_of(model).stock == ()
    assert_within(found, whole(load_stock(tmp_path / "merged"), ids), TOLERANCE)
    assert (found - whole(load_stock(folder_of(name)), ids)).abs().max() > 0.01


def decode_together(model, rows, steps=7):
    """`[rows, steps, vocabulary]`, after prompts of different lengths."""
    caches = [step(model, tokens(2 + 3 * row, row))[1] for row in rows]
    with torch.no_grad():
        each = [model.fused_decoding.forward_many(model, [9 * row + n for row in rows], caches) for n in range(steps)]
    return torch.stack(each, dim=1)


@pytest.mark.parametrize(
    "name",
    [
        "window-sinks-clamped-experts",
        "latent",
        "delta-net",
        "mamba-multipliers",
        "short-convolution",
        "sandwich-heads-of-512",
    ],
)
def test_neither_a_batch_nor_the_resident_experts_change_a_bit(folder_of, name):
    model = with_random_adapters(folder_of(name), resident="100%", dtype="bfloat16")
    expected = torch.cat([decode_together(model, [row]) for row in range(3)])
    assert_same_bits(decode_together(model, range(3)), expected)
    for resident in (1, 11):
        model = with_random_adapters(folder_of(name), resident=resident, dtype="bfloat16")
        poison_free_slots(model.pager)
        assert_same_bits(decode_together(model, range(3)), expected)
    exact = decode_together(with_random_adapters(folder_of(name)), range(3))
    assert (expected - exact).abs().median() < 0.01 * exact.abs().max()


@pytest.mark.parametrize("name", ["window-sinks-clamped-experts", "delta-net"])
@pytest.mark.parametrize("beams", [1, 2])
def test_generate_takes_a_padded_batch_and_beams(folder_of, name, beams):
    model, ids = pagemoe.build_paged(folder_of(name), "cpu"), torch.cat([tokens(6, seed) for seed in range(2)])
    mask = torch.ones_like(ids)
    mask[0, :4] = 0
    options = {"attention_mask": mask, "max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "num_beams": beams}
    with passes_through_modules(model, 1):
        found, expected = (
            each.generate(ids, output_logits=True, return_dict_in_generate=True, **options)
            for each in (model, load_stock(folder_of(name)))
        )
    assert_within(found.logits, expected.logits, TOLERANCE)


@pytest.mark.parametrize("plain", [False, True], ids=["sliding-cache", "plain-cache"])
def test_a_window_slides_past_the_end_of_its_store(folder_of, plain):
    folder, ids = folder_of("window-everywhere"), tokens(80)
    model, cache = pagemoe.build_paged(folder, "cpu"), transformers.DynamicCache() if plain else None
    cache = step(model, ids[:, :2], cache)[1]
    other = copy.deepcopy(cache)
    with torch.no_grad():
        found = [model.fused_decoding.forward_many(model, [t, 0], [cache, other])[0] for t in ids[0, 2:].tolist()]
    assert_within(torch.stack(found), whole(load_stock(folder), ids)[0, 2:], TOLERANCE)
    assert cache.get_seq_length() == 80 and cache.layers[0].keys.shape[2] == (80 if plain else 4)


def test_latent_attention_folds_an_int8_expansion(folder_of, tmp_path):
    store, ids = packed(folder_of("latent"), tmp_path / "store", "--int8-trunk"), tokens(8)
    model = pagemoe.build_paged(store, "cpu")
    assert model.model.layers[0].self_attn.kv_b_proj.matrix.data.dtype == torch.int8 and path_of(model).stock == ()
    with passes_through_modules(model, 1):
        found = run(model, ids, [2, *[1] * 6])[0]
    assert_within(found, whole(dequantised_stock(store, folder_of("latent")), ids), TOLERANCE)


def test_python_is_left_out_while_the_experts_are_resident_and_the_counts_are_kept(folder_of):
    model = pagemoe.build_paged(folder_of("window-everywhere"), "cpu", resident="100%")
    cache = run(model, tokens(61), [60, 1])[1]
    before, uses = model.pager.stats(), sum(sum(layer.uses) for layer in model.pager.layers.values())
    with calls_to(ExpertLayer, "decode") as misses:
        run(model, tokens(5), 1, cache)
    assert not misses and model.pager.stats().hits - before.hits == 5 * 2 * 2
    assert sum(sum(layer.uses) for layer in model.pager.layers.values()) - uses == 5 * 2 * 2


@pytest.mark.parametrize(
    ("name", "path", "change", "stock_block"),
    [
        ("delta-net", "layers.0.linear_attn", doubled, "Qwen3_5MoeGatedDeltaNet"),
        ("window-sinks-clamped-experts", "layers.0.self_attn", doubled, "GptOssAttention"),
        ("groups-partial-rotary", "layers.1.mlp.gate", choosing_without_groups, "Glm4MoeMoE"),
        ("window-everywhere", "layers.0", doubled, None),
    ],
)
def test_a_look_alike_runs_its_stock_module(folder_of, monkeypatch, name, path, change, stock_block):
    model, stock, ids = pagemoe.build_paged(folder_of(name), "cpu"), load_stock(folder_of(name)), tokens(10)
    kind = type(stock.model.get_submodule(path))
    monkeypatch.setattr(kind, "forward", change(kind.forward))
    assert (path_of(model).name, path_of(model).stock) == (
        ("fused", (stock_block,)) if stock_block else ("modules", ())
    )
    with passes_through_modules(model, 1 if stock_block else 9):
        found = run(model, ids, [2, *[1] * 8])[0]
    assert_within(found, whole(stock, ids), TOLERANCE)
    if stock_block:
        assert_same_bits(decode_together(model, range(2)), torch.cat([decode_together(model, [n]) for n in range(2)]))


def test_an_unknown_block_runs_its_stock_module_and_build_says_so(tmp_path):
    folder, ids = save_stock(tmp_path, "qwen3_moe", hidden_act="tanh"), tokens(8)
    report = cli("build", folder, "--device", "cpu", "--json").json
    assert report["blocks"] == {"fast": ["norms", "attention"], "stock": ["Qwen3MoeSparseMoeBlock"]}
    model = pagemoe.build_paged(folder, "cpu")
    with passes_through_modules(model, 1):
        found = run(model, ids, [2, *[1] * 6])[0]
    assert_within(found, whole(load_stock(folder), ids), TOLERANCE)


def test_a_cache_that_records_its_past_is_left_to_the_modules(folder_of):
    model, ids = pagemoe.build_paged(folder_of("window-everywhere"), "cpu"), tokens(12)
    cache = step(model, ids[:, :8])[1]
    cache.activate_past_recording()
    for seed in range(2):
        step(model, tokens(1, seed), cache)
        cache.crop(-1)
    found = run(model, ids[:, 8:9], 1, cache)[0]
    assert_within(found, whole(load_stock(folder_of("window-everywhere")), ids)[:, 8:9], TOLERANCE)


def test_no_advice_to_install_gpu_kernels_is_logged(folder_of):
    model, records = pagemoe.build_paged(folder_of("delta-net"), "cpu"), []
    logger, handler = logging.getLogger("transformers"), logging.Handler()
    handler.emit = records.append
    logging.Logger.warning_once.cache_clear()
    logger.addHandler(handler)
    try:
        with torch.no_grad():
            model(tokens(5), **{CACHE: None})
    finally:
        logger.removeHandler(handler)
    assert not records
