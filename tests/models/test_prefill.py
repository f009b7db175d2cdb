"""Long inputs go in blocks, chunks and passes, and give what stock transformers gives whole."""

import pytest
import torch
import transformers
from mixer_support import MIXERS, save_kind
from torch.utils._python_dispatch import TorchDispatchMode

import pagemoe
from pagemoe.checkpoint import internals
from pagemoe.memory import needs
from pagemoe.models import attention, prefill
from pagemoe.models.sizing import measure_trunk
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

LENGTH = 150


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    sizes = {"NARROW_BLOCK": 16, "QUERY_BLOCK": 24, "KEPT_MASK_KEYS": 100, "PASS_TOKENS": 64, "SCAN_TOKENS": 32}
    for module in (attention, needs, prefill):
        for name in sizes.keys() & vars(module).keys():
            monkeypatch.setattr(module, name, sizes[name])


@pytest.fixture(scope="module", params=list(MIXERS))
def folder(request, tmp_path_factory):
    return save_kind(tmp_path_factory.mktemp(request.param), request.param)


class Squares(TorchDispatchMode):
    """Notes each tensor that has a row and a column for every token."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and sum(LENGTH <= size <= LENGTH + 1 for size in result.shape) > 1:
            self.found.append(str(func))
        return result


def padded(side):
    ids, mask = token_batch(length=LENGTH)["input_ids"], torch.ones(2, LENGTH, dtype=torch.long)
    mask[1, slice(0, 21) if side == "left" else slice(-21, None)] = 0
    return {"input_ids": ids, "attention_mask": mask}


def test_generate_takes_a_long_padded_prompt_in_passes_whatever_is_resident(folder):
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    found = []
    for resident in (1, "100%"):
        paged = pagemoe.build_paged(folder, "cpu", resident=resident)
        found.append(paged.generate(**padded("left"), **options, pad_token_id=0).logits)
    assert_same_bits(*found)
    assert_within(found[0], load_stock(folder).generate(**padded("left"), **options, pad_token_id=0).logits, 2e-5)
    seen = []
    with paged.pager.stepping(observer=lambda layer, experts, loads, tokens: seen.append(tokens)):
        paged.generate(padded("left")["input_ids"][:1], max_new_tokens=1, do_sample=False, pad_token_id=0)
    assert seen == [tokens for tokens in (64, 64, 22) for _ in paged.pager.layers]


@pytest.mark.parametrize("padding", [False, True])
def test_training_and_scoring_match_stock_with_no_whole_matrix_of_scores(folder, padding):
    batch = padded("right") if padding else {"input_ids": token_batch(rows=1, length=LENGTH)["input_ids"]}
    batch["labels"] = batch["input_ids"].masked_fill(batch.get("attention_mask", torch.tensor(1)) == 0, -100)
    stock, paged = load_stock(folder).train(), pagemoe.build_paged(folder, "cpu", resident=3)
    expected = stock(**batch, use_cache=False).loss
    expected.backward()
    with Squares() as squares:
        with torch.no_grad():
            scored = paged(**batch, use_cache=False).loss
        trained = paged.train()(**batch).loss
        trained.backward()
    assert not squares.found
    gradients = {name: weight.grad for name, weight in stock.named_parameters() if weight.grad is not None}
    assert_within((scored, trained, paged_gradients(paged)), (expected, expected, gradients), 2e-5)


def held_by(cache):
    values = [value for layer in cache.layers for value in vars(layer).values()]
    values += [item for value in values if isinstance(value, dict) for item in value.values()]
    return sum(value.untyped_storage().nbytes() for value in values if torch.is_tensor(value) and value.dim())


@pytest.mark.parametrize("rows", [1, 5])
@torch.no_grad()
def test_the_plan_knows_what_each_layer_keeps_and_the_rows_that_decoding_adds(folder, rows):
    paged, ids = pagemoe.build_paged(folder, "cpu", max_context=LENGTH + 1), token_batch(0, rows, LENGTH)["input_ids"]
    cache, planner = internals.cache_in(paged(ids, use_cache=True)), paged.pager.cache.planner
    prefilled = held_by(cache)
    assert prefilled == planner.trunk.cache_bytes(rows * LENGTH, rows)
    paged(ids[:, :1], **internals.cache_keyword(cache))
    spare = next(row.device for row in planner.plan.rows if row.label == "spare cache rows")
    assert held_by(cache) - prefilled == spare > 0 and prefilled <= planner.plan.cache_bytes


def test_layers_that_only_the_config_tells_apart_are_each_measured():
    skeleton = internals.build_skeleton(tiny_config("gpt_oss"), torch.float32)
    for layer in skeleton.model.layers:
        layer.self_attn.sliding_window = layer.self_attn.layer_type = layer.attention_type = None
    internals.strip_experts(skeleton)
    assert [state.window for state in measure_trunk(skeleton, [], torch.device("cpu")).states] == [3, 0]


@pytest.mark.parametrize("name", ["sliding", "gpt_oss"])
def test_a_static_cache_and_attention_weights_still_work(name, tmp_path):
    stock, paged = load_stock(save_kind(tmp_path, name)), pagemoe.build_paged(tmp_path, "cpu")
    options = padded("left") | {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    assert_same_bits(paged.generate(**options, cache_implementation="static"), stock.generate(**options))
    if name == "gpt_oss":
        ids = options["input_ids"]
        assert_within(
            paged(ids, output_attentions=True).attentions, stock(ids, output_attentions=True).attentions, 1e-5
        )


def test_a_recurrence_that_cannot_continue_takes_its_prompt_whole(tmp_path):
    stock, paged = load_stock(save_kind(tmp_path, "lfm2")), pagemoe.build_paged(tmp_path, "cpu")
    mixer = paged.model.layers[0].conv

    def forgetting(hidden_states, forward=mixer.forward, **arguments):
        if hidden_states.shape[1] > 1 and (cache := internals.cache_in(arguments)) is not None:
            cache.layers[0].reset()
        return forward(hidden_states, **arguments)

    mixer.forward = forgetting
    ids = token_batch(rows=1, length=LENGTH)["input_ids"]
    with torch.no_grad():
        assert_within(paged(ids, logits_to_keep=30).logits, stock(ids, logits_to_keep=30).logits, 2e-5)
    assert not paged.prefill.continues and not paged.prefill.shares


def test_a_sink_keeps_its_score_in_bf16():
    query, key, value = (torch.zeros(1, 1, 40, 8, dtype=torch.bfloat16) for _ in range(3))
    key[..., 0], query[..., 0], value[...] = 1, 100, 1
    # The first query's one key scores 30. Were the sink's 30.07 / 0.3 rounded to bf16, its share would be 2% off.
    found = attention._fused(query, key, value, None, sinks=torch.tensor([30.07]), scale=0.3, dropout=0.0)
    assert_within(found[0, 0, 0, 0].float(), torch.tensor(-0.07).sigmoid(), 2e-3)


@pytest.mark.skipif("deepseek_v32" not in transformers.CONFIG_MAPPING, reason="needs a newer transformers")
def test_a_family_that_makes_masks_of_its_own_keeps_its_stock_attention(tmp_path):
    sparse = {
        "index_topk": 20,
        "index_head_dim": 8,
        "index_n_heads": 16,
        "mlp_layer_types": ["dense", "sparse", "sparse"],
    }
    stock = load_stock(save_stock(tmp_path, "deepseek_v32", **FAMILIES["deepseek_v3"] | sparse))
    paged, ids = pagemoe.build_paged(tmp_path, "cpu"), token_batch(rows=1, length=LENGTH)["input_ids"]
    with torch.no_grad():
        assert_within(paged(ids).logits, stock(ids).logits, 2e-5)
    assert paged.pager.cache.planner.trunk.score_heads == 4
