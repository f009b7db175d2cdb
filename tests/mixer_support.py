"""A tiny model for each kind of attention and recurrence."""

from support import EXPERTS, FAMILIES, TOP_K, save_stock

_DELTA_NET = FAMILIES["qwen3_next"]
# By name: the family, and the changes to its tiny config.
MIXERS = {
    "qwen3_moe": ("qwen3_moe", {}),
    "sliding": ("mixtral", {"sliding_window": 5}),
    "gpt_oss": ("gpt_oss", {}),
    "deepseek_v3": ("deepseek_v3", {"qk_nope_head_dim": 12}),
    "qwen3_5": (
        "qwen3_5_moe_text",
        _DELTA_NET
        | {
            "head_dim": 16,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "partial_rotary_factor": 0.5,
                "mrope_section": [2, 1, 1],
            },
        },
    ),
    "gemma4": (
        "gemma4_text",
        {
            "enable_moe_block": True,
            "num_experts": EXPERTS,
            "top_k_experts": TOP_K,
            "moe_intermediate_size": 19,
            "layer_types": ["sliding_attention", "full_attention"],
            "sliding_window": 5,
            "head_dim": 8,
            "global_head_dim": 16,
            "num_global_key_value_heads": 1,
            "attention_k_eq_v": True,
            "hidden_size_per_layer_input": 0,
            "final_logit_softcapping": 3.0,
            "tie_word_embeddings": False,
        },
    ),
    "nemotron_h": ("nemotron_h", {}),
    "lfm2": (
        "lfm2_moe",
        {
            "num_experts": EXPERTS,
            "moe_intermediate_size": 19,
            "num_dense_layers": 0,
            "layer_types": ["conv", "full_attention"],
            "tie_word_embeddings": False,
        },
    ),
}
FORGETFUL = ("sliding", "gpt_oss", "qwen3_5", "qwen3_next", "gemma4", "nemotron_h", "lfm2")  # windows and recurrences


def save_kind(folder, name, **changes):
    family, own = MIXERS.get(name, (name, {}))
    return save_stock(folder, family, **own | changes)
