"""The layers of transformers' cache, for a runner that writes into them. Like `internals`, it follows that library."""

from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer

from pagemoe.checkpoint import internals

# In any other kind of layer, the mask hides more from a token than a window does.
_LAYER_TYPES = {"full_attention", "sliding_attention", "linear_attention", "conv", "moe", "mlp"}


def windows_of(model: PreTrainedModel) -> list[int | None] | None:
    """How many positions each layer attends to, or None if that does not say all that a token sees."""
    if not set(getattr(model.config.get_text_config(), "layer_types", None) or ()) <= _LAYER_TYPES:
        return None
    return [window_of(layer) for layer in internals.new_cache(model).layers]


def window_of(layer: Any) -> int | None:
    return getattr(layer, "sliding_window", None)


def layers_of(cache: Any) -> list[Any] | None:
    """Of a cache that grows in host memory, and is not recording its past so that it can be rolled back."""
    if type(cache) is not DynamicCache or cache.offloading:
        return None
    return None if any(getattr(layer, "record_past", False) for layer in cache.layers) else cache.layers


def holds_keys(layer: Any) -> bool:
    return type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) and layer.is_initialized and layer.keys.dim() == 4


def set_keys(layer: Any, keys: Tensor, values: Tensor, added: int) -> None:
    layer.keys, layer.values = keys, values
    if type(layer) is DynamicSlidingWindowLayer:
        layer.cumulative_length += added


def recurrent_states(layer: Any) -> tuple[Tensor, Tensor | None] | None:
    """The convolution's last inputs and any recurrent state, of a layer that has begun and keeps just those."""
    if type(layer) is not LinearAttentionLayer or len(layer.conv_states) != 1 or not layer.has_previous_state[0]:
        return None
    return layer.conv_states[0], layer.recurrent_states[0]


def count_token(layer: Any) -> None:
    """Tell a recurrent layer that its state has taken in one more."""
    if hasattr(layer, "increase_count"):
        layer.increase_count(0)
