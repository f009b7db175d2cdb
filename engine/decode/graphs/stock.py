"""A stock module in a form that a graph can capture: over static state, and in two parts if it holds experts."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from pagemoe.checkpoint import cache_layers, internals
from pagemoe.decode.blocks import Stock
from pagemoe.decode.graphs.attention import CacheLayer
from pagemoe.decode.state import Unfit
from pagemoe.decode.stock import call_stock
from pagemoe.kernels.triton import mixers
from pagemoe.models.layer import ModelExperts
from pagemoe.torch_internals import unhooked_copy

_ATTENTION = "pagemoe_graph"


class _Routed(Exception):
    """Ends a call at its experts."""


class CapturedModule:
    """A copy of the module that shares its weights. It keeps nothing itself:

    - Recurrent states are gathered from each sequence's cache before the call, and put back after it.
    - Keys and values pass through its cache, and its attention function appends them and attends with our kernels.
    """

    def __init__(self, block: Stock, layer: CacheLayer | None, sample: Any) -> None:
        """`sample` is a cache that the module has used."""
        assert block.module is not None
        self._block, self._layer, self._module = block, layer, unhooked_copy(block.module)
        self._cache = cache_layers.hollow(sample, layer.keeps.index) if layer else None
        self._table: Tensor | None = None
        pairs = zip(block.module.modules(), self._module.modules(), strict=True)
        found = [(own, copied) for own, copied in pairs if isinstance(own, ModelExperts)]
        if len(found) > 1 or any(own.has_post_norm for own, _ in found):
            raise Unfit(block)
        self.paged: ModelExperts | None = found[0][0] if found else None
        self._experts: Any = found[0][1] if found else None
        if layer and not layer.keeps.is_recurrent:
            for module in self._module.modules():
                vars(module).update({"config": copy.copy(module.config)} if "config" in vars(module) else {})
                vars(module)["captured_attention"] = self._attend
            internals.use_attention(self._module, _ATTENTION, _attend, lambda **_: None)

    def run(self, y: Tensor, x: Tensor, table: Tensor, positions: Tensor, mixed: Tensor | None = None) -> None:
        """`mixed` is what its experts give, if it has any."""
        if self._experts is not None and mixed is not None:
            self._experts.forward = lambda hidden, *_, **__: mixed.to(hidden.dtype).view(hidden.shape)
        y.copy_(self._call(x.to(y.dtype), table, positions, final=True).view(y.shape))

    def route(self, hidden: Tensor, choices: Tensor, weights: Tensor, x: Tensor, *where: Tensor) -> None:
        """Run it as far as its experts, and keep what they would be given. That may be done again."""

        def stop(*args: Tensor, **kwargs: Tensor) -> None:
            for target, given in zip((hidden, choices, weights), (*args, *kwargs.values()), strict=True):
                target.copy_(given.reshape(target.shape))
            raise _Routed

        assert self._experts is not None
        self._experts.forward = stop
        try:
            self._call(x.to(hidden.dtype), *where, final=False)
        except _Routed:
            return
        raise Unfit(self._block)

    def _call(self, x: Tensor, table: Tensor, positions: Tensor, *, final: bool) -> Tensor:
        layer, self._table = self._layer, table
        if layer is None or not layer.keeps.is_recurrent:
            return call_stock(self._module, self._block.angles, x[:, None].clone(), self._cache, positions)
        own = self._cache.layers[layer.keeps.index]  # type: ignore[union-attr]
        states = [torch.empty((len(x), *s.shape), dtype=s.dtype, device=x.device) for s in layer.keeps.specs]
        for part, state in enumerate(states):
            layer.move(state, table, part, back=False)
        cache_layers.lend_states(own, *states)
        try:
            y = call_stock(self._module, self._block.angles, x[:, None].clone(), self._cache, positions)
            for part, state in enumerate(cache_layers.states_of(own) if final else ()):
                layer.move(state.to(states[part].dtype).contiguous(), table, part, back=True)
            return y
        finally:
            cache_layers.lend_states(own)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        layer, table, (n, heads, _, size) = self._layer, self._table, query.shape
        assert layer is not None and table is not None
        for part, (new, spec) in enumerate(zip((key, value), layer.keeps.specs, strict=True)):
            if new.shape != (n, spec.shape[0], 1, spec.shape[1]):  # it has changed what the cache gave it
                raise Unfit(self._block)
            layer.append(new.reshape(n, -1).contiguous(), table, (mixers.KEYS, mixers.VALUES)[part].value)
        queries, scale = query.reshape(n, -1).to(layer.keeps.specs[0].dtype), options.get("scaling") or size**-0.5
        mixed = query.new_empty((n, heads * value.shape[3]))
        layer.attend(mixed, queries.contiguous(), table, scale, sinks=options.get("s_aux"), cap=options.get("softcap"))
        return mixed.view(n, 1, heads, -1)


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
) -> tuple[Tensor, None]:
    return vars(module)["captured_attention"](query, key, value, **options), None
