"""Where llama.cpp's converter puts each of a transformers model's tensors, and what it does to them on the way.

Reading a file undoes this, and writing an adapter for llama.cpp does it again.
"""

import re
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from pagemoe.pager.errors import PagemoeError
from pagemoe.quant.gguf_views import HeadOrder

ARCHITECTURE_OF = {
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "glm4_moe_lite"), "deepseek2"),
    **dict.fromkeys(("granitemoe", "granitemoeshared"), "granitemoe"),
    "gemma4_text": "gemma4",
    "glm4_moe": "glm4moe",
    "gpt_oss": "gpt-oss",
    "mixtral": "llama",
    "olmoe": "olmoe",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_moe": "qwen3moe",
    "qwen3_next": "qwen3next",
}
_ENDS = {"embed_tokens.weight": "token_embd.weight", "norm.weight": "output_norm.weight"}
# Within a layer. A module keeps the `.weight` or `.bias` after its name.
_NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm": "post_ffw_norm",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "layer_scalar": "layer_output_scale.weight",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.sinks": "attn_sinks.weight",
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_b_proj": "attn_kv_b",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_qkvz": "ssm_in",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_ba": "ssm_ba",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    **dict.fromkeys(("mlp.gate", "mlp.router", "router.proj"), "ffn_gate_inp"),
    **dict.fromkeys(("block_sparse_moe.router", "block_sparse_moe.router.layer"), "ffn_gate_inp"),
    **dict.fromkeys(("mlp.gate.e_score_correction_bias", "mlp.e_score_correction_bias"), "exp_probs_b.bias"),
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "shared_mlp.input_linear": "ffn_gate_up_shexp",
    "shared_mlp.output_linear": "ffn_down_shexp",
    **{
        f"mlp.{owner}{projection}_proj": f"ffn_{projection}{'_shexp' if owner else ''}"
        for owner in ("", "shared_expert.", "shared_experts.")
        for projection in ("gate", "up", "down")
    },
}
_POST_ATTENTION_NORM = ("gemma4", "glm4moe", "gpt-oss", "qwen35moe", "qwen3next")
_IN_LAYER = re.compile(r".*?\blayers\.(?P<layer>\d+)\.(?P<module>.*?)(?P<suffix>\.weight|\.bias|)")
# llama.cpp multiplies by these without looking for an adapter.
_UNADAPTED = {"deepseek2": ("q_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj")}


class Part(NamedTuple):
    """A GGUF tensor, or a run of its rows."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor, or of one expert's
    start: int = 0
    length: int | None = None

    @property
    def rows(self) -> int:
        return self.shape[0] if self.length is None else self.length


@dataclass(frozen=True)
class Place:
    """One tensor of the stock model: its parts laid end to end, then each step in turn."""

    parts: tuple[Part, ...]
    rows: Callable[[Tensor], Tensor] | None = None  # puts rows, quantised or not, in the stock order
    columns: HeadOrder | None = None
    values: Callable[[Tensor], Tensor] | None = None
    join: Callable[[list[Tensor]], Tensor] | None = None  # for parts that are not rows of the stock tensor
    interleaved: bool = False  # the two halves of the rows alternate, as gpt-oss's gates and ups do

    def arrange(self, rows: list[Tensor]) -> Tensor:
        joined = rows[0] if len(rows) == 1 else torch.cat(rows)
        if self.interleaved:
            return torch.stack(joined.chunk(2), 1).flatten(0, 1)
        return self.rows(joined) if self.rows else joined

    def dense(self, parts: list[Tensor]) -> Tensor:
        tensor = self.join(parts) if self.join else self.arrange(parts)
        tensor = self.columns.restore(tensor, 1) if self.columns else tensor
        return self.values(tensor.float()) if self.values else tensor


class Layout:
    """`present` holds the file's names, which show the options that it was converted with. None means the defaults."""

    def __init__(self, config: PreTrainedConfig, present: Container[str] | None = None) -> None:
        self.config = config.get_text_config()
        if self.config.model_type not in ARCHITECTURE_OF:
            raise PagemoeError(f"pagemoe knows no GGUF layout for {config.model_type}")
        self.architecture, self._present = ARCHITECTURE_OF[self.config.model_type], present

    def adapts(self, module: str) -> bool:
        """Whether llama.cpp applies a LoRA adapter to this projection."""
        return module.rpartition(".")[2] not in _UNADAPTED.get(self.architecture, ())

    def trunk(self, name: str, shape: tuple[int, ...]) -> Place:
        match = _IN_LAYER.fullmatch(name)
        if match is None:
            found = "output.weight" if name == "lm_head.weight" else _ENDS.get(name.partition(".")[2])
            place = Place((Part(self._known(name, found), shape),))
        else:
            found = self._known(name, _NAMES.get(match["module"]))
            if match["module"] == "post_attention_layernorm" and self.architecture in _POST_ATTENTION_NORM:
                found = "post_attention_norm"
            place = self._in_layer(f"blk.{match['layer']}.", found, match["suffix"], shape)
        is_norm = name.endswith("norm.weight") and not name.endswith("linear_attn.norm.weight")
        if is_norm and self.architecture in ("qwen35moe", "qwen3next"):
            return replace(place, values=lambda weight: weight - 1)
        return place

    def experts(self, layer: int, parameter: str, shape: tuple[int, ...]) -> Place:
        """`shape` is one expert's, with its outputs first."""
        suffix = ".bias" if parameter.endswith("_bias") else ".weight"
        if parameter.startswith("down_proj"):
            return Place((Part(f"blk.{layer}.ffn_down_exps{suffix}", shape),))
        if self._has(fused := f"blk.{layer}.ffn_gate_up_exps{suffix}", by_default=self.architecture == "gemma4"):
            place = Place((Part(fused, shape),))
        else:
            place = _halves(f"blk.{layer}.ffn_{{}}_exps{suffix}", shape)
        return replace(place, interleaved=self.architecture == "gpt-oss")

    def _known(self, name: str, found: str | None) -> str:
        if found is None:
            raise PagemoeError(f"{name} has no place in a {self.architecture} GGUF")
        return found

    def _has(self, name: str, *, by_default: bool = False) -> bool:
        return by_default if self._present is None else name in self._present

    def _in_layer(self, block: str, name: str, suffix: str, shape: tuple[int, ...]) -> Place:
        place = Place((Part(block + name + suffix, shape),))
        if name in ("attn_q", "attn_k", "attn_v"):
            return self._attention(block, name, suffix, shape)
        if name == "attn_kv_b" and not self._has(block + "attn_kv_b.weight"):
            return self._latent(block)
        if name == "ffn_gate_up_shexp":
            return _halves(block + "ffn_{}_shexp.weight", shape)
        if name == "ssm_in" and not self._has(block + "ssm_in.weight"):
            return self._qwen3_next_input(block, shape)
        if name == "ssm_a":
            place = replace(place, values=lambda decay: decay.neg().log())
        return self._value_heads(place, name) if self.architecture == "qwen35moe" else place

    def _attention(self, block: str, name: str, suffix: str, shape: tuple[int, ...]) -> Place:
        part, (heads, kv_heads) = Part(block + name + suffix, shape), self._heads(block)
        if self._has(fused := f"{block}attn_qkv{suffix}"):
            share = heads * (2 if self.architecture in ("qwen35moe", "qwen3next") else 1)  # these have a gate too
            size = shape[0] // (share if name == "attn_q" else kv_heads)
            start = {"attn_q": 0, "attn_k": share, "attn_v": share + kv_heads}[name] * size
            part = Part(fused, ((share + 2 * kv_heads) * size, *shape[1:]), start, shape[0])
        if name == "attn_v" or self.architecture not in ("granitemoe", "llama"):
            return Place((part,))
        return Place((part,), partial(_rotary_halves, heads if name == "attn_q" else kv_heads))

    def _heads(self, block: str) -> tuple[int, int]:
        try:
            return self.config.num_attention_heads, self.config.num_key_value_heads
        except RuntimeError:  # transformers refuses to give one value for a field that varies
            layer = self.config.per_layer_config[int(block.split(".")[1])]
            return layer.num_attention_heads, layer.num_key_value_heads

    def _latent(self, block: str) -> Place:
        """The keys' half is transposed, so its blocks do not run along the stock matrix's rows."""
        config = self.config
        heads, rank = config.num_attention_heads, config.kv_lora_rank
        keys = Part(block + "attn_k_b.weight", (heads, rank, config.qk_nope_head_dim))
        values = Part(block + "attn_v_b.weight", (heads, config.v_head_dim, rank))
        return Place((keys, values), join=lambda kv: torch.cat([kv[0].transpose(1, 2), kv[1]], 1).flatten(0, 1))

    def _qwen3_next_input(self, block: str, shape: tuple[int, ...]) -> Place:
        """transformers keeps each key head's queries, keys, values and gates together."""
        config = self.config
        heads = config.linear_num_key_heads
        keys, values = heads * config.linear_key_head_dim, config.linear_num_value_heads * config.linear_value_head_dim

        def by_head(rows: Tensor) -> Tensor:
            kinds = rows.split([keys, keys, values, values])
            return torch.cat([kind.unflatten(0, (heads, -1)) for kind in kinds], 1).flatten(0, 1)

        mixed = Part(block + "attn_qkv.weight", (2 * keys + values, shape[1]))
        return Place((mixed, Part(block + "attn_gate.weight", (values, shape[1]))), by_head)

    def _value_heads(self, place: Place, name: str) -> Place:
        config = self.config
        heads, width = config.linear_num_key_heads, config.linear_value_head_dim
        order = HeadOrder(heads, config.linear_num_value_heads // heads, width)
        if order.repeats == 1:
            return place
        if name in ("attn_qkv", "ssm_conv1d"):
            return replace(place, rows=partial(_after, 2 * heads * config.linear_key_head_dim, order))
        if name in ("ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt.bias"):
            return replace(place, rows=replace(order, width=1).restore)
        if name == "attn_gate":
            return replace(place, rows=order.restore)
        return replace(place, columns=order) if name == "ssm_out" else place


def _halves(pattern: str, shape: tuple[int, ...]) -> Place:
    return Place(tuple(Part(pattern.format(half), (shape[0] // 2, *shape[1:])) for half in ("gate", "up")))


def _rotary_halves(heads: int, rows: Tensor) -> Tensor:
    """llama.cpp turns neighbours, and transformers turns a head's first half with its second."""
    return torch.cat([rows.unflatten(0, (heads, -1))[:, start::2] for start in (0, 1)], 1).flatten(0, 1)


def _after(skipped: int, order: HeadOrder, rows: Tensor) -> Tensor:
    return torch.cat([rows[:skipped], order.restore(rows[skipped:])])
