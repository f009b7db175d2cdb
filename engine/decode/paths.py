"""Which way a model decodes, and why. It needs neither Triton nor a GPU to say."""

import importlib.util
from typing import NamedTuple

from pagemoe.decode import blocks
from pagemoe.decode.watch import watch
from pagemoe.experts.maths import swiglu
from pagemoe.experts.module import experts_in
from pagemoe.experts.pager import ExpertPager
from pagemoe.kernels.backends import turned_off
from pagemoe.kernels.matrix import KINDS
from pagemoe.models.paged import PagedModel
from pagemoe.quant.codes import OTHER

MOST_SEQUENCES = 16
# The graphs know one layer: RMSNorm, rotary grouped-query attention, RMSNorm, a softmax router and SwiGLU experts.
GRAPH_FAMILIES = ("granitemoe", "mixtral", "olmoe", "qwen3_moe")
_NOT_IN_GRAPHS = ("sliding_window", "clip_qkv", "output_hidden_states", "output_attentions")
_BLOCK_NAMES: dict[type, str] = {
    blocks.Norm: "norms",
    blocks.Attention: "attention",
    blocks.LatentAttention: "latent attention",
    blocks.DeltaNet: "gated delta net",
    blocks.Mamba2: "Mamba-2",
    blocks.ShortConvolution: "short convolution",
    blocks.Mlp: "MLP",
    blocks.Experts: "router and experts",
}
_HEAD_SIZES = (16, 32, 64, 128)


class Path(NamedTuple):
    name: str
    words: str
    fast: tuple[str, ...] = ()  # on a CPU, the kinds of block that its kernels run
    stock: tuple[str, ...] = ()  # and the classes of the modules that they call


def path_of(model: PagedModel) -> Path:
    """For a single sequence, under the present plan."""
    if not model.graph_decoding.applies_to(model):
        return _on_cpu(model.fused_decoding.decoder_of(model))
    if reason := model.graph_decoding.failure or obstacle(model):
        return Path("modules", f"in transformers' modules, without CUDA graphs, because {reason}")
    if reason := why_piecewise(model.pager, 1):
        return Path("layer-graphs", f"as CUDA graphs between routing decisions, because {reason}")
    return Path("graph", "as one CUDA graph a step")


def _on_cpu(decoder: blocks.Decoder | None) -> Path:
    if decoder is None:
        return Path("modules", "in transformers' modules")
    every = list(decoder.blocks())
    fast = tuple(name for kind, name in _BLOCK_NAMES.items() if any(type(block) is kind for block in every))
    stock = tuple(dict.fromkeys(type(block.module).__name__ for block in every if isinstance(block, blocks.Stock)))
    others = f"Stock modules: {', '.join(stock)}" if stock else "No block is left to a stock module"
    return Path("fused", f"in fused CPU kernels. Fast blocks: {', '.join(fast)}. {others}", fast, stock)


def obstacle(model: PagedModel) -> str | None:
    """Why no graph can compute this model, if none can."""
    config, layers = model.config, list(model.pager.layers.values())
    if config.model_type not in GRAPH_FAMILIES:
        return f"they serve only {', '.join(GRAPH_FAMILIES)}"
    if any(getattr(config, name, None) for name in _NOT_IN_GRAPHS):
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
