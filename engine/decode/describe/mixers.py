"""The blocks that mix tokens: attention, latent attention, the gated delta net, Mamba-2 and short convolutions."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from pagemoe.decode.blocks import (
    Angles,
    Attention,
    Chain,
    Convolution,
    DeltaNet,
    LatentAttention,
    Linear,
    Mamba2,
    Mixer,
    Pairing,
    Rotary,
    ShortConvolution,
)
from pagemoe.decode.describe.parts import Parts, Unknown, norm, vector


def mixer(module: Any, angles: Angles | None, window: int | None) -> Mixer:
    parts = Parts(module)
    block: Mixer
    if "kv_b_proj" in parts.left and angles is not None and window is None:
        block = _latent_attention(module, parts, angles)
    elif "k_proj" in parts.left:
        block = _attention(module, parts, angles, window)
    elif "D" in parts.left:
        block = _mamba2(module, parts)
    elif "A_log" in parts.left:
        block = _delta_net(module, parts)
    else:
        block = _short_convolution(module, parts)
    parts.finish()
    return block


def _attention(module: Any, parts: Parts, angles: Angles | None, window: int | None) -> Attention:
    query, key, size = parts.projection("q_proj"), parts.projection("k_proj"), module.head_dim
    value, key_heads = parts.optional_projection("v_proj"), key.outputs // size
    heads, output = key_heads * module.num_key_value_groups, parts.projection("o_proj", "out_proj")
    value_size = (value or key).outputs // key_heads
    if query.outputs not in (heads * size, 2 * heads * size) or output.inputs != heads * value_size:
        raise Unknown
    rotary = _rotary(module, angles, size) if angles else None
    gated = query.outputs != heads * size
    if getattr(module, "store_full_length_kv", False) and _shares_keys(module.config):
        raise Unknown
    if gated and value_size != size:
        raise Unknown
    return Attention(
        module=module,
        index=module.layer_idx,
        query=query,
        key=key,
        value=value,
        output=output,
        heads=heads,
        key_heads=key_heads,
        scale=module.scaling,
        rotary=rotary,
        query_norm=parts.optional_norm("q_norm", "q_layernorm", "query_layernorm", size=size),
        key_norm=parts.optional_norm("k_norm", "k_layernorm", "key_layernorm", size=size),
        value_norm=parts.optional_norm("v_norm", size=value_size),
        sinks=parts.optional("sinks"),
        window=window,
        clip=getattr(module.config, "clip_qkv", None),
        gated=gated,
    )


def _shares_keys(config: Any) -> bool:
    return bool(getattr(config, "num_kv_shared_layers", 0)) or "reuse" in (
        getattr(config, "kv_sharing_modes", None) or ()
    )


def _latent_attention(module: Any, parts: Parts, angles: Angles) -> LatentAttention:
    query: Chain
    if "q_proj" in parts.left:
        query = (Linear(projection=parts.projection("q_proj")),)
    else:
        low, high = parts.projection("q_a_proj"), parts.projection("q_b_proj")
        query = Linear(projection=low), norm(parts.take("q_a_layernorm"), low.outputs), Linear(projection=high)
    expand, compress = parts.projection("kv_b_proj"), parts.projection("kv_a_proj_with_mqa")
    rotary = _rotary(module, angles, module.qk_rope_head_dim)
    if expand.bias is not None or compress.outputs != expand.inputs + 2 * rotary.pairs:
        raise Unknown
    return LatentAttention(
        module=module,
        index=module.layer_idx,
        query=query,
        compress=compress,
        latent_norm=norm(parts.take("kv_a_layernorm"), expand.inputs),
        expand=expand,
        output=parts.projection("o_proj"),
        heads=module.num_heads,
        scale=module.scaling,
        rotary=rotary,
    )


def _rotary(module: Any, angles: Angles, head_size: int) -> Rotary:
    frequencies = getattr(angles.module, f"{angles.layer_type}_inv_freq" if angles.layer_type else "inv_freq")
    if 2 * len(frequencies) > head_size:
        raise Unknown
    family = sys.modules[type(module).__module__]
    if getattr(module.config, "rope_interleave", False):
        pairing = Pairing.ADJACENT_TO_HALVES
    elif hasattr(family, "rotate_half"):
        swaps_neighbours = family.rotate_half(torch.arange(4.0, device="cpu"))[0] == -1
        pairing = Pairing.ADJACENT if swaps_neighbours else Pairing.HALVES
    else:
        as_complex = isinstance(angles(frequencies.new_zeros((1, 1), dtype=torch.long), torch.float32), Tensor)
        pairing = Pairing.ADJACENT if as_complex else Pairing.HALVES
    return Rotary(angles, len(frequencies), pairing)


def _delta_net(module: Any, parts: Parts) -> DeltaNet:
    heads, key_heads, key_size, value_size = (
        module.num_v_heads,
        module.num_k_heads,
        module.head_k_dim,
        module.head_v_dim,
    )
    keys, values, order = key_heads * key_size, heads * value_size, None
    if "in_proj_qkvz" in parts.left:  # it holds all that belongs to one key head together
        inputs = parts.projection("in_proj_qkvz"), parts.projection("in_proj_ba")
        first, second = torch.arange(2 * (keys + values + heads), device="cpu").split([2 * (keys + values), 2 * heads])
        sizes = [key_size, key_size, values // key_heads, values // key_heads]
        pieces = *first.view(key_heads, -1).split(sizes, 1), *second.view(key_heads, -1).chunk(2, 1)
        order = torch.cat([piece.flatten() for piece in pieces])
    else:
        inputs = tuple(parts.projection(f"in_proj_{name}") for name in ("qkv", "z", "b", "a"))  # type: ignore[assignment]
    convolution = _convolution(parts.take("conv1d"), 2 * keys + values)
    log_rate, step_bias = parts.take("A_log"), parts.take("dt_bias")
    if sum(p.outputs for p in inputs) != 2 * (keys + values + heads) or not log_rate.shape == step_bias.shape == (
        heads,
    ):
        raise Unknown
    return DeltaNet(
        module=module,
        index=module.layer_idx,
        inputs=inputs,
        order=order,
        convolution=convolution,
        log_rate=log_rate,
        step_bias=step_bias,
        norm=norm(parts.take("norm"), value_size, gated=True),
        output=parts.projection("out_proj"),
        heads=heads,
        key_heads=key_heads,
        key_size=key_size,
        value_size=value_size,
    )


def _mamba2(module: Any, parts: Parts) -> Mamba2:
    heads, groups, head_size, state_size = module.num_heads, module.n_groups, module.head_dim, module.ssm_state_size
    channels, first = heads * head_size + 2 * groups * state_size, parts.projection("in_proj")
    log_rate, step_bias, skip = parts.take("A_log"), parts.take("dt_bias"), parts.take("D")
    if first.outputs != heads * head_size + channels + heads or not log_rate.shape == skip.shape == (heads,):
        raise Unknown
    return Mamba2(
        module=module,
        index=module.layer_idx,
        input=first,
        convolution=_convolution(parts.take("conv1d"), channels),
        log_rate=log_rate,
        step_bias=step_bias,
        skip=skip,
        norm=norm(parts.take("norm"), heads * head_size, gated=True),
        output=parts.projection("out_proj"),
        heads=heads,
        groups=groups,
        head_size=head_size,
        state_size=state_size,
    )


def _short_convolution(module: Any, parts: Parts) -> ShortConvolution:
    first, output = parts.projection("in_proj"), parts.projection("out_proj")
    if first.outputs != 3 * output.inputs:
        raise Unknown
    convolution = _convolution(parts.take("conv"), output.inputs)
    return ShortConvolution(module=module, index=module.layer_idx, input=first, convolution=convolution, output=output)


def _convolution(module: nn.Module, channels: int) -> Convolution:
    if type(module) is not nn.Conv1d or module.weight.shape[:2] != (channels, 1) or module.dilation != (1,):
        raise Unknown
    return Convolution(vector(module.weight), None if module.bias is None else vector(module.bias))
