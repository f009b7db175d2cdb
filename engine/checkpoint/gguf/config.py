"""transformers' config for each of llama.cpp's architectures, from a file's metadata and the shapes of its tensors."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from pagemoe.checkpoint.gguf.container import GgufTensor
from pagemoe.checkpoint.gguf.metadata import Metadata
from pagemoe.pager.errors import PagemoeError

MAX_LAYERS = 512
_SOFTMAX, _SIGMOID = 1, 2  # values of expert_gating_func
_UNSUPPORTED = ("attention.temperature_scale", "attention.max_alibi_bias", "attn_logit_softcapping")

Values = dict[str, Any]


class _Model:
    """What every architecture states in the same way."""

    def __init__(self, keys: Metadata, tensors: Mapping[str, GgufTensor]) -> None:
        self.keys, self.tensors = keys, tensors
        blocks = keys.size("block_count", most=MAX_LAYERS)
        self.layers = blocks - keys.size("nextn_predict_layers", 0, least=0, most=blocks - 1)
        self.hidden, self.heads = keys.size("embedding_length"), keys.size("attention.head_count")
        self.head_dim = keys.size("attention.key_length", self.hidden // self.heads)
        self.experts = keys.size("expert_count", most=1 << 16)

    def has(self, name: str) -> bool:
        """Whether any layer has this tensor."""
        return any(f"blk.{layer}.{name}" in self.tensors for layer in range(self.layers))

    def common(self) -> Values:
        if "token_embd.weight" not in self.tensors:
            raise PagemoeError(f"{self.keys.origin} is missing the tensor token_embd.weight")
        return {
            "vocab_size": self.tensors["token_embd.weight"].shape[0],
            "hidden_size": self.hidden,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "max_position_embeddings": self.keys.size("context_length", most=1 << 31),
            "rms_norm_eps": self.keys.number("attention.layer_norm_rms_epsilon"),
            "tie_word_embeddings": "output.weight" not in self.tensors,
        }

    def routed(self, experts: str) -> Values:
        return {experts: self.experts, "num_experts_per_tok": self.top_k()}

    def top_k(self) -> int:
        return self.keys.size("expert_used_count", most=self.experts)

    def attention(self) -> Values:
        return {
            "num_key_value_heads": self.keys.size("attention.head_count_kv", self.heads),
            "attention_bias": self.has("attn_q.bias") or self.has("attn_qkv.bias"),
            "rope_parameters": self.rope(),
        }

    def widths(self) -> Values:
        inner = self.keys.size("expert_feed_forward_length")
        return {"moe_intermediate_size": inner, "intermediate_size": self.keys.size("feed_forward_length", inner)}

    def rope(self, theta: float = 10000.0) -> Values:
        scaling = self.keys.under("rope.scaling")
        kind, factor = scaling.text("type", "linear"), scaling.number("factor", 1.0) or 1.0
        rope = {"rope_type": "default", "rope_theta": self.keys.number("rope.freq_base", theta)}
        if kind not in ("none", "linear", "yarn"):
            raise scaling.fault("type", f"is {kind[:40]!r}, which is not supported")
        if kind == "none" or (kind == "linear" and factor == 1):
            return rope
        rope |= {"rope_type": kind, "factor": factor}
        if kind == "yarn":
            rope["original_max_position_embeddings"] = scaling.size("original_context_length", most=1 << 31)
            names = {
                "beta_fast": "yarn_beta_fast",
                "beta_slow": "yarn_beta_slow",
                "attention_factor": "yarn_attn_factor",
            }
            rope |= {name: scaling.number(key) for name, key in names.items() if key in scaling}
        return rope

    def partial_rope(self) -> Values:
        turned = self.keys.size("rope.dimension_count", self.head_dim, most=self.head_dim)
        return self.rope() | {"partial_rotary_factor": turned / self.head_dim}

    def grouped_routing(self) -> Values:
        keys = self.keys
        return self.routed("n_routed_experts") | {
            "first_k_dense_replace": keys.size("leading_dense_block_count", 0, least=0),
            "n_shared_experts": keys.size("expert_shared_count"),
            "routed_scaling_factor": keys.number("expert_weights_scale", 1.0) or 1.0,
            "norm_topk_prob": keys.flag("expert_weights_norm", False),
            "n_group": keys.size("expert_group_count", 1, least=0, most=self.experts) or 1,
            "topk_group": keys.size("expert_group_used_count", 1, least=0, most=self.experts) or 1,
        }


def _mixtral(model: _Model) -> Values:
    values = model.attention() | model.routed("num_local_experts")
    inner = model.keys.size("feed_forward_length")
    return values | {"model_type": "mixtral", "intermediate_size": inner, "head_dim": model.head_dim}


def _olmoe(model: _Model) -> Values:
    values = model.attention() | model.routed("num_experts")
    return values | {"model_type": "olmoe", "intermediate_size": model.keys.size("feed_forward_length")}


def _granite(model: _Model) -> Values:
    keys = model.keys
    values = model.attention() | model.routed("num_local_experts")
    values |= {
        "model_type": "granitemoe",
        "intermediate_size": keys.size("feed_forward_length"),
        "attention_multiplier": keys.number("attention.scale", 0.0) or model.head_dim**-0.5,
        "embedding_multiplier": keys.number("embedding_scale", 1.0),
        "residual_multiplier": keys.number("residual_scale", 1.0),
        "logits_scaling": keys.number("logit_scale", 1.0),
    }
    if shared := keys.size("expert_shared_feed_forward_length", 0, least=0):
        values |= {"model_type": "granitemoeshared", "shared_intermediate_size": shared}
    return values


def _qwen3(model: _Model) -> Values:
    values = model.attention() | model.routed("num_experts") | model.widths()
    return values | {"model_type": "qwen3_moe", "head_dim": model.head_dim, "norm_topk_prob": True}


def _delta_net(model: _Model) -> Values:
    keys, ssm = model.keys, model.keys.under("ssm")
    key_heads, value_heads = ssm.size("group_count"), ssm.size("time_step_rank")
    if value_heads % key_heads:
        raise ssm.fault("time_step_rank", "must be a multiple of ssm.group_count")
    recurrent = (f"blk.{layer}.ssm_a" in model.tensors for layer in range(model.layers))
    return (model.attention() | model.routed("num_experts")) | {
        "head_dim": model.head_dim,
        "rope_parameters": model.partial_rope(),
        "layer_types": ["linear_attention" if is_linear else "full_attention" for is_linear in recurrent],
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
        "shared_expert_intermediate_size": keys.size("expert_shared_feed_forward_length"),
        "linear_conv_kernel_dim": ssm.size("conv_kernel"),
        "linear_key_head_dim": ssm.size("state_size"),
        "linear_value_head_dim": ssm.size("inner_size", least=value_heads) // value_heads,
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
    }


def _qwen3_next(model: _Model) -> Values:
    return _delta_net(model) | model.widths() | {"model_type": "qwen3_next", "norm_topk_prob": True}


def _qwen35(model: _Model) -> Values:
    values: Values = _delta_net(model) | {"model_type": "qwen3_5_moe_text"}
    sections = model.keys.sizes("rope.dimension_sections", 3)
    values["rope_parameters"] |= {"mrope_section": sections, "mrope_interleaved": True}
    return values


def _gpt_oss(model: _Model) -> Values:
    rope = model.rope()
    return (model.attention() | model.routed("num_local_experts")) | {
        "model_type": "gpt_oss",
        "head_dim": model.head_dim,
        "intermediate_size": model.keys.size("expert_feed_forward_length"),
        "sliding_window": model.keys.size("attention.sliding_window"),
        "rope_parameters": rope | {"truncate": False} if rope["rope_type"] == "yarn" else rope,
    }


def _glm4(model: _Model) -> Values:
    if model.keys.size("expert_gating_func", 0, least=0) not in (0, _SIGMOID):
        raise model.keys.fault("expert_gating_func", "is not the sigmoid, which alone is supported")
    if "rope.dimension_sections" in model.keys and any(model.keys.sizes("rope.dimension_sections", 3)):
        raise model.keys.fault("rope.dimension_sections", "marks a GLM-V model, which is not supported")
    return (model.attention() | model.grouped_routing() | model.widths()) | {
        "model_type": "glm4_moe",
        "head_dim": model.head_dim,
        "rope_parameters": model.partial_rope(),
        "use_qk_norm": model.has("attn_q_norm.weight"),
        "num_nextn_predict_layers": 0,
    }


def _deepseek(model: _Model) -> Values:
    """DeepSeek-V2 routes by softmax. V3, Kimi-K2 and GLM-4.7-Flash route by sigmoid, and are one model here."""
    keys, rope, routing = model.keys, model.rope(), model.grouped_routing()
    suffix = "_mla" if "attention.key_length_mla" in keys else ""  # older files hold kv_b_proj whole
    turned = keys.size("rope.dimension_count")
    if mscale := round(10 * keys.number("rope.scaling.yarn_log_multiplier", 0.0), 6):
        rope |= {"mscale": mscale, "mscale_all_dim": mscale}
    values = (routing | model.widths()) | {
        "rope_parameters": rope,
        "num_key_value_heads": model.heads,
        "q_lora_rank": keys.size("attention.q_lora_rank", 0, least=0) or None,
        "kv_lora_rank": keys.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": turned,
        "qk_nope_head_dim": keys.size(f"attention.key_length{suffix}", least=turned + 1) - turned,
        "v_head_dim": keys.size(f"attention.value_length{suffix}"),
    }
    biased = model.has("exp_probs_b.bias")
    gating = keys.size("expert_gating_func", 0, least=0) or (_SIGMOID if biased else _SOFTMAX)
    if gating == _SIGMOID:
        # llama.cpp's converter needs scoring_func, if an export is to go back to it.
        return values | {"model_type": "deepseek_v3", "scoring_func": "sigmoid", "num_nextn_predict_layers": 0}
    if gating != _SOFTMAX or routing["norm_topk_prob"]:
        raise keys.fault("expert_gating_func", "with expert_weights_norm gives a router that transformers lacks")
    method = "group_limited_greedy" if routing["n_group"] > 1 else "greedy"
    return values | {"model_type": "deepseek_v2", "topk_method": method}


def _floats(tensor: GgufTensor) -> np.ndarray:
    """A few fp32 values, read as a header is, so that the file may still be on the hub."""
    stored = tensor.stored
    if stored.dtype != torch.float32 or stored.nbytes > 1 << 16:
        raise PagemoeError(f"{stored.name} in {stored.file.path} is not a short fp32 vector")
    return np.frombuffer(stored.file.read(stored.offset, stored.nbytes), "<f4")


def _gemma4(model: _Model) -> Values:
    keys = model.keys
    for key in ("embedding_length_per_layer_input", "attention.shared_kv_layers"):
        if keys.size(key, 0, least=0):
            raise keys.fault(key, "belongs to Gemma's dense models, and is not supported")
    slides = [bool(flag) for flag in keys.sizes("attention.sliding_window_pattern", model.layers)]
    kv_heads = dict(zip(slides, keys.sizes("attention.head_count_kv", model.layers), strict=True))
    if slides[-1]:
        raise keys.fault("attention.sliding_window_pattern", "must end with a layer of full attention")
    # llama.cpp stops a pair of dimensions from turning by dividing its frequency by 1e30.
    factors = model.tensors.get("rope_freqs.weight")
    turning = float(np.mean(_floats(factors) == 1)) if factors else 1.0
    last = f"blk.{model.layers - 1}"
    return model.widths() | {
        "model_type": "gemma4_text",
        "enable_moe_block": True,
        "num_experts": model.experts,
        "top_k_experts": model.top_k(),
        "layer_types": ["sliding_attention" if flag else "full_attention" for flag in slides],
        "sliding_window": keys.size("attention.sliding_window"),
        "head_dim": keys.size("attention.key_length_swa"),
        "global_head_dim": model.head_dim,
        "num_key_value_heads": kv_heads.get(True, kv_heads[False]),
        "num_global_key_value_heads": kv_heads[False],
        "attention_k_eq_v": not {f"{last}.attn_v.weight", f"{last}.attn_qkv.weight"} & model.tensors.keys(),
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0.0) or None,
        "hidden_size_per_layer_input": 0,
        "num_kv_shared_layers": 0,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa", 10000.0)},
            "full_attention": model.rope() | {"rope_type": "proportional", "partial_rotary_factor": turning},
        },
    }


ARCHITECTURES: dict[str, Callable[[_Model], Values]] = {
    "deepseek2": _deepseek,
    "gemma4": _gemma4,
    "glm4moe": _glm4,
    "gpt-oss": _gpt_oss,
    "granitemoe": _granite,
    "llama": _mixtral,
    "olmoe": _olmoe,
    "qwen35moe": _qwen35,
    "qwen3moe": _qwen3,
    "qwen3next": _qwen3_next,
}


def config_values(metadata: Metadata, tensors: Mapping[str, GgufTensor]) -> Values:
    """What config.json would hold, but for token ids and the dtype."""
    architecture, kind = metadata.text("general.architecture"), metadata.text("general.type", "model")
    if kind != "model":
        raise PagemoeError(f"{metadata.origin} is not a model: its general.type is {kind[:40]!r}")
    if architecture not in ARCHITECTURES:
        raise PagemoeError(
            f"{metadata.origin} has the architecture {architecture[:40]!r}; pagemoe reads {', '.join(ARCHITECTURES)}"
        )
    keys = metadata.under(architecture)
    if not keys.size("expert_count", 0, least=0):
        raise PagemoeError(f"{metadata.origin} has no experts that pagemoe can page: it is a dense model")
    for key in _UNSUPPORTED:
        if keys.number(key, 0.0):
            raise keys.fault(key, "is not supported")
    model = _Model(keys, tensors)
    return model.common() | ARCHITECTURES[architecture](model)
