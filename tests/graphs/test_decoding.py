"""Decoding in graphs against stock transformers, on the fake GPU and on a real one."""

import copy
import weakref

import pytest
import torch
from fake_gpu import ORDERS, FakeGpu
from graph_support import EXPERTS, LAYERS, assert_pool_is_sound, build_on, module_passes
from quant_support import dequantised_stock, packed, run, step, tokens

import pagemoe
from pagemoe.decode.graphs import session
from pagemoe.decode.paths import path_of
from pagemoe.serving.model_runner import ModelRunner, Segment
from pagemoe.tools.report.trace import Trace
from support import assert_same_bits, assert_within, load_stock, poison_free_slots

pytestmark = [pytest.mark.kernels, pytest.mark.filterwarnings("error:.*decoding falls back")]
TOLERANCE = 2e-5


def whole(stock, ids):
    with torch.no_grad():
        return stock(ids).logits


def decoded(model, ids, pieces, cache=None):
    logits, cache = run(model, ids.to(model.device), pieces, cache)
    return logits.cpu(), cache


@pytest.mark.families
@pytest.mark.parametrize("family", ["granitemoe", "mixtral", "olmoe", "qwen3_moe"])
def test_logits_and_cache_match_stock(small, gpu, family):
    model, ids = build_on(gpu, small(family), resident=5), tokens(7)
    with module_passes(model, 1):
        found, cache = decoded(model, ids, [5, 1, 1])
    expected, stock_cache = step(load_stock(small(family)), ids)
    assert path_of(model).name == "graph"
    assert_within(found, expected, TOLERANCE)
    assert_within(*([(x.keys.cpu(), x.values.cpu()) for x in c.layers] for c in (cache, stock_cache)), TOLERANCE)


TIERS = {
    "all resident": ("graph", {"resident": "100%"}),
    "no room to guess": ("graph", {"resident": 2}),
    "one slot": ("layer-graphs", {"resident": 1}),
    "from disk": ("layer-graphs", {"resident": 3, "frames": 2}),
}


def test_every_tier_gives_the_same_bits(small, gpu):
    found = []
    for name, options in TIERS.values():
        model = build_on(gpu, small(), **options)
        poison_free_slots(model.pager)
        with module_passes(model, 1):
            found.append(decoded(model, tokens(5), [3, 1, 1])[0])
        assert path_of(model).name == name
        assert_pool_is_sound(model)
    assert_same_bits(found[1:], found[:1] * 3)
    assert_within(found[0], whole(load_stock(small()), tokens(5)), TOLERANCE)


def test_a_step_is_one_replay_whichever_way_its_streams_interleave(small):
    """With three slots, every guess goes into a slot that the layer before has only just left."""
    folder, ids = small(num_hidden_layers=3), tokens(9)
    model, expected = build_on(gpu := FakeGpu(), folder, resident=3), whole(load_stock(folder), ids)
    cache = decoded(model, ids[:, :3], [2, 1])[1]
    replays, before = gpu.replays, model.pager.stats()
    for position, gpu.order in enumerate(2 * ORDERS, 3):
        assert_within(decoded(model, ids[:, [position]], 1, cache)[0], expected[:, [position]], TOLERANCE)
        assert model.pager.cache.weights.lent
    after = model.pager.stats()
    assert (gpu.replays - replays, gpu.captures) == (6, 1)
    assert after.hits + after.misses - before.hits - before.misses == 6 * 3 * 2
    assert after.prefetched - before.prefetched >= after.prefetch_hits - before.prefetch_hits > 0
    assert after.bytes_read == before.bytes_read == 3 * EXPERTS * model.pager.cache.weights.slot_bytes
    assert_pool_is_sound(model)


def test_prefill_and_decoding_share_the_slots_the_rates_and_the_cache(small, gpu, monkeypatch):
    monkeypatch.setattr(session, "SPARE_POSITIONS", 2)
    model, twin, ids = build_on(gpu, small(), resident=7), pagemoe.build_paged(small(), "cpu", resident=7), tokens(11)
    model.graph_decoding.prepare(model)
    for layer in range(LAYERS):  # forget the made-up token of the check
        model.pager.cache.weights.table.set_rates(layer, 0 * model.pager.cache.weights.table.rates(layer, EXPERTS))
    with module_passes(model, 2):
        early, cache = decoded(model, ids[:, :6], [3, 1, 1, 1])
        outgrown = weakref.ref(cache.layers[0].keys.untyped_storage())
        late, cache = decoded(model, ids[:, 6:], [4, 1], cache)
    assert outgrown() is None
    assert_within(torch.cat([early, late], 1), run(twin, ids, [3, 1, 1, 1, 4, 1])[0], TOLERANCE)
    for layer in range(LAYERS):
        assert model.pager.layers[layer].uses == twin.pager.layers[layer].uses
        assert_within(*(m.pager.cache.weights.table.rates(layer, EXPERTS) for m in (model, twin)), 1e-6)
    assert_pool_is_sound(model)
    cache.crop(-2)
    branch, other = copy.deepcopy(cache), torch.cat([ids[:, :9], tokens(1, seed=1)], 1)
    for continued, given in ((cache, ids[:, :10]), (branch, other)):
        assert_within(decoded(model, given[:, 9:], 1, continued)[0], whole(twin, given)[:, 9:], TOLERANCE)


def test_generate_gives_stocks_tokens_for_a_padded_batch(small, gpu):
    model, ids, mask = build_on(gpu, small(), resident=6), tokens(8).view(2, 4), torch.tensor([[1] * 4, [0, 0, 1, 1]])
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    with module_passes(model, 1), torch.inference_mode():
        found = model.generate(ids.to(model.device), attention_mask=mask.to(model.device), pad_token_id=0, **options)
    expected = load_stock(small()).generate(ids, attention_mask=mask, pad_token_id=0, **options)
    assert_same_bits(found.sequences.cpu(), expected.sequences)
    assert_within(torch.stack(found.logits).cpu(), torch.stack(expected.logits), TOLERANCE)


def test_a_servers_sequences_share_a_graph_and_keep_their_own_caches(small, gpu):
    model, texts = build_on(gpu, small(), resident=4), [tokens(4), tokens(7, seed=1)]
    passes, segments = ModelRunner(model), [Segment(text[0, :-1].tolist(), 0, None) for text in texts]
    with module_passes(model, 1), torch.inference_mode():
        passes.run(segments)
        found = passes.run(
            [Segment([int(t[0, -1])], len(s.tokens), s.cache) for t, s in zip(texts, segments, strict=True)]
        )
    assert_within(found.cpu(), torch.cat([whole(load_stock(small()), text)[:, -1] for text in texts]), TOLERANCE)
    assert [segment.cache.get_seq_length() for segment in segments] == [4, 7]


@pytest.mark.parametrize("flags", [("--quant", "int4"), ("--quant", "int8", "--int8-trunk")])
def test_quantised_experts_run_inside_the_graph(small, gpu, tmp_path, flags):
    store = packed(small(), tmp_path / "store", *flags)
    model = build_on(gpu, store, resident=4)
    with module_passes(model, 1):
        found = decoded(model, tokens(4), [3, 1])[0]
    assert_within(found, whole(dequantised_stock(store, small()), tokens(4)), TOLERANCE)


def test_bf16_is_about_as_close_to_fp32_as_stock_is(small, gpu):
    model, stock = build_on(gpu, small(), resident=4, dtype="bfloat16"), load_stock(small(), dtype=torch.bfloat16)
    with module_passes(model, 1):
        found = decoded(model, tokens(4), [1] * 4)[0]
    theirs, exact = whole(stock, tokens(4)), whole(stock.float(), tokens(4))
    assert found.dtype == torch.bfloat16
    assert (found - exact).abs().median() <= 1.1 * (theirs - exact).abs().median()


def test_trained_experts_survive_their_eviction_by_the_device(small, gpu):
    model, stock = build_on(gpu, small(), resident=4), load_stock(small())
    changed = {name: -tensor for name, tensor in stock.state_dict().items() if "down_proj" in name}
    for each in (model, stock):
        each.load_state_dict(changed, strict=False)
    cache = decoded(model, tokens(3)[:, :2], 2)[1]
    model.load_state_dict(changed, strict=False)
    assert model.pager.cache.weights.table.dirty
    with module_passes(model, 0):
        assert_within(decoded(model, tokens(3)[:, 2:], 1, cache)[0], whole(stock, tokens(3))[:, 2:], TOLERANCE)
    assert_same_bits({name: model.state_dict()[name] for name in changed}, changed)


def test_a_trace_sees_each_real_token_and_no_made_up_one(small, gpu):
    models = build_on(gpu, small(), resident=4), pagemoe.build_paged(small(), "cpu", resident=4)
    traces = [Trace(model.pager) for model in models]
    with module_passes(models[0], 1):
        for model, trace in zip(models, traces, strict=True):
            with trace.watching():
                decoded(model, tokens(4), [3, 1])
    assert traces[0].passes and traces[0].passes == traces[1].passes


@pytest.mark.cuda
@pytest.mark.parametrize("sequences", [1, 5, 16])
def test_a_delayed_stream_changes_no_bit(small, sequences, monkeypatch):
    from pagemoe.decode.graphs.device_page_table import DevicePageTable

    ids, pull, found = tokens(12 * sequences).view(sequences, 12), DevicePageTable.pull, []
    for delayed in (None, False, True):

        def late(self, number, *, guess, delayed=delayed):
            if guess is delayed:
                torch.cuda._sleep(2_000_000)
            pull(self, number, guess=guess)

        monkeypatch.setattr(DevicePageTable, "pull", late)
        model = build_on(None, small(num_hidden_layers=3), resident=2 * EXPERTS)
        with module_passes(model, 1):
            found.append(decoded(model, ids, [2, *[1] * 10])[0])
    assert_same_bits(found[1:], found[:1] * 2)
    assert_within(found[0], whole(load_stock(small(num_hidden_layers=3)), ids), TOLERANCE)


@pytest.mark.cuda
def test_peak_device_memory_is_within_the_budget(tmp_path):
    folder, budget = (
        pagemoe.create(tmp_path / "model", preset="granite-1b", overrides={"num_hidden_layers": 6}),
        640 << 20,
    )
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model = pagemoe.build_paged(folder, "cuda", device_memory=budget, max_context=512)
    with module_passes(model, 1):
        model.generate(tokens(100).cuda(), min_new_tokens=300, max_new_tokens=300)
    assert model.pager.stats().slots < model.pager.cache.experts
    assert torch.cuda.max_memory_allocated() - before <= budget
