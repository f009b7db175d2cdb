"""QLoRA over a GGUF, and the way back to llama.cpp."""

import json

import gguf
import pytest
import torch
from gguf_support import FAMILIES, fuse_tensors, llama_logits, write_gguf
from training_support import cli

import pagemoe
from pagemoe.models.gguf_adapter import export_gguf_adapter
from support import assert_same_bits, assert_within, load_stock, paged_gradients, token_batch

pytestmark = pytest.mark.usefixtures("no_kernels")


def adapted(source, **options):
    """With adapters that do something, where they would be trained."""
    lora = pagemoe.LoraConfig(rank=4, alpha=12)
    model = pagemoe.build_paged(source, "cpu", dtype="float32", trainable="lora", lora=lora, **options)
    frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
    random = torch.Generator().manual_seed(0)
    state = {k: v for k, v in model.state_dict().items() if k.endswith("lora_B") and k not in frozen}
    model.load_state_dict({k: 0.05 * torch.randn(v.shape, generator=random) for k, v in state.items()}, strict=False)
    return model


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_5_moe_text", "gpt_oss"])
def test_gradients_are_those_over_the_dequantised_weights_for_any_number_of_slots(ggufs, family, tmp_path):
    path, stock = ggufs(family)
    stock.save_pretrained(tmp_path)
    found = []
    for source, resident in ((tmp_path, "100%"), (path, "100%"), (path, 2)):
        model = adapted(source, resident=resident).train()
        model(**token_batch()).loss.backward()
        found.append(paged_gradients(model))
    assert any("attn" in name for name in found[1]) and all(gradient.any() for gradient in found[1].values())
    assert_within(found[1], found[0], 2e-5)
    assert_same_bits(found[2], found[1])


def merged_as_llama_does(base, adapter):
    """Each tensor of the base file, plus alpha / rank * B @ A."""
    weights = {t.name: gguf.dequantize(t.data, t.tensor_type).copy() for t in gguf.GGUFReader(base).tensors}
    reader = gguf.GGUFReader(adapter)
    updates, alpha = {t.name: t.data for t in reader.tensors}, reader.fields["adapter.lora.alpha"].contents()
    for name in {name.rpartition(".")[0] for name in updates}:
        a, b = updates[f"{name}.lora_a"], updates[f"{name}.lora_b"]
        weights[name] += alpha / b.shape[-1] * b @ a
    return weights


@pytest.mark.parametrize(
    ("family", "edit"),
    [("granitemoe", fuse_tensors), ("qwen3_5_moe_text", None), ("qwen3_next", None), ("gpt_oss", None)],
)
def test_an_exported_adapter_added_to_the_files_own_tensors_gives_the_adapted_model(tmp_path, family, edit):
    path, _ = write_gguf(tmp_path / "base.gguf", family, lambda *_: "Q8_0", edit=edit)
    model, ids = adapted(path), token_batch()["input_ids"]
    export_gguf_adapter(model, tmp_path / "adapter.gguf")
    merged = {name: (weight, "F32") for name, weight in merged_as_llama_does(path, tmp_path / "adapter.gguf").items()}
    write_gguf(
        tmp_path / "merged.gguf", family, None, edit=lambda _, tensors: (tensors.clear(), tensors.update(merged))
    )
    with torch.no_grad():
        found, before = (
            pagemoe.build_paged(p, "cpu", dtype="float32")(ids).logits for p in (tmp_path / "merged.gguf", path)
        )
        assert_within(found, model(ids).logits, 1e-4)
    assert (found - before).abs().max() > 0.01


@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_gives_the_same_logits_with_the_exported_adapter(tmp_path, family):
    pytest.importorskip("llama_cpp", reason="needs llama-cpp-python")
    changes = {"q_lora_rank": 32} if family == "deepseek_v2" else {}  # llama.cpp knows V2-Lite by its depth
    path, _ = write_gguf(tmp_path / "base.gguf", family, None, changes=changes)
    model, ids = adapted(path), token_batch(rows=1, length=12)["input_ids"]
    export_gguf_adapter(model, tmp_path / "adapter.gguf")
    with torch.no_grad():
        expected = model(ids).logits[0]
    found, without = (llama_logits(path, ids[0].tolist(), adapter) for adapter in (tmp_path / "adapter.gguf", None))
    assert (found - expected).norm() < 0.03 * (without - expected).norm()


def test_only_adapters_that_llama_cpp_applies_are_trained_from_a_gguf_or_exported(ggufs, tmp_path):
    path, stock = ggufs("deepseek_v3")
    trained = {name.split(".")[-2] for name, p in adapted(path).named_parameters() if p.requires_grad}
    assert trained == {"o_proj"}
    stock.save_pretrained(tmp_path / "stock")
    with pytest.raises(ValueError, match=r"llama.cpp would ignore the adapter on .*q_a_proj"):
        export_gguf_adapter(adapted(tmp_path / "stock"), tmp_path / "adapter.gguf")
    assert [path.name for path in tmp_path.iterdir()] == ["stock"]


def test_a_run_from_a_gguf_resumes_moves_and_exports_every_way(ggufs, tmp_path):
    (source := tmp_path / "model.gguf").write_bytes(ggufs()[0].read_bytes())
    turns = [{"role": "user", "content": "Who keeps the light?"}, {"role": "assistant", "content": "Maren does."}]
    (data := tmp_path / "chats.jsonl").write_text((json.dumps({"messages": turns}) + "\n") * 8)

    def train(run, steps, *flags):
        words = "--data", data, "--out", tmp_path / run, "--steps", steps, "--seq-len", 64, "--lr", 0.01, "--json"
        return cli("train", source, *words, "--trainable", "lora", "--dtype", "float32", *flags)

    assert "--trainable lora" in train("refused", 1, "--trainable", "all").refusal
    assert train("run", 4).json["loss"] > 0
    run = tmp_path / "run"
    assert pagemoe.load_tokenizer(run).decode([258, 33]) == "the!"

    moved = source.rename(tmp_path / "sha256-0123")
    assert "no longer at" in cli("generate", run, "--prompt", "Who").refusal
    assert "has changed" in cli("verify", run, "--source", ggufs("olmoe")[0]).refusal
    assert not cli("verify", run, "--source", moved, "--json").json["problems"]

    report = cli("export", run, "--out", tmp_path / "taught.gguf", "--gguf", "--json").json
    assert report["bytes_written"] == (tmp_path / "taught.gguf").stat().st_size
    assert "already exists" in cli("export", run, "--out", tmp_path / "taught.gguf", "--gguf").refusal
    assert cli("export", run, "--out", tmp_path / "folder", "--gguf", "--json").json["path"].endswith("adapter.gguf")
    assert "no adapters" in cli("export", moved, "--out", tmp_path / "none.gguf", "--gguf").refusal
    assert cli("export", run, "--out", tmp_path / "merged", "--json").json["base_weights"] == "dequantised"
    model, ids = pagemoe.build_paged(run, "cpu"), token_batch()["input_ids"]
    with torch.no_grad():
        assert_within(load_stock(tmp_path / "merged")(ids).logits, model(ids).logits, 1e-4)
        assert (model(ids).logits - ggufs()[1](ids).logits).abs().max() > 0.01
