"""The blocks that take each token alone: MLPs, routers and their experts."""

from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from torch import nn

from pagemoe.decode.blocks import Block, Chain, Experts, Linear, Mlp, Router, Scale, Sum
from pagemoe.decode.describe.parts import Parts, Unknown, activation, norm
from pagemoe.kernels.matrix import Matrix
from pagemoe.kernels.projection import Gating, Projection
from pagemoe.models.layer import ModelExperts

_CHOICE_BIASES = ("e_score_correction_bias", "expert_bias")


def feed_forward(module: nn.Module) -> Block:
    parts = Parts(module)
    return _mixture(module, parts) if "experts" in parts.left else _mlp(module, parts)


def experts(router: Any, paged: Any, before: Chain, owner: Parts) -> Experts:
    """`owner` holds them both."""
    if not isinstance(paged, ModelExperts) or paged.has_post_norm:
        raise Unknown
    return Experts(router=_router(router, owner, paged.num_experts), paged=paged, before=before)


def _mlp(module: Any, parts: Parts) -> Mlp:
    output = parts.projection("down_proj", "w2", "output_linear")
    gate, up = (
        parts.optional_projection("gate_proj", "w1"),
        parts.projection("up_proj", "w3", "input_linear", "gate_up_proj"),
    )
    inputs = (gate, up) if gate else (up,)
    function = next(
        (getattr(module, n) for n in ("act_fn", "activation", "activation_fn") if hasattr(module, n)), F.silu
    )
    gating = {output.inputs: Gating.NONE, 2 * output.inputs: Gating.HALVES}.get(sum(p.outputs for p in inputs))
    parts.finish()
    if gating is None or (curve := activation(function)).gating != Gating.NONE:
        raise Unknown
    return Mlp(module=module, inputs=inputs, activation=replace(curve, gating=gating), output=output)


def _mixture(module: nn.Module, parts: Parts) -> Block:
    down, up = parts.optional_projection("fc1_latent_proj"), parts.optional_projection("fc2_latent_proj")
    routed = experts(parts.take("gate", "router"), parts.take("experts"), _linear(down), parts)
    branches: list[Chain] = [(routed, *_linear(up))]
    if (shared := parts.optional("shared_expert", "shared_experts", "shared_mlp")) is not None:
        gate = parts.optional_projection("shared_expert_gate")
        if gate is not None and gate.outputs != 1:
            raise Unknown
        branches.append((replace(_mlp(shared, Parts(shared)), module=None, output_gate=gate),))
    parts.finish()
    return Sum(module=module, branches=tuple(branches))


def _linear(projection: Projection | None) -> Chain:
    return () if projection is None else (Linear(projection=projection),)


def _router(module: Any, owner: Parts, count: int) -> Router:
    parts = Parts(module)
    top_k = getattr(module, "top_k", None) or module.config.top_k_experts
    logits: Chain
    if "weight" in parts.left:
        last = Projection(Matrix(parts.take("weight")), parts.optional("bias"))
        logits = _linear(last)
    else:
        last = parts.projection("proj")
        scale = Scale(weight=parts.take("scale"), factor=last.inputs**-0.5)
        logits = norm(parts.take("norm"), last.inputs), scale, Linear(projection=last)
    if (statics := parts.optional("moe_statics")) is not None:
        bias, sigmoid = Parts(statics).take(*_CHOICE_BIASES), False
    else:
        bias = parts.optional(*_CHOICE_BIASES)
        bias = owner.optional(*_CHOICE_BIASES) if bias is None else bias
        sigmoid = bias is not None or hasattr(module, "use_expert_bias")
    method = getattr(module, "topk_method", None)  # the routers that name one weigh by their raw softmax
    groups = 1 if method == "greedy" else getattr(module, "num_group", None) or 1
    top_groups = module.topk_group if groups > 1 else 1
    factors = parts.optional("per_expert_scale")
    parts.finish()
    if last.outputs != count or count % groups or not 0 < top_k <= top_groups * (count // groups) <= count:
        raise Unknown
    if any(vector is not None and vector.numel() != count for vector in (bias, factors)):
        raise Unknown
    return Router(
        logits=logits,
        top_k=top_k,
        sigmoid=sigmoid,
        choice_bias=bias,
        groups=groups,
        top_groups=top_groups,
        group_rank=2 if sigmoid else 1,
        renormalise=bool(getattr(module, "norm_topk_prob", method is None)),
        epsilon=1e-6 if hasattr(module, "use_expert_bias") else 1e-20,
        factor=getattr(module, "routed_scaling_factor", 1.0),
        expert_factors=factors,
    )
