"""What the layers of transformers' cache keep: the plan, the runners and the prefix cache all read it here.

Like `internals`, it follows that library.
"""

import copy
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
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


def states_of(layer: Any) -> list[Tensor]:
    """Its keys and values, or its recurrent states."""
    states = (layer.keys, layer.values) if holds_keys(layer) else recurrent_states(layer) or ()
    return [state for state in states if state is not None]


def hollow(cache: Any, index: int) -> Any:
    """A cache for one layer's module, which holds nothing: keys pass through it, and it is lent recurrent states."""
    shell, layer = copy.copy(cache), copy_of(cache.layers[index])
    if holds_keys(layer):
        layer.keys = layer.values = None
        layer.update = lambda keys, values, *_, **__: (keys, values)
    elif recurrent_states(layer):
        lend_states(layer)
    shell.layers = [layer] * len(cache.layers)
    return shell


def lend_states(layer: Any, convolution: Tensor | None = None, memory: Tensor | None = None) -> None:
    layer.conv_states[0], layer.recurrent_states[0] = convolution, memory


def count_token(layer: Any) -> None:
    """Tell a recurrent layer that its state has taken in one more."""
    if hasattr(layer, "increase_count"):
        layer.increase_count(0)


def grows_by_itself(cache: Any) -> bool:
    """Whether this is the kind of cache that a model makes when it is given none."""
    return cache is None or (type(cache) is DynamicCache and not cache.offloading)


def can_be_cut(layer: Any) -> bool:
    """Whether a cache's layer can stand for any start of its tokens. One that keeps nothing can."""
    return type(layer) is DynamicLayer or not bytes_of(layer)


def is_plain_window(layer: Any) -> bool:
    return type(layer) is DynamicSlidingWindowLayer and not getattr(layer, "record_past", False)


def keeps_no_keys(layer: Any) -> bool:
    return getattr(layer, "keys", None) is None


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)


def bytes_of(layer: Any) -> int:
    return sum(tensor.nbytes for tensor in _tensors_in(vars(layer)) if tensor.dim())


def copy_of(layer: Any) -> Any:
    """It shares no memory, and holds no more than its tensors show."""
    clones = {id(tensor): tensor.clone() for tensor in _tensors_in(vars(layer))}
    return copy.deepcopy(layer, clones)


def uncuttable(cache: Any, known: Container[int] = ()) -> dict[int, Any]:
    """Copies of them by place, but for those that are `known`."""
    return {i: copy_of(x) for i, x in enumerate(cache.layers) if i not in known and not can_be_cut(x)}


def compact(layer: Any) -> None:
    layer.keys, layer.values = layer.keys.clone(), layer.values.clone()


@contextmanager
def window_snapshots(layer: Any, counts: list[int]) -> Iterator[list[Any]]:
    """Gives, once the block has added tokens to a sliding layer, that layer as it was after each count of them."""
    taken: list[Any] = []

    def update(keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        del layer.update
        for count in counts:
            taken.append(copy.copy(layer))
            taken[-1].update(keys[..., :count, :], values[..., :count, :])
            compact(taken[-1])
        return layer.update(keys, values, *args, **kwargs)

    if counts:
        layer.update = update
    try:
        yield taken
    finally:
        vars(layer).pop("update", None)


def prefix_of(cache: Any, length: int, others: Mapping[int, Any], *, own: bool = False) -> Any:
    """A cache's first tokens, as a new cache. `others` has the layers that cannot be cut, as they were at that length.

    The rest share memory, which is never overwritten, unless `own`.
    """
    prefix = copy.copy(cache)
    prefix.layers = [copy_of(others[i]) if i in others else copy.copy(x) for i, x in enumerate(cache.layers)]
    for place, layer in enumerate(prefix.layers):
        if type(layer) is DynamicLayer and layer.is_initialized:
            parts = (tensor[..., :length, :] for tensor in (layer.keys, layer.values))
            layer.keys, layer.values = (part.clone() if own else part for part in parts)
        elif place not in others:
            prefix.layers[place] = copy_of(layer)
    return prefix
