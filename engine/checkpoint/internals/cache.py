"""transformers' KV cache: its name among arguments, its size, and copies of its first tokens."""

import copy
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.modeling_outputs import MoeCausalLMOutputWithPast


def cache_in(arguments: Mapping[str, Any]) -> Any:
    """The KV cache among a forward pass's keyword arguments, whose name depends on the release."""
    return next((arguments[k] for k in ("cache", "past_key_values") if arguments.get(k) is not None), None)


def cache_length(cache: Any) -> int:
    return 0 if cache is None else int(cache.get_seq_length())


def plain_cache_layers(cache: Any) -> list[Any] | None:
    """The layers of a KV cache that has begun and only ever grows. Each has `keys` and `values`."""
    if type(cache) is not DynamicCache or cache.offloading or not cache.get_seq_length():
        return None
    return cache.layers if all(type(layer) is DynamicLayer and layer.is_initialized for layer in cache.layers) else None


def cache_argument(names: Container[str]) -> str:
    """Which of a module's arguments takes the KV cache."""
    return next((name for name in ("cache", "cache_params") if name in names), "past_key_values")


def new_cache(model: PreTrainedModel) -> Any:
    return DynamicCache(config=model.config)


def grows_by_itself(cache: Any) -> bool:
    """Whether this is the kind of cache that a model makes when it is given none."""
    return cache is None or (type(cache) is DynamicCache and not cache.offloading)


def can_be_cut(layer: Any) -> bool:
    """Whether a cache's layer can stand for any start of its tokens. One that keeps nothing can."""
    return type(layer) is DynamicLayer or not cache_layer_bytes(layer)


def is_plain_window(layer: Any) -> bool:
    return type(layer) is DynamicSlidingWindowLayer and not getattr(layer, "record_past", False)


def window_of(layer: Any) -> int:
    """The tokens that a cache's layer keeps, if that is all it keeps; or 0."""
    return layer.sliding_window - 1 if type(layer) is DynamicSlidingWindowLayer else 0


def keeps_no_keys(layer: Any) -> bool:
    return getattr(layer, "keys", None) is None


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)


def cache_layer_bytes(layer: Any) -> int:
    return sum(tensor.nbytes for tensor in _tensors_in(vars(layer)) if tensor.dim())


def copy_cache_layer(layer: Any) -> Any:
    """It shares no memory, and holds no more than its tensors show."""
    clones = {id(tensor): tensor.clone() for tensor in _tensors_in(vars(layer))}
    return copy.deepcopy(layer, clones)


def uncuttable_layers(cache: Any, known: Container[int] = ()) -> dict[int, Any]:
    """Copies of them by place, but for those that are `known`."""
    return {i: copy_cache_layer(x) for i, x in enumerate(cache.layers) if i not in known and not can_be_cut(x)}


def compact_cache_layer(layer: Any) -> None:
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
            compact_cache_layer(taken[-1])
        return layer.update(keys, values, *args, **kwargs)

    if counts:
        layer.update = update
    try:
        yield taken
    finally:
        vars(layer).pop("update", None)


def cache_prefix(cache: Any, length: int, others: Mapping[int, Any], *, own: bool = False) -> Any:
    """A cache's first tokens, as a new cache. `others` has the layers that cannot be cut, as they were at that length.

    The rest share memory, which is never overwritten, unless `own`.
    """
    prefix = copy.copy(cache)
    prefix.layers = [copy_cache_layer(others[i]) if i in others else copy.copy(x) for i, x in enumerate(cache.layers)]
    for place, layer in enumerate(prefix.layers):
        if type(layer) is DynamicLayer and layer.is_initialized:
            parts = (tensor[..., :length, :] for tensor in (layer.keys, layer.values))
            layer.keys, layer.values = (part.clone() if own else part for part in parts)
        elif place not in others:
            prefix.layers[place] = copy_cache_layer(layer)
    return prefix


def cache_keyword(cache: Any, given: Mapping[str, Any] = {}) -> dict[str, Any]:
    """The KV cache under the name that it has in `given`, or else under this release's name for it."""
    usual = "cache" if "cache" in MoeCausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
    return {next((name for name in ("cache", "past_key_values") if name in given), usual): cache}
