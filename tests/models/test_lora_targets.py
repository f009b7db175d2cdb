"""Adapters on shared experts and dense layers, and none on the routed experts."""

import pytest
import torch
from peft import PeftModel
from training_support import cli, manifest_of, saved_tensors, text_file, train_words

import pagemoe
from support import assert_same_bits, load_stock, save_stock, token_batch


def adapted(model):
    names = (name.removesuffix(".lora_A") for name, _ in model.named_parameters() if name.endswith(".lora_A"))
    return {name.split(".", 3)[3].rpartition(".")[0] for name in names}


@pytest.mark.parametrize(
    ("family", "targets", "modules"),
    [
        ("deepseek_v3", "shared", {"mlp.shared_experts"}),
        ("deepseek_v3", "dense", {"mlp"}),
        ("qwen3_next", "all", {"linear_attn", "self_attn", "mlp.shared_expert"}),
        ("nemotron_h", "shared,dense", {"mixer.shared_experts"}),
    ],
)
def test_targets_choose_their_modules(tmp_path, family, targets, modules):
    save_stock(tmp_path, family)
    model = pagemoe.build_paged(tmp_path, "cpu", trainable="lora", lora=pagemoe.LoraConfig(targets=targets.split(",")))
    assert adapted(model) == modules
    assert bool(model.pager.cache.adapters.layers) == (targets == "all")


@pytest.mark.parametrize("targets", ["all", "dense,shared"])
def test_a_run_resumes_reopens_and_exports_with_its_targets(tmp_path, targets):
    save_stock(source := tmp_path / "model", "glm4_moe")
    text, run = text_file(tmp_path), tmp_path / "run"
    method = ("--trainable", "lora", "--lora-targets", targets, "--schedule", "constant")
    assert cli(*train_words(source, text, tmp_path / "whole", *method)).status == 0
    assert cli(*train_words(source, text, run, *method, "--steps", 2)).status == 0
    assert cli(*train_words(source, text, run, *method, "--resume")).status == 0
    assert_same_bits(saved_tensors(run), saved_tensors(tmp_path / "whole"))
    assert manifest_of(run)["pagemoe_run"] == 2
    assert all(t.any() for (*_, name), t in saved_tensors(run).items() if "shared" in name and name.endswith("lora_B"))

    assert cli("export", run, "--out", tmp_path / "adapter", "--adapter").status == 0
    assert cli("export", run, "--out", tmp_path / "merged").status == 0
    ids, paged = token_batch()["input_ids"], pagemoe.build_paged(run, "cpu")
    with torch.no_grad():
        found = paged(ids).logits
        assert not torch.allclose(found, load_stock(source)(ids).logits, atol=1e-2)
        for stock in (
            PeftModel.from_pretrained(load_stock(source), tmp_path / "adapter"),
            load_stock(tmp_path / "merged"),
        ):
            torch.testing.assert_close(found, stock(ids).logits, atol=1e-4, rtol=1e-4)
    assert cli(*train_words(run, text, tmp_path / "more", "--trainable", "lora", "--steps", 1)).status == 0
    refusal = cli(*train_words(run, text, tmp_path / "other", "--trainable", "lora", "--lora-targets", "dense")).refusal
    assert "adapters target" in refusal


def test_targets_that_train_nothing_are_refused(tiny, tmp_path):
    words = train_words(tiny, text_file(tmp_path), tmp_path / "run", "--trainable", "lora", "--lora-targets")
    assert "no layer of the kinds" in cli(*words, "shared").refusal
    assert "must be one of attention, experts" in cli(*words, "q_proj").refusal
