"""Which way a model decodes, and why. It needs neither Triton nor a GPU to say."""

import importlib.util
from typing import NamedTuple

from pagemoe.decode import blocks
from pagemoe.decode.describe.decoder import describe, text_stack
from pagemoe.decode.watch import watch
from pagemoe.experts.executors.slot_layout import SlotLayout
from pagemoe.experts.pager import ExpertPager
from pagemoe.kernels.backends import turned_off
from pagemoe.kernels.matrix import KINDS
from pagemoe.models.paged import PagedModel
from pagemoe.models.quantised_trunk import QuantisedWeight
from pagemoe.pager.pool import Pool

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


class Path(NamedTuple):
    name: str
    words: str
    fast: tuple[str, ...] = ()  # the kinds of block that its kernels run
    stock: tuple[str, ...] = ()  # and the classes of the modules that they call


def path_of(model: PagedModel) -> Path:
    """For a single sequence, under the present plan."""
    if not model.graph_decoding.applies_to(model):
        if (decoder := model.fused_decoding.decoder_of(model)) is None:
            return Path("modules", "in transformers' modules")
        return _with_blocks("fused", "in fused CPU kernels", decoder)
    if (decoder := model.graph_decoding.decoder_of(model)) is None:
        reason = model.graph_decoding.failure or obstacle(model) or "a block did not pass its check"
        return Path("modules", f"in transformers' modules, without CUDA graphs, because {reason}")
    if cause := why_piecewise(model.pager, 1):
        return _with_blocks("layer-graphs", f"as CUDA graphs between routing decisions, because {cause}", decoder)
    return _with_blocks("graph", "as one CUDA graph a step", decoder)


def _with_blocks(name: str, words: str, decoder: blocks.Decoder) -> Path:
    every = list(decoder.blocks())
    fast = tuple(name for kind, name in _BLOCK_NAMES.items() if any(type(block) is kind for block in every))
    stock = tuple(dict.fromkeys(type(block.module).__name__ for block in every if isinstance(block, blocks.Stock)))
    others = f"Stock modules: {', '.join(stock)}" if stock else "No block is left to a stock module"
    return Path(name, f"{words}. Fast blocks: {', '.join(fast) or 'none'}. {others}", fast, stock)


def obstacle(model: PagedModel) -> str | None:
    """Why no graph can compute this model, if that shows before any kernel runs."""
    layers = list(model.pager.layers.values())
    if not importlib.util.find_spec("triton"):
        return "Triton is not installed"
    if turned_off():
        return "PAGEMOE_TRITON is 0"
    if watch(model) is None:
        return "the model has been given hooks or modules that a graph would skip"
    if model.pager.is_wrapped or any(layer.is_reference for layer in layers):
        return "experts run remotely, on several ranks or with the reference dispatch"
    if model.dtype not in KINDS:
        return f"the dtype is {model.dtype}"
    formats = [format for layer in layers for format in layer.maths.formats if format]
    formats += [module.format for module in model.modules() if isinstance(module, QuantisedWeight)]
    if format := next((format for format in formats if format.gpu_decoder is None), None):
        return f"{format.name} has no GPU kernel"
    if len({(layer.count, bool(layer.maths.lora_scale)) for layer in layers}) > 1:
        return "its layers differ in their number of experts, or in having adapters"
    if any(SlotLayout.of(layer.cache, layer.index, layer.maths).activation is None for layer in layers):
        return "no kernel knows its experts' activation"
    if describe(model) is None:
        return "it is not a plain stack of layers"
    rope = str(getattr(getattr(text_stack(model), "rotary_emb", None), "rope_type", ""))
    return "the rotary embedding changes with the length" if "dynamic" in rope or "longrope" in rope else None


def paged_pools(pager: ExpertPager) -> dict[str, Pool]:
    """Those that a step reads."""
    return {kind: pool for kind in ("weights", "adapters") if (pool := pager.cache.pools[kind]).layers}


def why_piecewise(pager: ExpertPager, sequences: int) -> str | None:
    """Why the host must take part in paging, if it must."""
    plan = pager.cache.planner.plan
    for kind, pool in paged_pools(pager).items():
        if plan.slots[kind] >= pager.cache.experts:
            continue
        if plan.frames.get(kind, 0) < pager.cache.experts:
            return "the experts do not all fit in host memory"
        if pool.host is not None and pool.host.pinned.refused:
            return "host memory could not be pinned"
        if plan.slots[kind] < most_experts(pager, sequences * pager.cache.planner.trunk.top_k):
            return "there are fewer slots than one layer may need"
    return None


def most_experts(pager: ExpertPager, choices: int) -> int:
    """That this many choices in one layer can name."""
    return min(choices, pager.cache.experts // len(pager.layers))
