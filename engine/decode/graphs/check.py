"""Holding a new graph to transformers' own modules, on a made-up batch, before any real cache meets it."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pagemoe.checkpoint import internals
from pagemoe.decode.graphs.caches import GrowingCache
from pagemoe.decode.graphs.segments import Layer, Segments
from pagemoe.experts.pager import ExpertPager
from pagemoe.models.paged import PagedModel

# Of the norm of each result. The plain path rounds to the model's dtype after every operation, and the kernels do not.
TOLERANCES = {torch.float32: 4e-3, torch.float16: 2e-2, torch.bfloat16: 8e-2}
_LENGTH = 37  # more than one block of positions
_MOST_PADDING = 5


class Mismatch(Exception):
    pass


class Probe:
    """Random tokens that continue a random cache, some of it padding."""

    def __init__(self, model: PagedModel, segments: Segments, n: int, seed: int) -> None:
        self._model, self._segments, self._n = model, segments, n
        generator, where = torch.Generator().manual_seed(seed), model.device
        self.ids = torch.randint(model.config.vocab_size, (n, 1), generator=generator, device="cpu").to(where)
        padding = [1 + row % _MOST_PADDING for row in range(n)]
        self._mask = torch.arange(_LENGTH + 1, device=where) >= torch.tensor(padding, device=where)[:, None]
        self.positions = self._mask.sum(1, keepdim=True) - 1
        self._cache, shape = internals.new_cache(model), (2, n, segments.key_heads, _LENGTH, segments.size)
        for number in range(len(segments.layers)):
            keys, values = torch.randn(shape, generator=generator, device="cpu").to(where, model.dtype)
            self._cache.update(keys, values / 4, number)
        growing = GrowingCache(self._cache.layers)
        self.rows, self._written = growing.rows(padding), growing.longer(self._cache.layers)

    def compare(self, choices: np.ndarray) -> None:
        """Raises `Mismatch` unless the step that has just run on this probe agrees with the modules.

        Rounding may break a near tie between experts either way, which would change everything after it. So the
        modules are given the graph's choices, once those are seen to score as well as their own. A trained model also
        magnifies rounding from layer to layer, so each layer is given the graph's input, and judged on what it adds.
        """
        model, segments, n = self._model, self._segments, self._n
        mixed = (segments.rows[:n] * segments.weights[:n, :, None]).sum(1)
        seen: list[Tensor] = []
        with ExitStack() as hooks:
            for layer, chosen in zip(segments.layers, choices.reshape(len(choices), n, -1), strict=True):
                index = torch.tensor(chosen.tolist(), device=model.device)
                hooks.enter_context(layer.experts.register_forward_pre_hook(partial(self._steer, layer, index)))
            for number, module in enumerate([*model.model.layers, model.model.norm]):
                hooks.enter_context(module.register_forward_pre_hook(partial(self._restart, number)))
            hooks.enter_context(segments.layers[-1].experts.register_forward_hook(lambda *call: seen.append(call[2])))
            cache = internals.cache_keyword(self._cache)
            given = {"input_ids": self.ids, "attention_mask": self._mask, "position_ids": self.positions}
            hidden = model.model(**given, **cache, use_cache=True, output_router_logits=False, return_dict=True)[0]
        plain = (tensor for layer in self._cache.layers for tensor in (layer.keys, layer.values))
        for found, expected in zip(self._written, plain, strict=True):
            self._agree("cached keys and values", found[:, :, -1], expected[:, :, -1])
        self._agree("experts' outputs", mixed, seen[0])
        self._agree("logits", segments.logits[:n], model.lm_head(hidden[:, 0]) / getattr(model, "logits_scaling", 1.0))

    def _restart(self, number: int, _: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        (plain, *rest), residuals = inputs, self._segments.residuals[:, : self._n, None]
        found, before = residuals[number], residuals[number - 1] if number else torch.zeros_like(residuals[0])
        # The modules round the whole residual three times, and it may dwarf what a layer adds to it.
        rounding = torch.finfo(plain.dtype).eps * float(torch.maximum(found.abs(), before.abs()).norm())
        self._agree("layers' outputs", found - before, plain.float() - before, floor=rounding)
        return found.to(plain.dtype, copy=True), *rest

    def _steer(self, layer: Layer, index: Tensor, _: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        hidden, _, own = inputs
        shares = layer.scores(hidden).float().softmax(-1)
        weights = shares.gather(1, index)
        if layer.renormalise:
            weights /= shares.topk(index.shape[1]).values.sum(1, keepdim=True)
        # A swap costs the gap between two logits, which is as large as their rounding errors.
        self._agree("routing weights", weights.sort().values, own.sort().values, slack=2)
        return hidden, index, (weights / weights.sum(1, keepdim=True) if layer.renormalise else weights).to(own.dtype)

    def _agree(self, name: str, found: Tensor, expected: Tensor, slack: int = 1, floor: float = 0.0) -> None:
        expected = expected.float()
        error, size = float((found.float() - expected).norm()), float(expected.norm())
        if not error <= slack * TOLERANCES[self._model.dtype] * size + floor < math.inf:
            raise Mismatch(f"its {name} differ from the plain path's by {error:.3g} in {size:.3g}")


@contextmanager
def unrecorded(pager: ExpertPager) -> Iterator[None]:
    """Keep made-up tokens out of traces, hit rates and the record of hot experts."""
    counters = pager.cache.weights.counters
    before = {name: getattr(counters, name) for name in ("hits", "misses", "prefetched", "prefetch_hits")}
    uses = [(layer, list(layer.uses)) for layer in pager.layers.values()]
    try:
        with pager.stepping(observer=None):
            yield
    finally:
        vars(counters).update(before)
        for layer, counts in uses:
            layer.uses[:] = counts
