"""Published quantised checkpoints, against transformers' own dequantised model."""

import shutil

import pytest
import torch
from quant_support import (
    as_fp8,
    dequantised_stock,
    edit_json,
    edited,
    load_dequantised,
    packed,
    prefill_and_decode,
    save_wide,
)
from training_support import cli

import pagemoe
from pagemoe.pager.errors import PagemoeError
from support import assert_same_bits, assert_within, folder_bytes, load_stock

DEEPSEEK = {"q_lora_rank": 128, "kv_lora_rank": 128, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 32}
EXPERT = "model.layers.1.mlp.experts.2.up_proj.weight"
FUSED = "model.layers.1.mlp.experts.down_proj"


def assert_matches_transformers(folder):
    model = pagemoe.build_paged(folder, "cpu", resident=3)
    assert_within(prefill_and_decode(model), prefill_and_decode(load_dequantised(folder)), 2e-5)
    return model


@pytest.mark.families
@pytest.mark.parametrize(("name", "bits"), [("mxfp4", 4.25), ("fp8", 8)])
def test_logits_match_and_experts_stay_quantised_in_their_slots(models, name, bits):
    before = folder_bytes(models(name))
    model = assert_matches_transformers(models(name))
    assert model.pager.cache.weights.slot_bytes == pytest.approx(3 * 256 * 384 * bits / 8, rel=0.08)
    assert folder_bytes(models(name)) == before


@pytest.mark.families
def test_deepseek_has_fp8_in_attention_dense_layers_and_shared_experts(tmp_path):
    assert_matches_transformers(as_fp8(save_wide(tmp_path / "dense", "deepseek_v3", **DEEPSEEK), tmp_path / "fp8"))


@pytest.mark.parametrize(
    "options", [{"scale_dtype": torch.bfloat16}, {"block": (64, 16)}], ids=["bf16-scales", "no-kernel-for-the-block"]
)
def test_other_fp8_variants(models, tmp_path, options):
    assert_matches_transformers(as_fp8(models("dense"), tmp_path / "fp8", **options))


def test_fp8_experts_may_be_fused_in_one_tensor(models, tmp_path):
    def fuse(tensors):
        for prefix in (f"model.layers.{layer}.mlp.experts" for layer in range(2)):
            for suffix in ("", "_scale_inv"):
                parts = {
                    part: torch.stack([tensors.pop(f"{prefix}.{e}.{part}_proj.weight{suffix}") for e in range(4)])
                    for part in ("gate", "up", "down")
                }
                tensors[f"{prefix}.gate_up_proj{suffix}"] = torch.cat([parts["gate"], parts["up"]], dim=1)
                tensors[f"{prefix}.down_proj{suffix}"] = parts["down"]

    folders = edited(models("fp8"), tmp_path / "fused", fuse), models("fp8")
    assert_same_bits(*(prefill_and_decode(pagemoe.build_paged(folder, "cpu")) for folder in folders))


@pytest.mark.parametrize(("name", "dense"), [("mxfp4", "gpt_oss"), ("fp8", "dense")])
def test_packing_keeps_the_format_or_requantises(models, tmp_path, name, dense):
    source = pagemoe.build_paged(models(name), "cpu")
    same = pagemoe.build_paged(packed(models(name), tmp_path / "same"), "cpu")
    assert same.pager.cache.weights.slot_bytes <= source.pager.cache.weights.slot_bytes
    assert_within(prefill_and_decode(same), prefill_and_decode(source), 1e-5)
    requantised = dequantised_stock(packed(models(name), tmp_path / "int8", "--quant", "int8"), models(dense))
    for found, expected in zip(requantised.parameters(), load_dequantised(models(name)).parameters(), strict=True):
        assert_within(found, expected, float(expected.detach().abs().max()) / 250)


@pytest.mark.parametrize("name", ["mxfp4", "fp8"])
def test_verify_reads_them_and_export_dequantises_them(models, tmp_path, name):
    assert cli("verify", models(name), "--json").json["ok"]
    assert cli("export", models(name), "--out", tmp_path / "out", "--json").json["base_weights"] == "dequantised"
    assert "quantization_config" not in (tmp_path / "out/config.json").read_text()
    assert_same_bits(load_stock(tmp_path / "out").state_dict(), load_dequantised(models(name)).state_dict())


@pytest.mark.parametrize(
    ("scheme", "named"),
    [
        ({"quant_method": "gptq", "bits": 3}, "gptq of 3 bits"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "gptq in the marlin layout"),
        ({"quant_method": "awq", "version": "gemv"}, "awq in the gemv layout"),
        ({"quant_method": "compressed-tensors", "format": "marlin-24"}, "compressed-tensors in the marlin-24"),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, "with transforms"),
        ({"quant_method": "compressed-tensors", "config_groups": [1]}, "settings that are not valid"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "modelopt W4A8_AWQ"),
        ({"group_size": 64, "bits": 4, "quant_method": "mlx"}, "mlx"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "fp8 with blocks of [0, 128]"),
        ({"quant_method": "fp8", "weight_block_size": [128, 2**70]}, "fp8 with blocks of"),
        ({"bits": 4}, "an unnamed scheme"),
    ],
)
def test_other_schemes_are_refused_by_name(tiny, tmp_path, scheme, named):
    folder = shutil.copytree(tiny, tmp_path / "model")
    edit_json(folder / "config.json", quantization_config=scheme)
    assert named in cli("generate", folder, "--prompt", "a").refusal


@pytest.mark.parametrize(
    ("name", "key", "change"),
    [
        ("fp8", EXPERT + "_scale_inv", None),
        ("fp8", "model.layers.0.self_attn.q_proj.weight_scale_inv", None),
        ("fp8", EXPERT + "_scale_inv", lambda scales: scales[:1]),
        ("fp8", EXPERT + "_scale_inv", lambda scales: scales.to(torch.uint8)),
        ("fp8", EXPERT, lambda data: data.view(torch.float8_e5m2)),
        ("fp8", EXPERT, lambda data: data.float()),
        ("mxfp4", FUSED + "_scales", None),
        ("mxfp4", FUSED + "_scales", lambda scales: scales.float()),
        ("mxfp4", FUSED + "_blocks", lambda blocks: blocks.flatten(2)),
    ],
)
def test_a_missing_or_misshapen_tensor_is_named(models, tmp_path, name, key, change):
    def damage(tensors):
        tensor = tensors.pop(key)
        tensors.update({key: change(tensor)} if change else {})

    with pytest.raises(PagemoeError, match=key):
        pagemoe.build_paged(edited(models(name), tmp_path / "model", damage), "cpu")


@pytest.mark.parametrize("name", ["mxfp4", "fp8"])
def test_quantised_tensors_without_their_declaration_are_refused(models, tmp_path, name):
    folder = shutil.copytree(models(name), tmp_path / "model")
    edit_json(folder / "config.json", quantization_config=None)
    with pytest.raises(PagemoeError, match="declares no quantisation"):
        pagemoe.build_paged(folder, "cpu")
