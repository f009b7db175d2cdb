"""A model's experts without its trunk, planned and loaded for serving."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from pagemoe.checkpoint.writing import Progress
from pagemoe.experts.pager import ExpertPager
from pagemoe.loader.build import ModelLoader
from pagemoe.memory.needs import LayerState, Mixing, Workload
from pagemoe.memory.plan import halvings
from pagemoe.models.restore import restore_experts
from pagemoe.pager.errors import PagemoeError
from pagemoe.remote.fingerprint import describe, fingerprints
from pagemoe.remote.settings import DEFAULT_CALL_TOKENS
from pagemoe.remote.wire import MAX_HEADER_BYTES, MAX_MESSAGE_BYTES, Offer
from pagemoe.units import format_size

QUEUED_MESSAGES = 2  # the queue holds the bytes of this many of the largest messages
_COPIES = 3  # of a queued message: gRPC's, its tensors, and the reply


@dataclass(frozen=True)
class Hosted:
    pager: ExpertPager
    offer: Offer
    max_message: int


def host(
    source: str | os.PathLike[str],
    layers: range | None = None,
    phase: Callable[[str], Progress | None] = lambda _: None,
    **options: Any,
) -> Hosted:
    """`options` are those of `build_paged`. Here `max_context` is the most tokens in one call."""
    loader = ModelLoader(source, trainable=None, **options)
    pager, planner = loader.pager, loader.pager.cache.planner
    if layers is not None:
        if layers[-1] >= planner.trunk.layers or not any(layer in layers for layer in pager.layers):
            raise PagemoeError(f"--layers must name layers with experts: {min(pager.layers)} to {max(pager.layers)}")
        pager.cache.leave_out(layer for layer in pager.layers if layer not in layers)
    tokens, served = planner.max_context or DEFAULT_CALL_TOKENS, pager.local_layers()
    # The largest message is a backward call: two rows of at least fp32 for each token, and its routing.
    per_token = 2 * max(4, loader.dtype.itemsize) * served[0].input_size + 16 * planner.trunk.top_k
    max_message = tokens * per_token + MAX_HEADER_BYTES
    if max_message > MAX_MESSAGE_BYTES:
        most = (MAX_MESSAGE_BYTES - MAX_HEADER_BYTES) // per_token
        raise PagemoeError(f"a message holds at most {format_size(MAX_MESSAGE_BYTES)}, so --max-context at most {most}")
    _plan(pager, tokens, per_token)
    if loader.source.run is not None:
        restore_experts(loader.source.run, pager)
    offer = Offer(
        layers=fingerprints(served, loader.source, phase("Checking experts")),
        model=describe(loader.source, served[0]),
        max_tokens=tokens,
        top_k=planner.trunk.top_k,
    )
    _warm_up(pager, phase("Loading experts"))
    return Hosted(pager, offer, max_message)


def _plan(pager: ExpertPager, tokens: int, per_token: int) -> None:
    """No trunk is loaded, and there is neither attention nor a head. The queue takes the KV cache's place."""
    planner = pager.cache.planner
    queue = QUEUED_MESSAGES * _COPIES * per_token  # for each token that a call may have
    trunk = replace(planner.trunk, nbytes=MAX_HEADER_BYTES, vocabulary=0, score_heads=0, mixing=Mixing())
    planner.trunk = replace(trunk, states=(LayerState(fixed=queue),))
    smaller = [({"max_context": n}, Workload(tokens=n, context=n, sequences=n)) for n in halvings(tokens, least=64)]
    planner.adopt(Workload(tokens=tokens, context=tokens, sequences=tokens), smaller)


def _warm_up(pager: ExpertPager, progress: Progress | None) -> None:
    """So that the first call waits neither for the compiler nor, if every expert fits, for the disk."""
    layers = pager.local_layers()
    keys = [key for layer in layers for key in layer.keys(range(layer.count))] if pager.cache.holds_everything else []
    with pager.cache.in_use():
        for done in pager.cache.weights.preload(keys):
            if progress:
                progress(done, len(keys))
    hidden, index = torch.zeros(1, layers[0].input_size), torch.zeros(1, 1, dtype=torch.int64)
    with torch.no_grad():
        layers[0].forward(
            pager.step, *(tensor.to(pager.cache.planner.device) for tensor in (hidden, index, torch.ones(1, 1)))
        )
