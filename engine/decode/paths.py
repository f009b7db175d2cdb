"""Which way a model decodes, and why. It needs neither Triton nor a GPU to say."""

import importlib.util
from typing import NamedTuple

from pagemoe.decode.structure import FAMILIES, has_known_layers, structure_of, watch
from pagemoe.experts.maths import swiglu
from pagemoe.experts.module import experts_in
from pagemoe.experts.pager import ExpertPager
from pagemoe.kernels.backends import turned_off
from pagemoe.kernels.matrix import KINDS
from pagemoe.models.paged import PagedModel
from pagemoe.quant.codes import OTHER

MOST_SEQUENCES = 16
_HEAD_SIZES = (16, 32, 64, 128)


class Path(NamedTuple):
    name: str
    words: str


def path_of(model: PagedModel) -> Path:
    """For a single sequence, under the present plan."""
    if not model.graph_decoding.applies_to(model):
        with model.pager.cache.in_use():
            fused = model.fused_decoding.enabled and structure_of(model) is not None
        return Path("fused", "in fused CPU kernels") if fused else Path("modules", "in transformers' modules")
    if reason := model.graph_decoding.failure or obstacle(model):
        return Path("modules", f"in transformers' modules, without CUDA graphs, because {reason}")
    if reason := why_piecewise(model.pager, 1):
        return Path("layer-graphs", f"as CUDA graphs between routing decisions, because {reason}")
    return Path("graph", "as one CUDA graph a step")


def obstacle(model: PagedModel) -> str | None:
    """Why no graph can compute this model, if none can."""
    config, layers = model.config, list(model.pager.layers.values())
    if config.model_type not in FAMILIES:
        return f"they serve only {', '.join(FAMILIES)}"
    if not has_known_layers(config):
        return "the config asks for a sliding window, clipping or extra outputs"
    if not importlib.util.find_spec("triton"):
        return "Triton is not installed"
    if turned_off():
        return "PAGEMOE_TRITON is 0"
    if watch(model) is None:
        return "the model has been given hooks or modules that a graph would skip"
    if model.pager.is_wrapped or any(layer.is_reference for layer in layers):
        return "experts run remotely, on several ranks or with the reference dispatch"
    if any(layer.maths.lora_scale for layer in layers):
        return "the experts have adapters; `pagemoe build --out` merges them"
    if [len(experts_in(layer)) for layer in model.model.layers] != [1] * len(layers):
        return "some layers have no experts"
    if any(format and format.code == OTHER for layer in layers for format in layer.maths.formats):
        return "its experts' format has no GPU kernel"
    if any(layer.maths.activation is not swiglu for layer in layers):
        return "the experts are not SwiGLU"
    if model.dtype not in KINDS:
        return f"the dtype is {model.dtype}"
    if model.model.layers[0].self_attn.head_dim not in _HEAD_SIZES:
        return f"the head size is none of {_HEAD_SIZES}"
    if "dynamic" in (rope := model.model.rotary_emb.rope_type) or rope == "longrope":
        return "the rotary embedding changes with the length"
    return None


def why_piecewise(pager: ExpertPager, sequences: int) -> str | None:
    """Why the host must take part in paging, if it must."""
    plan = pager.cache.planner.plan
    if plan.slots["weights"] >= pager.cache.experts:
        return None
    if plan.frames.get("weights", 0) < pager.cache.experts:
        return "the experts do not all fit in host memory"
    if pager.cache.weights.host is not None and pager.cache.weights.host.pinned.refused:
        return "host memory could not be pinned"
    if plan.slots["weights"] < most_experts(pager, sequences * pager.cache.planner.trunk.top_k):
        return "there are fewer slots than one layer may need"
    return None


def most_experts(pager: ExpertPager, choices: int) -> int:
    """That this many choices in one layer can name."""
    return min(choices, pager.cache.experts // len(pager.layers))
