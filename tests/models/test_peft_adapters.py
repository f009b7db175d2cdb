"""PEFT's adapters on paged models, with PEFT as the oracle."""

import shutil

import pytest
import torch
from published_support import (
    edit_config,
    edit_tensors,
    load_published,
    save_adapter,
    save_vision_model,
    tensors_of,
)
from quant_support import dequantised_stock, packed, prefill_and_decode
from safetensors.torch import save_file
from training_support import (
    build,
    cli,
    flip_byte,
    logits_of,
    manifest_of,
    saved_tensors,
    text_file,
    train,
    train_words,
)

import pagemoe
from support import EXPERTS, assert_same_bits, assert_within, load_stock, paged_gradients, save_stock, token_batch

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
BOTH = ["experts.gate_up_proj", "experts.down_proj"]
EVERYTHING = {
    "target_modules": ["q_proj", "o_proj", "embed_tokens"],
    "target_parameters": [*BOTH, "mlp.gate.weight"],
    "modules_to_save": ["input_layernorm"],
    "rank_pattern": {"gate_up_proj": 5, r"1\.self_attn\.o_proj": 2},
    "alpha_pattern": {"down_proj": 7},
    "use_rslora": True,
}
KINDS = {
    "attention": ("qwen3_moe", {"target_modules": ["q_proj", "v_proj"]}),
    "all-linear": ("deepseek_v3", {"target_modules": "all-linear"}),
    "one projection": ("mixtral", {"target_modules": [], "target_parameters": ["1.mlp.experts.down_proj"]}),
    "transposed experts": ("gpt_oss", {"target_modules": ["k_proj"], "target_parameters": BOTH, "bias": "lora_only"}),
    "tied head": ("granitemoe", {"target_modules": ["lm_head"]}),
    "tied embedding": ("granitemoe", {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]}),
}


@pytest.fixture(scope="module")
def adapted(tiny, tmp_path_factory):
    """An adapter of every kind of part on `tiny`, and PEFT's logits."""
    folder = tmp_path_factory.mktemp("adapter")
    return folder, logits_of(save_adapter(load_stock(tiny), folder, **EVERYTHING))


def with_peft(source, adapter):
    return peft.PeftModel.from_pretrained(load_stock(source), adapter)


def exported(source, out, *flags):
    assert cli("export", source, "--out", out, "--json", *flags).json
    return out


@pytest.mark.families
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_decodes_and_exports_as_in_peft(tmp_path, kind):
    source, adapter = save_stock(tmp_path / "source", KINDS[kind][0]), tmp_path / "adapter"
    oracle = save_adapter(load_stock(source), adapter, **KINDS[kind][1]).eval()
    expected = logits_of(oracle)
    assert (expected - logits_of(load_stock(source))).abs().max() > 0.01
    assert_within(prefill_and_decode(build(source, adapter=adapter, resident=3)), prefill_and_decode(oracle), 2e-5)
    assert_within(logits_of(load_stock(exported(adapter, tmp_path / "merged"))), expected, 2e-5)
    assert_within(logits_of(with_peft(source, exported(adapter, tmp_path / "again", "--adapter"))), expected, 2e-5)


def test_an_adapter_is_a_source_an_option_or_lies_beside_the_weights(tiny, adapted, tmp_path):
    adapter, expected = adapted
    beside = shutil.copytree(adapter, shutil.copytree(tiny, tmp_path / "beside"), dirs_exist_ok=True)
    assert_within(found := logits_of(build(adapter)), expected, 2e-5)
    for model in (build(tiny, adapter=adapter, resident=2), build(beside, None)):
        assert_same_bits(logits_of(model), found)
    assert cli("verify", adapter, "--json").json["ok"]
    assert not list(exported(beside, tmp_path / "merged").glob("adapter*"))
    assert_within(logits_of(build(packed(tiny, tmp_path / "store", "--with-adapter", adapter))), expected, 2e-5)


def test_an_adapter_on_the_hub_brings_its_base(mock_hub, tiny, adapted, tmp_path):
    folder = shutil.copytree(adapted[0], tmp_path / "adapter")
    edit_config(folder, CONFIG, base_model_name_or_path="someone/base")
    mock_hub.publish("someone/base", tiny)
    mock_hub.publish("someone/adapter", folder)
    assert_within(logits_of(build("someone/adapter")), adapted[1], 2e-5)
    assert_within(logits_of(build(tiny, adapter="someone/adapter")), adapted[1], 2e-5)


def test_an_adapter_applies_over_quantised_experts_and_over_a_run(tiny, adapted, tmp_path):
    store = packed(tiny, tmp_path / "store", "--quant", "int8")
    oracle = peft.PeftModel.from_pretrained(dequantised_stock(store, tiny), adapted[0])
    assert_within(logits_of(build(store, adapter=adapted[0])), logits_of(oracle), 2e-5)
    train(build(tiny)).save(tmp_path / "run")
    model = build(tmp_path / "run", adapter=adapted[0])
    assert_within(logits_of(model), logits_of(with_peft(exported(tmp_path / "run", tmp_path / "a"), adapted[0])), 2e-5)
    train(model, 1).save(tmp_path / "second")
    assert_same_bits(logits_of(build(tmp_path / "second")), logits_of(model))


def test_an_adapter_from_when_each_expert_was_a_module(tmp_path):
    source, folder = save_stock(tmp_path / "source", "mixtral"), tmp_path / "adapter"
    save_adapter(load_stock(source), folder, target_modules=["q_proj"])
    edit_config(folder, CONFIG, target_modules=["w1", "w2", "w3", "gate"])
    weights, factors = tensors_of(source), {}
    for key in (key for key in sorted(weights) if "block_sparse_moe" in key and "experts.5.w1" not in key):
        a, b = 0.2 * torch.randn(3, weights[key].shape[1]), 0.2 * torch.randn(len(weights[key]), 3)
        stem = "base_model.model." + key.removesuffix("weight")
        factors |= {f"{stem}lora_A.weight": a, f"{stem}lora_B.weight": b}
        weights[key] += 5 / 3 * b @ a
    save_file(factors, folder / WEIGHTS)
    edit_tensors(shutil.copytree(source, tmp_path / "merged"), weights)
    assert_within(logits_of(build(folder, resident=3)), logits_of(load_stock(tmp_path / "merged")), 2e-5)


def test_an_adapter_of_the_published_class_applies_to_the_text_model(tmp_path):
    source = save_vision_model(tmp_path / "source", "qwen3_5_moe")
    targets = {"target_modules": ["q_proj", "in_proj_qkv", "qkv"], "target_parameters": BOTH}
    expected = logits_of(save_adapter(load_published(source), tmp_path / "adapter", **targets))
    with pytest.warns(UserWarning, match="visual.*plays no part in text"):
        assert_within(logits_of(build(tmp_path / "adapter")), expected, 2e-5)


def test_an_adapters_own_tokenizer_is_used_and_exported(talker, adapted, tmp_path):
    folder = shutil.copytree(adapted[0], tmp_path / "adapter")
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        if (talker / name).exists():
            shutil.copy(talker / name, folder)
    sources = adapted[0], talker, folder, exported(folder, tmp_path / "merged")
    words = "--prompt", "a", "--max-new-tokens", 1, "--json"
    plain, *templated = (cli("generate", source, *words).json["prompt_tokens"] for source in sources)
    assert len(set(templated)) == 1 and plain < templated[0]


def test_lora_goes_on_training_the_adapter_with_pefts_gradients(tiny, tmp_path):
    oracle = save_adapter(load_stock(tiny), tmp_path, target_modules=["q_proj"], target_parameters=BOTH)
    model = pagemoe.build_paged(tmp_path, "cpu", trainable="lora", resident=3).train()
    for each in (oracle, model):
        each(**token_batch()).loss.backward()
    found, layer = paged_gradients(model), oracle.base_model.model.model.layers[1]
    assert_within(
        found["model.layers.1.self_attn.q_proj.lora_A"], layer.self_attn.q_proj.lora_A.default.weight.grad, 1e-6
    )
    expected = layer.mlp.experts.lora_B.default.weight.grad.unflatten(1, (3, EXPERTS)).permute(2, 0, 1)
    assert_within(found["model.layers.1.mlp.experts.down_proj_lora_B"], expected, 1e-6)


@pytest.mark.parametrize("method", ["lora", "all"])
def test_a_run_on_top_of_an_adapter_holds_it_and_resumes_and_exports(tiny, adapted, tmp_path, method):
    adapter, data = shutil.copytree(adapted[0], tmp_path / "adapter"), text_file(tmp_path)
    whole, run, flags = tmp_path / "whole", tmp_path / "run", ("--trainable", method, "--schedule", "constant")
    assert cli(*train_words(adapter, data, whole, *flags)).json
    assert cli(*train_words(tiny, data, run, *flags, "--with-adapter", adapter, "--steps", 2)).json
    shutil.rmtree(adapter)
    assert "use the run as the source" in cli(*train_words(tiny, data, run, "--resume")).err
    assert cli(*train_words(run, data, run, "--resume", "--resident", 3)).json
    assert_same_bits(saved_tensors(run), saved_tensors(whole))
    assert manifest_of(run)["pagemoe_run"] == 2
    expected = logits_of(build(run, None))
    assert (expected - adapted[1]).abs().max() > 0.05
    assert_within(logits_of(load_stock(exported(run, tmp_path / "merged"))), expected, 2e-5)
    if method == "lora":
        assert_within(logits_of(with_peft(tiny, exported(run, tmp_path / "out", "--adapter"))), expected, 2e-5)
    else:
        assert "export it whole" in cli("export", run, "--out", tmp_path / "out", "--adapter").refusal
    flip_byte(run / "adapter" / WEIGHTS, -1)
    assert "damaged" in cli("verify", run).err and "damaged" in cli("build", run).refusal


def test_a_second_adapter_and_another_rank_are_refused(tiny, adapted, tmp_path):
    train(build(tiny, "lora"), 1).save(tmp_path / "run")
    assert manifest_of(tmp_path / "run")["pagemoe_run"] == 1
    assert "adapters of its own" in cli("build", tmp_path / "run", "--with-adapter", adapted[0]).refusal
    assert "an adapter itself" in cli("build", adapted[0], "--with-adapter", adapted[0]).refusal
    assert "not a PEFT adapter" in cli("build", tiny, "--with-adapter", tiny).refusal
    assert "rank 3" in cli("build", adapted[0], "--trainable", "lora", "--lora-rank", 4).refusal


SETTINGS = {
    "peft_type IA3": {"peft_type": "IA3"},
    "use_dora": {"use_dora": True},
    "lora_bias": {"lora_bias": True},
    "layer_replication": {"layer_replication": [[0, 1]]},
    "alora_invocation_tokens": {"alora_invocation_tokens": [1]},
    "init_lora_weights pissa": {"init_lora_weights": "pissa"},
    "task_type SEQ_CLS": {"task_type": "SEQ_CLS"},
    "positive numbers in r": {"r": "8"},
    "rank_pattern that is not valid": {"rank_pattern": {"(": 2}},
    "but the model needs": {"r": 4},
    "names the base model '/absent'": {"base_model_name_or_path": "/absent"},
}
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
TENSORS = {
    "other factor is missing": {f"{QUERY}.lora_B.weight": None},
    "lora_magnitude_vector": {f"{QUERY}.lora_magnitude_vector": torch.ones(32)},
    "no such matrix": {f"{QUERY}s.lora_A.weight": torch.ones(3, 32)},
    "shape is [300, 32]": {"base_model.model.lm_head.weight": torch.ones(300, 32)},
}


@pytest.mark.parametrize("message", [*SETTINGS, *TENSORS])
def test_what_cannot_be_applied_is_refused_by_name(adapted, tmp_path, message):
    folder = shutil.copytree(adapted[0], tmp_path / "adapter")
    edit_config(folder, CONFIG, **SETTINGS.get(message, {}))
    edit_tensors(folder, TENSORS.get(message, {}), WEIGHTS)
    assert message in cli("generate", folder, "--prompt", "a").refusal
