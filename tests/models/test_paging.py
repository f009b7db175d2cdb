"""Paging changes what a built model costs, and never its answers."""

import random
import time

import pytest
import torch

import pagemoe
from pagemoe.experts.maths import ExpertMaths
from pagemoe.kernels import precision
from pagemoe.pager.buffers import BLOCK
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.origins import StoredPage
from support import (
    EXPERTS,
    TOP_K,
    assert_same_bits,
    assert_within,
    folder_bytes,
    load_stock,
    paged_gradients,
    poison_free_slots,
    save_stock,
    token_batch,
)

PAGE_BYTES = 3 * 19 * 32 * 4  # of one expert in `tiny`


def results(folder, resident, *, prefetch=True, device="cpu", **options):
    """Decoding, then three accumulated passes, after a history that differs with `resident`."""
    model = pagemoe.build_paged(folder, device, resident=resident, **options)
    model.pager.cache.prefetch = prefetch
    poison_free_slots(model.pager)
    with torch.no_grad():
        model(token_batch(resident, 1, resident)["input_ids"].to(device))
    prompt = token_batch(rows=1, length=3)["input_ids"].to(device)
    found = [model.generate(prompt, max_new_tokens=3, output_logits=True, return_dict_in_generate=True).logits]
    for seed, length in enumerate([9, 2, 21]):
        poison_free_slots(model.pager)
        output = model.train()(**{name: t.to(device) for name, t in token_batch(seed, length=length).items()})
        output.loss.backward()
        found.append((output.logits.detach(), paged_gradients(model)))
    return found


@pytest.mark.parametrize(("dtype", "native"), [("float32", False), ("bfloat16", False), ("bfloat16", True)])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_logits_and_gradients_have_the_same_bits_for_every_resident(tiny, monkeypatch, dtype, native, device):
    monkeypatch.setattr(precision, "cpu_has_bf16", lambda: native)
    expected = results(tiny, 2 * EXPERTS, dtype=dtype, device=device)
    for resident, prefetch in [(1, True), (TOP_K, True), (7, True), (7, False)]:
        assert_same_bits(results(tiny, resident, prefetch=prefetch, dtype=dtype, device=device), expected)


def test_slow_reads_slow_compute_and_shuffled_slots_change_nothing(tiny, monkeypatch):
    expected, rng = results(tiny, 2 * EXPERTS), random.Random(0)

    def delayed(function):
        return lambda *args: (time.sleep(rng.choice([0, 0.001])), function(*args))[1]

    def any_unpinned(table, speculative=False):
        return rng.choice([slot for slot, pins in enumerate(table._refs) if not pins] or [None])

    monkeypatch.setattr(StoredPage, "read", delayed(StoredPage.read))
    monkeypatch.setattr(ExpertMaths, "forward", delayed(ExpertMaths.forward))
    assert_same_bits(results(tiny, 3), expected)
    assert_same_bits(results(tiny, 5, prefetch=False), expected)
    monkeypatch.setattr("pagemoe.pager.page_table.PageTable.victim", any_unpinned)
    assert_same_bits(results(tiny, 11), expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_every_gradient_matches_stock_on_later_passes_too(tiny, device):
    stock, paged = load_stock(tiny).to(device).train(), pagemoe.build_paged(tiny, device, resident=3).train()
    for seed in range(4):
        for model in (stock, paged):
            if seed != 2:  # the third pass accumulates
                model.zero_grad()
            model(**{name: t.to(device) for name, t in token_batch(seed, length=3 + seed).items()}).loss.backward()
        assert_within(paged_gradients(paged), {name: p.grad for name, p in stock.named_parameters()}, 1e-5)


@pytest.mark.parametrize("resident", [1, 3, 9, 16])
@pytest.mark.parametrize("prefetch", [False, True])
def test_a_long_prompt_reads_each_expert_once(tiny, resident, prefetch):
    model = pagemoe.build_paged(tiny, "cpu", resident=resident)
    model.pager.cache.prefetch = prefetch
    with torch.no_grad():
        model(token_batch(length=200)["input_ids"])
    stats = model.pager.stats()
    assert (stats.bytes_read, stats.misses, stats.peak_resident) == (16 * PAGE_BYTES, 16, resident)
    assert bool(stats.prefetch_hits) == prefetch


def test_slots_are_allocated_once_and_match_the_plan(tiny):
    model = pagemoe.build_paged(tiny, "cpu", resident=3).train()
    allocations = set()
    for seed in range(3):
        model(**token_batch(seed)).loss.backward()
        pools = model.pager.cache.pools.values()
        allocations |= {slot.buffer.untyped_storage() for pool in pools for slot in pool.slots}
    rows = {row.label: row.device for row in model.pager.cache.planner.plan.rows}
    assert sum(storage.nbytes() for storage in allocations) == rows["experts"] + rows["expert gradients"]
    assert rows["experts"] == rows["expert gradients"] == 3 * 2 * BLOCK
    assert rows["trunk"] == sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_disable` is deprecated")
def test_autograd_never_saves_a_slot(tiny, checkpointing):
    model, saved = pagemoe.build_paged(tiny, "cpu", resident=3).train(), []
    if not checkpointing:
        model.gradient_checkpointing_disable()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        model(**token_batch())
    slots = model.pager.cache.weights.slots[0].buffer.untyped_storage().data_ptr()
    assert saved
    assert not [t for t in saved if t.untyped_storage().data_ptr() == slots or {19, 38} & set(t.shape)]


@pytest.mark.parametrize("fused", [False, True])
def test_large_unaligned_experts_are_read_straight_into_slots(tmp_path, fused):
    folder = save_stock(tmp_path, fused=fused, moe_intermediate_size=2049, num_hidden_layers=1)
    paged, ids = pagemoe.build_paged(folder, "cpu", resident=3), token_batch()["input_ids"]
    stock = load_stock(folder)
    assert any(offset % 256 for offset in paged.pager.cache.weights.layers[0].layout.offsets.values())
    assert_same_bits(paged.state_dict(), stock.state_dict())
    assert_within(paged(ids).logits, stock(ids).logits, 1e-5)


def test_inference_writes_nothing_and_training_never_writes_the_source(tiny, tmp_path):
    before, model = folder_bytes(tiny), pagemoe.build_paged(tiny, "cpu", resident=1, workdir=tmp_path / "work")
    model.generate(token_batch()["input_ids"], max_new_tokens=3)
    assert not model.pager.stats().bytes_written
    assert not (tmp_path / "work").exists()
    optimizer = pagemoe.PagedAdamW(model.train(), lr=0.1)
    model(**token_batch()).loss.backward()
    optimizer.step()
    assert model.pager.stats().bytes_written
    model.pager.close()
    assert folder_bytes(tiny) == before
    assert not folder_bytes(tmp_path)


def test_a_shard_cut_short_after_loading_is_an_error_and_not_garbage(tmp_path):
    model = pagemoe.build_paged(save_stock(tmp_path), "cpu", resident=2)
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.truncate(10_000)
    with pytest.raises(PagemoeError, match=r"model.safetensors is truncated"):
        model(**token_batch())


def test_max_context_is_kept(tiny):
    model, prompt = pagemoe.build_paged(tiny, "cpu", max_context=10), token_batch(rows=1)["input_ids"]
    assert model.generate(prompt, max_new_tokens=1).shape == (1, 10)
    with pytest.raises(PagemoeError, match="max_context is 10"):
        model.generate(prompt, min_new_tokens=5, max_new_tokens=5)


@pytest.mark.hub
def test_granite_answers_with_a_quarter_of_its_experts_resident(granite):
    from transformers import AutoTokenizer

    model, tokenizer = pagemoe.build_paged(granite, resident="25%"), AutoTokenizer.from_pretrained(granite)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    answer = model.generate(**prompt.to(model.device), max_new_tokens=12, do_sample=False)
    assert "Paris" in tokenizer.decode(answer[0])
    assert model.pager.stats().peak_resident == 192


@pytest.mark.parametrize("max_context", [8, None])
def test_the_context_is_counted_from_the_cache_without_position_ids(tiny, max_context):
    model, token = pagemoe.build_paged(tiny, "cpu", max_context=max_context), torch.tensor([[1]])
    with torch.no_grad():
        cache = model(torch.ones(1, 8 if max_context else 256, dtype=torch.long), use_cache=True).past_key_values
        if max_context:
            with pytest.raises(ValueError, match="reached 9 tokens, but max_context is 8"):
                model(token, past_key_values=cache)
        else:
            model(token, past_key_values=cache)
            assert model.pager.cache.planner.workload.context > 256
