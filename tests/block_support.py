"""Tiny models that have every kind of block between them, and ways to make one a look-alike."""

import functools

import torch

from support import EXPERTS

_ROUTED = {"n_routed_experts": EXPERTS, "moe_intermediate_size": 19, "first_k_dense_replace": 1}
_LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 32, "qk_rope_head_dim": 4, "qk_nope_head_dim": 6, "v_head_dim": 8}
_DELTA = {
    "num_experts": EXPERTS,
    "moe_intermediate_size": 19,
    "shared_expert_intermediate_size": 16,
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_ROPE = {"rope_type": "default", "rope_theta": 500.0}
# A family, its settings beside the usual ones, and the blocks that it has beside norms and experts.
MODELS = {
    "window-sinks-clamped-experts": ("gpt_oss", {"swiglu_limit": 0.5}, ["attention"]),
    "window-everywhere": ("mixtral", {"sliding_window": 5}, ["attention"]),
    "clipping-wide-norms": ("olmoe", {"clip_qkv": 0.4, "hidden_act": "gelu"}, ["attention"]),
    "biases-gated-shared-expert": ("qwen2_moe", {"mlp_only_layers": [0]}, ["attention", "MLP"]),
    "groups-partial-rotary": ("glm4_moe", {"use_qk_norm": True, "routed_scaling_factor": 1.7}, ["attention", "MLP"]),
    "latent": ("deepseek_v3", _LATENT, ["latent attention", "MLP"]),
    "latent-complex-rotary": (
        "deepseek_v2",
        _ROUTED | _LATENT | {"q_lora_rank": None, "topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2},
        ["latent attention", "MLP"],
    ),
    "latent-glm": ("glm4_moe_lite", _ROUTED | _LATENT | {"q_lora_rank": 8}, ["latent attention", "MLP"]),
    "wide-norms-sigmoid-router": ("minimax_m2", {"num_local_experts": EXPERTS, "head_dim": 8}, ["attention"]),
    "delta-net-by-key-head": ("qwen3_next", {}, ["attention", "gated delta net", "MLP"]),
    "delta-net": (
        "qwen3_5_moe_text",
        _DELTA | {"rope_parameters": _ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}},
        ["attention", "gated delta net", "MLP"],
    ),
    "mamba-ungated-latent-experts": ("nemotron_h", {"moe_latent_size": 24}, ["attention", "Mamba-2", "MLP"]),
    "mamba-multipliers": (
        "granitemoehybrid",
        {"num_local_experts": EXPERTS, "shared_intermediate_size": 16, "layer_types": ["mamba", "attention"]}
        | {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8, "mamba_proj_bias": True}
        | {"residual_multiplier": 0.4, "embedding_multiplier": 5.0, "logits_scaling": 3.0},
        ["attention", "Mamba-2", "MLP"],
    ),
    "short-convolution": (
        "lfm2_moe",
        {"num_experts": EXPERTS, "moe_intermediate_size": 19, "num_dense_layers": 1}
        | {"layer_types": ["conv", "full_attention"], "conv_bias": True},
        ["attention", "short convolution", "MLP"],
    ),
    "adjacent-rotary-biased-softmax": (
        "ernie4_5_moe",
        {"moe_num_experts": EXPERTS, "moe_k": 2, "moe_intermediate_size": 19, "use_bias": True},
        ["attention", "MLP"],
    ),
    "sandwich-heads-of-512": (
        "gemma4_text",
        {"enable_moe_block": True, "num_experts": EXPERTS, "top_k_experts": 2, "moe_intermediate_size": 19}
        | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4, "head_dim": 8}
        | {"global_head_dim": 512, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
        | {"hidden_size_per_layer_input": 0, "final_logit_softcapping": 2.0},
        ["attention", "MLP"],
    ),
}


def whole(stock, ids):
    with torch.no_grad():
        return stock(ids, use_cache=False).logits


def randomise_adapters(model):
    generator = torch.Generator().manual_seed(0)
    state = {name: tensor for name, tensor in model.state_dict().items() if name.endswith("lora_B")}
    model.load_state_dict({n: 0.03 * torch.randn(t.shape, generator=generator) for n, t in state.items()}, strict=False)
    return model


def doubled(original):
    @functools.wraps(original)
    def forward(self, *arguments, **options):
        output = original(self, *arguments, **options)
        return (2 * output[0], *output[1:]) if isinstance(output, tuple) else 2 * output

    return forward


def choosing_without_groups(original):
    def forward(self, hidden):
        logits, scores = original(self, hidden)[0], original(self, hidden)[0].sigmoid()
        index = (scores + self.e_score_correction_bias).topk(self.top_k).indices
        weights = scores.gather(1, index)
        return logits, weights / weights.sum(1, keepdim=True) * self.routed_scaling_factor, index

    return forward
