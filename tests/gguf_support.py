"""Tiny GGUF files, written as llama.cpp's converter writes them, each with the stock model that it stands for.

Names come from the `gguf` package, and so do the weights that random blocks stand for. To find where those belong,
each weight's number is sent through the same conversion.
"""

import copy
import ctypes
import re
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers

from pagemoe.checkpoint.byte_tokenizer import END_ID, byte_tokenizer
from pagemoe.quant.gguf import FORMATS

VOCABULARY, WIDTH = 288, 256
TYPES = {format.name: format for format in FORMATS.values()}
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}" + (
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    "num_experts_per_tok": 2,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": END_ID,
}
_QWEN = {"num_experts": 4, "moe_intermediate_size": 64, "head_dim": 32}
_DELTA_NET = _QWEN | {
    "layer_types": ["linear_attention", "full_attention"],
    "shared_expert_intermediate_size": 32,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
}
_ROPE = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.25}
_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 128}
_GROUPED = {"n_routed_experts": 8, "moe_intermediate_size": 32, "first_k_dense_replace": 1, "n_shared_experts": 2}
_GROUPED |= {"n_group": 2, "topk_group": 1, "routed_scaling_factor": 1.5, "norm_topk_prob": True}
_LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16}
_LATENT |= {"v_head_dim": 64, "q_lora_rank": 32, "rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}}
_GRANITE = {"num_local_experts": 4, "tie_word_embeddings": True, "logits_scaling": 3.0, "embedding_multiplier": 2.0}
_GRANITE |= {"attention_multiplier": 0.1, "residual_multiplier": 0.5}
# By model type: llama.cpp's architecture, and the config.
FAMILIES = {
    "granitemoe": ("granitemoe", _GRANITE),
    "granitemoeshared": ("granitemoe", _GRANITE | {"shared_intermediate_size": 32}),
    "mixtral": ("llama", {"num_local_experts": 4}),
    "olmoe": ("olmoe", {"num_experts": 4, "num_key_value_heads": 4}),
    "qwen3_moe": ("qwen3moe", _QWEN | {"norm_topk_prob": True}),
    "qwen3_next": ("qwen3next", _DELTA_NET | {"rope_parameters": _ROPE}),
    "qwen3_5_moe_text": (
        "qwen35moe",
        _DELTA_NET | {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1], "mrope_interleaved": True}},
    ),
    "gpt_oss": (
        "gpt-oss",
        {"num_local_experts": 4, "head_dim": 32, "sliding_window": 4, "rope_parameters": _YARN | {"truncate": False}},
    ),
    "glm4_moe": (
        "glm4moe",
        _GROUPED | {"head_dim": 64, "use_qk_norm": True, "attention_bias": True, "rope_parameters": _ROPE},
    ),
    "deepseek_v3": ("deepseek2", _GROUPED | _LATENT),
    "deepseek_v2": (
        "deepseek2",
        _GROUPED | _LATENT | {"norm_topk_prob": False, "n_group": 1, "q_lora_rank": None},
    ),
    "gemma4_text": (
        "gemma4",
        _QWEN
        | {"enable_moe_block": True, "top_k_experts": 2, "hidden_size_per_layer_input": 0, "sliding_window": 4}
        | {"layer_types": ["sliding_attention", "full_attention"], "final_logit_softcapping": 5.0}
        | {"attention_k_eq_v": True, "global_head_dim": 64, "num_global_key_value_heads": 1, "rope_parameters": None},
    ),
}


def stock_model(family, **changes):
    """With no tensor left at a constant that could hide a mistake."""
    torch.manual_seed(0)
    values = _COMMON | FAMILIES[family][1] | changes
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(values))
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    for tensor in model.state_dict().values():
        tensor += 0.05 * torch.randn_like(tensor)
    return model


def _tiled(tensor, dim, config, skip=0):
    """Value heads by repeat, then by key head."""
    kept, moved = tensor.split([skip, tensor.shape[dim] - skip], dim)
    heads = moved.chunk(config.linear_num_value_heads, dim)
    repeats = len(heads) // config.linear_num_key_heads
    return torch.cat([kept, *(head for repeat in range(repeats) for head in heads[repeat::repeats])], dim)


def _converted(architecture, config, name, tensor):
    """The stock names that llama.cpp's name map knows, and their values."""
    if ".experts." in name:
        stem, suffix = name.partition(".layers.")[2].partition(".")[0], ".bias" if "_bias" in name else ".weight"
        tensor = tensor.transpose(1, 2) if architecture == "gpt-oss" and tensor.dim() == 3 else tensor
        if "down" in name or architecture == "gemma4":
            return {f"blk.{stem}.ffn_{'down' if 'down' in name else 'gate_up'}_exps{suffix}": tensor}
        halves = (tensor[:, ::2], tensor[:, 1::2]) if architecture == "gpt-oss" else tensor.chunk(2, 1)
        return {f"blk.{stem}.ffn_{kind}_exps{suffix}": half for kind, half in zip(("gate", "up"), halves, strict=True)}
    block = "blk." + "".join(re.findall(r"\d+", name)[:1])
    if "shared_mlp.input_linear" in name:
        return dict(
            zip((f"{block}.ffn_gate_shexp.weight", f"{block}.ffn_up_shexp.weight"), tensor.chunk(2), strict=True)
        )
    if architecture in ("llama", "granitemoe") and re.search("[qk]_proj", name):
        heads = config.num_attention_heads if "q_proj" in name else config.num_key_value_heads
        tensor = tensor.view(heads, 2, -1, WIDTH).transpose(1, 2).reshape(tensor.shape)
    if "kv_b_proj" in name:
        keys, values = tensor.unflatten(0, (config.num_attention_heads, -1)).split(
            [config.qk_nope_head_dim, config.v_head_dim], 1
        )
        return {f"{block}.attn_k_b.weight": keys.transpose(1, 2), f"{block}.attn_v_b.weight": values}
    if "in_proj_qkvz" in name:
        key, heads = config.linear_key_head_dim, config.linear_num_key_heads
        value = config.linear_value_head_dim * config.linear_num_value_heads // heads
        *qkv, z = (part.flatten(0, 1) for part in tensor.unflatten(0, (heads, -1)).split([key, key, value, value], 1))
        return {f"{block}.attn_qkv.weight": torch.cat(qkv), f"{block}.attn_gate.weight": z}
    if architecture in ("qwen3next", "qwen35moe"):
        if name.endswith("norm.weight") and "linear_attn" not in name:
            tensor = tensor + 1
        tensor = -tensor.exp() if name.endswith("A_log") else tensor.squeeze()
    if architecture == "qwen35moe" and "linear_attn" in name and "norm" not in name:
        skip = 2 * config.linear_num_key_heads * config.linear_key_head_dim if re.search("qkv|conv", name) else 0
        tensor = _tiled(tensor, int("out_proj" in name), config, skip)
    special = {"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"}
    special |= {"dt_bias": "ssm_dt.bias", "e_score_correction_bias": "exp_probs_b.bias", "sinks": "attn_sinks.weight"}
    special |= {"layer_scalar": "layer_output_scale.weight", "block_sparse_moe.router.weight": "ffn_gate_inp.weight"}
    if found := next((new for old, new in special.items() if name.endswith(old)), None):
        return {f"{block}.{found}": tensor}
    kind = next(kind for kind, known in gguf.MODEL_ARCH_NAMES.items() if known == architecture)
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    return {names.get_name(name, try_suffixes=(".weight", ".bias")): tensor}


def metadata_of(config):
    architecture, values = FAMILIES[config.model_type][0], config.to_dict()
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    values |= {f"rope.{key}": value for key, value in rope.items()}
    names = {
        "block_count": "num_hidden_layers",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "attention.head_count": "num_attention_heads",
        "attention.head_count_kv": "num_key_value_heads",
        "attention.key_length": "head_dim",
        "attention.value_length": "head_dim",
        "attention.layer_norm_rms_epsilon": "rms_norm_eps",
        "attention.sliding_window": "sliding_window",
        "attention.q_lora_rank": "q_lora_rank",
        "attention.kv_lora_rank": "kv_lora_rank",
        "attention.scale": "attention_multiplier",
        "embedding_scale": "embedding_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_scale": "logits_scaling",
        "final_logit_softcapping": "final_logit_softcapping",
        "expert_count": "num_experts num_local_experts n_routed_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_feed_forward_length": "moe_intermediate_size intermediate_size",
        "expert_shared_feed_forward_length": "shared_expert_intermediate_size shared_intermediate_size",
        "expert_shared_count": "n_shared_experts",
        "expert_group_count": "n_group",
        "expert_group_used_count": "topk_group",
        "expert_weights_scale": "routed_scaling_factor",
        "expert_weights_norm": "norm_topk_prob",
        "leading_dense_block_count": "first_k_dense_replace",
        "rope.freq_base": "rope.rope_theta",
        "rope.scaling.factor": "rope.factor",
        "rope.scaling.original_context_length": "rope.original_max_position_embeddings",
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "ssm.state_size": "linear_key_head_dim",
        "ssm.group_count": "linear_num_key_heads",
        "ssm.time_step_rank": "linear_num_value_heads",
    }
    found = {key: next(filter(None, map(values.get, own.split())), None) for key, own in names.items()}
    if rope["rope_type"] == "yarn":
        found["rope.scaling.type"] = "yarn"
    if architecture in ("qwen3next", "qwen35moe", "glm4moe"):
        found["rope.dimension_count"] = int(config.head_dim * rope["partial_rotary_factor"])
    if architecture in ("qwen3next", "qwen35moe"):
        found["ssm.inner_size"] = config.linear_value_head_dim * config.linear_num_value_heads
        found["rope.dimension_sections"] = [*rope["mrope_section"], 0] if "mrope_section" in rope else None
        found["full_attention_interval"] = 2
    if architecture == "deepseek2":
        found |= {
            "attention.head_count_kv": 1,
            "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
            "attention.value_length": config.kv_lora_rank,
            "attention.key_length_mla": config.qk_head_dim,
            "attention.value_length_mla": config.v_head_dim,
            "rope.dimension_count": config.qk_rope_head_dim,
            "rope.scaling.yarn_log_multiplier": 0.1 * rope["mscale_all_dim"],
            "expert_gating_func": 2 if config.model_type == "deepseek_v3" else 1,
        }
    if architecture == "gemma4":
        found |= {"attention.head_count_kv": [2, 1], "attention.sliding_window_pattern": [True, False]}
        found |= {
            f"attention.{kind}_length{swa}": n for kind in ("key", "value") for swa, n in (("", 64), ("_swa", 32))
        }
        found |= {"rope.freq_base_swa": 1e4, "embedding_length_per_layer_input": 0}
        found |= {"rope.dimension_count": 64, "rope.dimension_count_swa": 32}
    return {f"{architecture}.{key}": value for key, value in found.items() if value is not None}


def vocabulary():
    """The byte tokenizer's, padded to the embedding's size."""
    tokens = byte_tokenizer().convert_ids_to_tokens(list(range(END_ID + 1)))
    tokens += ["th", "the", *(f"[PAD{n}]" for n in range(END_ID + 3, VOCABULARY))]
    keys = {"model": "gpt2", "pre": "qwen2", "tokens": tokens, "merges": ["t h", "th e"], "eos_token_id": END_ID}
    keys["token_type"] = [1] * END_ID + [3, 1, 1] + [5] * (VOCABULARY - END_ID - 3)
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"tokenizer.chat_template": TEMPLATE}


def random_blocks(kind, shape, seed=0, spread=0.05):
    """As rows of bytes, whose weights have about this spread."""
    format, rows = TYPES[kind], int(np.prod(shape[:-1]))
    blocks = format.sample(rows, shape[-1], torch.Generator().manual_seed(seed))[0].numpy()
    gain = spread / gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind]).std()
    flat = blocks.reshape(-1, format.unit.nbytes)
    for start in () if kind in ("MXFP4", "IQ1_M") else format.halves:
        scales = flat[:, start : start + 2].copy().view(np.float16).astype(np.float32) * gain
        flat[:, start : start + 2] = scales.astype(np.float16).view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)


def mixed_types(name, shape):
    """As in a file of a user's, where types differ between layers and between projections."""
    wide = ("Q4_K", "Q6_K", "Q5_K", "IQ4_XS", "Q3_K", "Q2_K", "Q8_0") if shape[-1] % 256 == 0 else ()
    kinds = wide or ("Q5_0", "MXFP4", "Q4_0", "IQ4_NL", "Q8_0", "Q5_1", "Q4_1")
    return "Q4_K" if "ssm_out" in name else kinds[sum(name.replace("1.ffn_up", "1.ffn_gate").encode()) % len(kinds)]


def gguf_tensors(model, types=None):
    """Each as `(array, type)`. `types(name, shape)` chooses for a matrix, and `model` is given those very weights."""
    config, state = model.config, model.state_dict()
    architecture, found = FAMILIES[config.model_type][0], {}
    for name, tensor in state.items():
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        numbers = _converted(architecture, config, name, torch.arange(tensor.numel()).view(tensor.shape))
        for key, value in _converted(architecture, config, name, tensor).items():
            is_matrix = value.dim() > 1 and key.endswith("weight") and not re.search("gate_inp|conv1d", key)
            kind = types(key, value.shape) if types and is_matrix else "F32"
            if kind in TYPES:
                stored = random_blocks(kind, value.shape, len(found))
            else:
                stored = gguf.quantize(value.contiguous().numpy().copy(), gguf.GGMLQuantizationType[kind])
            if kind != "F32":
                weights = gguf.dequantize(stored, gguf.GGMLQuantizationType[kind])
                tensor.view(-1)[numbers[key].flatten()] = torch.from_numpy(weights).flatten()
            found[key] = stored, kind
    if architecture == "gemma4":
        found["rope_freqs.weight"] = np.array([1.0] * 8 + [1e30] * 24, np.float32), "F32"
    return found


def write(path, architecture, metadata, tensors, **options):
    """Returns the first file. `split_max_tensors` makes several."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in metadata.items():
        add = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
        add.get(type(value), writer.add_array)(key, value)
    for name, (stored, kind) in tensors.items():
        writer.add_tensor(name, stored, raw_dtype=gguf.GGMLQuantizationType[kind])
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    return writer.format_shard_names(Path(path))[0]


def write_gguf(path, family="qwen3_moe", types=mixed_types, *, edit=None, changes=None, **options):
    """The file, and the stock model with the same weights. `edit(metadata, tensors)` may change what is written."""
    model = stock_model(family, **changes or {})
    metadata, tensors = metadata_of(model.config) | vocabulary(), gguf_tensors(model, types)
    if edit:
        edit(metadata, tensors)
    return write(path, metadata.pop("general.architecture", FAMILIES[family][0]), metadata, tensors, **options), model


def fuse_tensors(_, tensors):
    """An `edit` that does to the second layer what the converter's --fuse options do."""
    for fused, parts in {"attn_qkv": "attn_q attn_k attn_v", "ffn_gate_up_exps": "ffn_gate_exps ffn_up_exps"}.items():
        arrays, kinds = zip(*(tensors.pop(f"blk.1.{part}.weight") for part in parts.split()), strict=True)
        tensors[f"blk.1.{fused}.weight"] = np.concatenate(arrays, -2), kinds[0]


def llama_logits(path, ids, adapter=None):
    """With llama.cpp's cache in fp32, so that an F32 file is not rounded anywhere."""
    import llama_cpp as cpp

    cpp.llama_backend_init()
    model, settings = (
        cpp.llama_model_load_from_file(bytes(path), cpp.llama_model_default_params()),
        cpp.llama_context_default_params(),
    )
    assert model
    settings.n_ctx = settings.n_batch = 64
    settings.n_threads = settings.n_threads_batch = 1
    settings.type_k = settings.type_v = cpp.GGML_TYPE_F32
    settings.flash_attn_type = cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
    context, batch = cpp.llama_init_from_model(model, settings), cpp.llama_batch_init(len(ids), 0, 1)
    if adapter:
        adapters = (cpp.llama_adapter_lora_p_ctypes * 1)(cpp.llama_adapter_lora_init(model, bytes(adapter)))
        assert adapters[0] and cpp.llama_set_adapters_lora(context, adapters, 1, (ctypes.c_float * 1)(1)) == 0
    batch.n_tokens = len(ids)
    for n, token in enumerate(ids):
        batch.token[n], batch.pos[n], batch.n_seq_id[n], batch.seq_id[n][0], batch.logits[n] = token, n, 1, 0, True
    assert cpp.llama_decode(context, batch) == 0
    logits = torch.tensor(np.ctypeslib.as_array(cpp.llama_get_logits(context), (len(ids), VOCABULARY)))
    cpp.llama_batch_free(batch), cpp.llama_free(context), cpp.llama_model_free(model)
    return logits
