"""Measuring a model's trunk for the memory plan. It works on the meta device, before anything is loaded.

What a layer keeps, and what its attention or recurrence takes while it runs, are found by running one layer of each
kind there. So they are right for a family that nobody has described, and for each release of transformers.
"""

import copy
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig, PreTrainedModel

from pagemoe.checkpoint import cache_layers, internals
from pagemoe.checkpoint.stored import StoredLayer
from pagemoe.kernels.precision import needs_widening
from pagemoe.memory.needs import NARROW_BLOCK, LayerState, Mixing, Trunk
from pagemoe.models.attention import attend_in_blocks
from pagemoe.models.shells import Stack

_TOP_K_FIELDS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
_TOKENS = NARROW_BLOCK  # in each trial pass: enough to attend in blocks, and to fill a scan's chunks
_Needs = tuple[tuple[LayerState, ...], Mixing, int]
_known: dict[object, _Needs] = {}


def measure_trunk(model: PreTrainedModel, layers: list[StoredLayer], device: torch.device) -> Trunk:
    """`model` must already be without its experts. Where `score_heads` is 0, it can `attend_in_blocks`."""
    config, embedding = model.config.get_text_config(), model.get_input_embeddings().weight
    head = model.get_output_embeddings()
    heads, hidden = _first(config, "num_attention_heads") or 1, embedding.shape[1]
    depth = _first(config, "num_hidden_layers") or len(layers)
    widths = [m.out_features for m in model.modules() if isinstance(m, nn.Linear) and m is not head]
    # One expert may be given every token.
    inners = [max(spec.shape) for layer in layers for spec in layer.pages.layout.specs.values()]
    trunk = Trunk(
        nbytes=sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())),
        layers=depth,
        hidden=hidden,
        widest=max(widths + inners),
        vocabulary=getattr(model.get_input_embeddings(), "num_embeddings", len(embedding)),
        top_k=_first(config, *_TOP_K_FIELDS) or 8,
        itemsize=embedding.dtype.itemsize,
        states=(LayerState(per_token=_cached_values(config, heads, hidden) * embedding.dtype.itemsize),) * depth,
        score_heads=heads,
        tied=getattr(head, "weight", None) is embedding,
    )
    for in_blocks in (True, False):
        try:
            states, mixing, dense = _tried(model, in_blocks=in_blocks)
        except Exception:  # the family's code reads a tensor's values, or works on the mask itself
            continue
        trunk = replace(trunk, states=states, mixing=mixing, score_heads=0 if in_blocks else heads)
        if device.type != "cpu":
            return trunk
        widened = needs_widening(embedding.dtype, device)
        inner = max(inners, default=0)
        routed = (4 if widened else trunk.itemsize) * ((trunk.top_k + 2) * hidden + 3 * inner) + 4 * hidden
        return replace(trunk, feed_forward=max(routed, dense), mixing=mixing.widened() if widened else mixing)
    return trunk


def _tried(model: PreTrainedModel, *, in_blocks: bool) -> _Needs:
    """Meta tensors are slow, and a process often builds one model several times."""
    code = tuple(type(module).forward for module in model.modules())
    tensors = tuple((tensor.shape, tensor.dtype) for tensor in model.parameters())
    settings = repr(model.config.to_dict() | {"_name_or_path": ""})
    key = settings, internals.attention_of(model), code, tensors, in_blocks
    if key not in _known:
        _known[key] = _try_out(model, in_blocks=in_blocks)
    return _known[key]


def _try_out(model: PreTrainedModel, *, in_blocks: bool) -> _Needs:
    """Each layer's state, the needs of the mixers, and the most bytes a token that the rest of a layer takes."""
    stack = Stack.of(model)
    sample, configs = stack.sample(model), dict[int, Any]()
    for module in sample.modules():
        if isinstance(config := vars(module).get("config"), PreTrainedConfig):
            module.config = copy.deepcopy(config, configs)
    if in_blocks and not attend_in_blocks(sample, on_trial=True):
        raise NotImplementedError
    meter, cache, firsts = _Meter(), internals.new_cache(sample), stack.first_alike(model)
    for place, layer in enumerate(stack.layers(sample)):
        for name, index in stack.mixers[place].items():
            meter.watch(layer.get_submodule(name), index)
        for name, child in layer.named_children():
            if name not in stack.mixers[place]:
                meter.watch(child, None)
    passes = []
    for start in (0, _TOKENS):
        ids = torch.arange(start, start + _TOKENS, device="meta")[None]
        with torch.inference_mode(False), torch.no_grad(), internals.quiet(), meter:
            sample.base_model(input_ids=ids, position_ids=ids, use_cache=True, **internals.cache_keyword(cache))
        passes.append((meter.take(), [cache_layers.bytes_of(layer) for layer in cache.layers]))
    (first, before), (second, after) = passes
    states = [_state(*sizes) for sizes in zip(cache.layers, before, after, strict=True)]
    for place, alike in enumerate(firsts):
        pairs = zip(stack.mixers[place].values(), stack.mixers[alike].values(), strict=True)
        for index, known in pairs if stack.mixers[place] else [(place, alike)]:
            if index < len(states):
                states[index] = states[known]
    scans = [index for index in first if index is not None and index < len(states) and states[index].is_recurrent]
    attending = [index for index in first if index is not None and index not in scans]
    growing = [index for index in attending if index >= len(states) or not states[index].window]
    growths = [(second[index][0] - first[index][0]) // _TOKENS for index in growing]
    mixing = Mixing(
        attention=max((first[index][0] for index in attending), default=0) // _TOKENS,
        context=max([*growths, *(state.per_token for state in states)]),
        scan=max((first[index][0] for index in scans), default=0) // _TOKENS,
        recorded=max((first[index][1] for index in (*attending, *scans)), default=0) // _TOKENS,
    )
    return tuple(states), mixing, first[None][0] // _TOKENS


def _state(layer: Any, before: int, after: int) -> LayerState:
    if (window := cache_layers.window_of(layer)) and cache_layers.is_plain_window(layer):
        rows = layer.keys.shape[-2] if after else 1
        return LayerState(per_token=after // rows, window=window - 1)  # the next token will be the window's last
    growth, fixed = (after - before) // _TOKENS, max(0, 2 * before - after)
    return LayerState(per_token=growth, fixed=fixed, is_recurrent=fixed > 0 and cache_layers.keeps_no_keys(layer))


class _Meter(TorchFunctionMode):
    """Counts the bytes of the tensors that some modules make: the most that are alive at once, and all of them."""

    def __init__(self) -> None:
        super().__init__()
        self._found: dict[int | None, tuple[int, int]] = {}
        self._sizes: dict[int, int] = {}
        self._alive = self._start = self._peak = self._made = 0

    def watch(self, module: nn.Module, key: int | None) -> None:
        module.register_forward_pre_hook(self._begin)
        module.register_forward_hook(partial(self._end, key))

    def take(self) -> dict[int | None, tuple[int, int]]:
        found, self._found = self._found, {}
        return found

    def _begin(self, *_: Any) -> None:
        self._start, self._peak, self._made = self._alive, self._alive, 0

    def _end(self, key: int | None, *_: Any) -> None:
        self._found[key] = max(self._found.get(key, (0, 0)), (self._peak - self._start, self._made))

    def _freed(self, identity: int) -> None:
        self._alive -= self._sizes.pop(identity)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor) and not any(result is given for given in args):
            storage = result.untyped_storage()
            is_view = any(isinstance(given, Tensor) and given.untyped_storage() is storage for given in args)
            if not is_view and id(storage) not in self._sizes:
                self._sizes[id(storage)] = size = storage.nbytes()
                weakref.finalize(storage, self._freed, id(storage))
                self._alive, self._made = self._alive + size, self._made + size
                self._peak = max(self._peak, self._alive)
        return result


def _cached_values(config: PreTrainedConfig, heads: int, hidden: int) -> int:
    """Per token and layer, for a model that cannot be tried out. No kind of attention keeps more."""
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
