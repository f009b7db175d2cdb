"""Measuring a model's trunk for the memory plan. It works on the meta device, before anything is loaded."""

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from pagemoe.checkpoint import internals
from pagemoe.checkpoint.stored import StoredLayer
from pagemoe.memory.needs import Trunk

_TOP_K_FIELDS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")


def measure_trunk(model: PreTrainedModel, layers: list[StoredLayer]) -> Trunk:
    """`model` must already be without its experts."""
    config, embedding = model.config.get_text_config(), model.get_input_embeddings().weight
    head = model.get_output_embeddings()
    heads, hidden = _first(config, "num_attention_heads") or 1, embedding.shape[1]
    depth = _first(config, "num_hidden_layers") or len(layers)
    top_k = _first(config, *_TOP_K_FIELDS) or 8
    widths = [m.out_features for m in model.modules() if isinstance(m, nn.Linear) and m is not head]
    # One expert may be given every token.
    widths += [max(spec.shape) for layer in layers for spec in layer.pages.layout.specs.values()]
    return Trunk(
        nbytes=sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())),
        layers=depth,
        hidden=hidden,
        widest=max(widths),
        vocabulary=getattr(model.get_input_embeddings(), "num_embeddings", len(embedding)),
        top_k=top_k,
        itemsize=embedding.dtype.itemsize,
        cache_per_token=depth * _cached_values(config, heads, hidden) * embedding.dtype.itemsize,
        score_heads=heads if internals.uses_eager_attention(model) else 0,
        tied=getattr(head, "weight", None) is embedding,
    )


def _cached_values(config: PreTrainedConfig, heads: int, hidden: int) -> int:
    """Per token and layer. Too high for layers with a sliding window or a recurrent state."""
    width = _first(config, "qk_head_dim", "head_dim") or hidden // heads
    return (_first(config, "num_key_value_heads") or heads) * (width + (_first(config, "v_head_dim") or width))


def _first(config: PreTrainedConfig, *names: str) -> int:
    """The first of these fields that the config has; the largest value where it differs by layer."""
    for name in names:
        try:
            value = getattr(config, name, None)
        except RuntimeError:  # transformers refuses to give one value for a field that varies
            value = [getattr(layer, name) for layer in config.per_layer_config]
        if value:
            return max(value) if isinstance(value, list | tuple) else value
    return 0
