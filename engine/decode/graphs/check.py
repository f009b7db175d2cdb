"""Holding the graphs to transformers' own modules, on made-up tokens, before any real cache meets them."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pagemoe.checkpoint import cache_layers, internals
from pagemoe.decode.blocks import Chain, Decoder
from pagemoe.decode.check import Outputs, Runner
from pagemoe.decode.graphs.device import Device
from pagemoe.decode.graphs.lowering import Lowering, Site, accepts
from pagemoe.decode.probe import PLAIN_TOKENS, stand_in_rows
from pagemoe.decode.state import Bindings, Sequences
from pagemoe.experts.module import experts_in
from pagemoe.experts.pager import ExpertPager
from pagemoe.memory.needs import GRAPH_CHECK_TOKENS
from pagemoe.models.paged import PagedModel
from pagemoe.torch_internals import unhooked_copy

# Of the norm of each result. The plain path rounds to the model's dtype after every operation, and the kernels do not.
TOLERANCES = {torch.float32: 4e-3, torch.float16: 2e-2, torch.bfloat16: 8e-2}
_MOST_PADDING = 5
_LEAST_AGREED = 0.5  # share of choices. The check of look-alikes has held each router to its rule in fp32


class Mismatch(Exception):
    pass


def runner_on(device: Device, top_k: int) -> Runner:
    """For the check of look-alikes, which runs each block once and in fp32."""

    def run(decoder: Decoder, blocks: Chain, x: Tensor, sequences: Sequences) -> Outputs:
        lowering, n = Lowering(decoder, device, x, top_k, sequences.cache, stand_in_rows), len(x)
        program = lowering.program
        program.keep(given := program.kept(x.shape[1], x.dtype))[:n] = x
        y = lowering.chain(blocks, given)
        output = lowering.finish(y) if blocks[-1] is decoder.head[-1] else program.keep(lowering.solid(y))
        bindings = Bindings(lowering.keeps)
        with device.current():
            lowering.load(bindings.table([sequences], 1), [sequences])
            for segment in range(len(program)):
                device.run(partial(program.queue, segment, n))
        bindings.advance([sequences])
        return lambda block: lowering.outputs[block][:n], output[:n]

    return Runner(accepts, run)


class MadeUp(NamedTuple):
    """Random tokens that continue a cache of others, some of them padding."""

    ids: Tensor
    mask: Tensor
    sequences: Sequences


@torch.no_grad()
def made_up(model: PagedModel, n: int, seed: int) -> MadeUp:
    """The cache comes from a copy of the model with no experts, so that no page is read."""
    generator, shell = torch.Generator().manual_seed(seed), unhooked_copy(model)
    for experts in experts_in(shell):
        vars(experts)["forward"] = lambda hidden, *_, **__: hidden
    vocabulary = min(model.config.get_text_config().vocab_size, PLAIN_TOKENS)
    ids = torch.randint(vocabulary, (n, GRAPH_CHECK_TOKENS + 1), generator=generator, device="cpu").to(model.device)
    padding = [1 + row % _MOST_PADDING for row in range(n)]
    mask = (torch.arange(GRAPH_CHECK_TOKENS + 1, device="cpu") >= torch.tensor(padding, device="cpu")[:, None]).to(
        model.device
    )
    cache = internals.cache_in(_through_modules(shell, ids[:, :-1], mask[:, :-1], None))
    return MadeUp(ids[:, -1], mask, Sequences(cache, [GRAPH_CHECK_TOKENS - hidden for hidden in padding], padding))


def _through_modules(model: PagedModel, ids: Tensor, mask: Tensor, cache: Any) -> Any:
    positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
    given = {"input_ids": ids, "attention_mask": mask, "position_ids": positions, **internals.cache_keyword(cache)}
    options = {"use_cache": True, "output_router_logits": False, "return_dict": True, "logits_to_keep": 1}
    with internals.quiet():
        return type(model).forward.__wrapped__(model, **given, **options)


class Probe:
    """Make it before the graph meets these tokens."""

    def __init__(self, model: PagedModel, decoder: Decoder, lowering: Lowering, tokens: MadeUp) -> None:
        self._model, self._decoder, self._lowering, self._tokens = model, decoder, lowering, tokens
        self._cache, self._n = copy.deepcopy(tokens.sequences.cache), len(tokens.ids)
        self._agreed: list[Tensor] = []  # whether the modules made each of the graph's choices too

    def compare(self, choices: np.ndarray, residuals: Sequence[Tensor], logits: Tensor) -> None:
        """Raises `Mismatch` unless the step that has just run on the tokens agrees with the modules.

        Rounding may break a near tie between experts either way, which would change everything after it. So the
        modules are given the graph's routing. A trained model also magnifies rounding from layer to layer, so each
        layer is given the graph's input, and judged on what it adds.
        """
        model, tokens, n = self._model, self._tokens, self._n
        entering = [residual[:n, None] for residual in residuals]
        modules: list[Any] = [block.module for block in (*self._decoder.layers, self._decoder.head[0])]
        with ExitStack() as hooks:
            for site, chosen in zip(self._lowering.sites, choices.reshape(len(choices), n, -1), strict=True):
                index = torch.tensor(chosen.tolist(), device=model.device)
                hooks.enter_context(site.paged.register_forward_pre_hook(partial(self._steer, site, index)))
            for module, before, found in zip(modules, [0 * entering[0], *entering], entering, strict=False):
                hooks.enter_context(module.register_forward_pre_hook(partial(self._restart, before, found)))
            plain = _through_modules(model, tokens.ids[:, None], tokens.mask, self._cache).logits[:, 0]
        if float(torch.cat(self._agreed).float().mean()) < _LEAST_AGREED:
            raise Mismatch("its choices of experts differ from the plain path's")
        for own, theirs in zip(tokens.sequences.cache.layers, self._cache.layers, strict=True):
            newest = (..., -1, slice(None)) if cache_layers.holds_keys(own) else ...
            for found, expected in zip(*map(cache_layers.states_of, (own, theirs)), strict=True):
                self._agree("cached states", found[newest], expected[newest])
        self._agree("logits", logits[:n], plain)

    def _restart(self, before: Tensor, found: Tensor, _: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        plain, *rest = inputs
        # The modules round the whole residual three times, and it may dwarf what a layer adds to it.
        rounding = torch.finfo(plain.dtype).eps * float(torch.maximum(found.abs(), before.abs()).float().norm())
        self._agree("layers' outputs", found.float() - before, plain.float() - before, floor=rounding)
        return found.to(plain.dtype, copy=True), *rest

    def _steer(self, site: Site, index: Tensor, _: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        hidden, own_index, own = inputs
        weights, same = (
            self._lowering.program.keep(site.weights)[: self._n],
            index[..., None] == own_index.view(self._n, 1, -1),
        )
        self._agreed.append(same.any(2).flatten())
        whole = same.any(2).all(1, keepdim=True)  # another choice changes the weights of the rest too
        self._agree("routing weights", weights * whole, (same * own.view(self._n, 1, -1)).sum(2) * whole, slack=2)
        return hidden, index.view(own_index.shape), weights.to(own.dtype).view(own.shape)

    def _agree(self, name: str, found: Tensor, expected: Tensor, slack: int = 1, floor: float = 0.0) -> None:
        expected = expected.float()
        error, size = float((found.float() - expected).norm()), float(expected.norm())
        if not error <= slack * TOLERANCES[self._model.dtype] * size + floor < math.inf:
            raise Mismatch(f"its {name} differ from the plain path's by {error:.3g} in {size:.3g}")


@contextmanager
def unrecorded(pager: ExpertPager) -> Iterator[None]:
    """Keep made-up tokens out of traces, hit rates and the record of hot experts."""
    names = "hits", "misses", "prefetched", "prefetch_hits"
    before = [(pool.counters, {n: getattr(pool.counters, n) for n in names}) for pool in pager.cache.pools.values()]
    uses = [(layer, list(layer.uses)) for layer in pager.layers.values()]
    try:
        with pager.stepping(observer=None):
            yield
    finally:
        for counters, values in before:
            vars(counters).update(values)
        for layer, counts in uses:
            layer.uses[:] = counts
