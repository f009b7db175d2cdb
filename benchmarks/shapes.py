"""Models with the shapes of popular ones and random weights: 4-bit experts and an 8-bit trunk, for both engines."""

import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from common import pagemoe

_QWEN = {"hidden_size": 2048, "num_experts_per_tok": 8}
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3-30b": _QWEN
    | {"model_type": "qwen3_moe", "vocab_size": 151936, "num_experts": 128, "moe_intermediate_size": 768}
    | {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "norm_topk_prob": True},
    "gpt-oss-20b": {"model_type": "gpt_oss", "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880}
    | {"num_local_experts": 32, "num_experts_per_tok": 4, "sliding_window": 128}
    | {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64},
    "qwen3.5-35b": _QWEN
    | {"model_type": "qwen3_5_moe_text", "vocab_size": 248320, "num_experts": 256, "moe_intermediate_size": 512}
    | {"num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256, "shared_expert_intermediate_size": 512},
    "gemma-4-26b": {"model_type": "gemma4_text", "vocab_size": 262144, "hidden_size": 2816, "intermediate_size": 2112}
    | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
    | {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 256, "sliding_window": 1024}
    | {"num_global_key_value_heads": 2, "global_head_dim": 512, "attention_k_eq_v": True}
    | {"hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0, "tie_word_embeddings": True},
    "glm-4.7-flash": {"model_type": "glm4_moe_lite"},
}
# Half of each, or fewer where two engines would not fit 23 GiB together.
LAYERS = {"qwen3-30b": 24, "gpt-oss-20b": 12, "qwen3.5-35b": 16, "gemma-4-26b": 12, "glm-4.7-flash": 16}
ARCHITECTURES = {"qwen3-30b": "qwen3moe", "gpt-oss-20b": "gpt-oss", "qwen3.5-35b": "qwen35moe"}


def config_of(shape: str, layers: int) -> dict[str, Any]:
    usual = {"tie_word_embeddings": False, "dtype": "bfloat16", "max_position_embeddings": 32768}
    return usual | SHAPES[shape] | {"num_hidden_layers": layers}


def write_checkpoint(config: dict[str, Any], folder: Path, *, four_bit: bool = True) -> None:
    if four_bit and config["model_type"] == "gpt_oss":
        _write_mxfp4(config, folder)
        return
    (path := folder.with_name(f"{folder.name}.json")).write_text(json.dumps(config))
    pagemoe("create", folder, "--config", path, *("--quant", "int4") * four_bit)


def make(shape: str, folder: Path, layers: int) -> None:
    """`folder/store`, if it is missing."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "store").exists():
        write_checkpoint(config_of(shape, layers), first := folder / "first")
        pagemoe("build", first, "--out", folder / "store", "--int8-trunk", "--resident", 16, "--device", "cpu")
        shutil.rmtree(first)


def _stock_shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    import torch
    import transformers

    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}


def _write_mxfp4(config: dict[str, Any], folder: Path) -> None:
    """As gpt-oss is published."""
    import torch
    from safetensors.torch import save_file

    tensors = {}
    for name, shape in _stock_shapes(config).items():
        if len(shape) == 3:
            groups = shape[0], shape[2], shape[1] // 32
            tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.full(groups, 118, dtype=torch.uint8)
        else:
            tensors[name] = torch.empty(shape, dtype=torch.bfloat16).normal_(float("norm" in name), 0.02)
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))


def _gguf_shapes(architecture: str, config: dict[str, Any]) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The stock model's tensors under llama.cpp's names, with the inputs last and each expert projection apart."""
    import gguf

    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, config["num_hidden_layers"])
    for name, shape in _stock_shapes(config).items():
        layer = f"blk.{name.split('.')[2]}" if ".layers." in name else ""
        if ".experts." in name:
            shape = (shape[0], *shape[:0:-1]) if architecture == "gpt-oss" else shape
            parts, suffix = ("gate", "up") if "gate_up" in name else ("down",), "bias" if "bias" in name else "weight"
            yield from (
                (f"{layer}.ffn_{p}_exps.{suffix}", (shape[0], shape[1] // len(parts), *shape[2:])) for p in parts
            )
            continue
        own = {"sinks": "attn_sinks.weight", "dt_bias": "ssm_dt.bias", "A_log": "ssm_a"}.get(name.rpartition(".")[2])
        if "post_attention" in name and architecture != "qwen3moe":
            own = "post_attention_norm.weight"
        yield f"{layer}.{own}" if own else names.get_name(name, (".weight", ".bias")), tuple(n for n in shape if n > 1)


def write_gguf(architecture: str, config: dict[str, Any], path: Path) -> None:
    import gguf

    writer, random = gguf.GGUFWriter(path, architecture), np.random.default_rng(0)
    inner = config.get("moe_intermediate_size") or config["intermediate_size"]
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(inner)
    writer.add_expert_feed_forward_length(inner)
    writer.add_expert_count(config.get("num_experts") or config["num_local_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("none")
    if "sliding_window" in config:
        writer.add_sliding_window(config["sliding_window"])
    if architecture == "qwen35moe":  # transformers' defaults for the delta net and the rotary embedding
        writer.add_expert_shared_feed_forward_length(config["shared_expert_intermediate_size"])
        writer.add_ssm_conv_kernel(4)
        writer.add_ssm_group_count(16)
        writer.add_ssm_time_step_rank(32)
        writer.add_ssm_state_size(128)
        writer.add_ssm_inner_size(32 * 128)
        writer.add_rope_dimension_count(64)
        writer.add_rope_dimension_sections([11, 11, 10, 0])
    # Each block starts with scales that make its random levels small weights of either sign.
    starts = {"Q8_0": np.float16([3e-4]), "MXFP4": np.uint8([118]), "Q4_K": np.float16([8e-5, 6e-4])}
    starts = {kind: list(start.tobytes()) + [255] * 12 * (kind == "Q4_K") for kind, start in starts.items()}
    by_role: dict[str, np.ndarray] = {}
    for name, shape in _gguf_shapes(architecture, config):
        if len(shape) == 1 or any(part in name for part in ("bias", "gate_inp", "conv1d")):
            mean = 1.0 if "norm" in name else -1.0 if name.endswith("ssm_a") else 0.0
            writer.add_tensor(name, random.normal(mean, 0.02, shape).astype(np.float32))
            continue
        kind = "Q8_0" if len(shape) == 2 else "MXFP4" if architecture == "gpt-oss" else "Q4_K"
        columns, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
        if (role := name.split(".")[-2]) not in by_role:  # layers share bytes, so that a file may exceed the RAM
            by_role[role] = random.integers(256, size=(*shape[:-1], shape[-1] // columns, size), dtype=np.uint8)
            by_role[role][..., : len(starts[kind])] = starts[kind]
        writer.add_tensor(name, by_role[role].reshape(*shape[:-1], -1), raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    make(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
