"""One forward pass for several sequences, each with a cache of its own.

Their new tokens are laid end to end, so each expert is read once. Prompts and single tokens share a pass, and a
sequence joins or leaves without moving any cache. A pass of single tokens goes to the fused CPU kernels or a CUDA
graph instead, if the model suits them.
"""

from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor

from pagemoe.checkpoint import cache_layers, internals
from pagemoe.loader.model import PagedCausalLM
from pagemoe.models.prefill import Segment, caching, inputs_of


class ModelRunner:
    def __init__(self, model: PagedCausalLM) -> None:
        self._model = model

    @property
    def shared(self) -> bool:
        """Whether a pass can take more than one segment."""
        return self._model.prefill.shares

    def run(self, segments: list[Segment], pause: Callable[[], None] | None = None) -> Tensor:
        """The logits after each segment: `[segments, vocabulary]`. It fills in caches that are None, and snapshots.

        `pause` is called within each layer and between them, and may run passes of its own.
        """
        logits = self._logits(segments, pause)
        for segment in segments:
            _complete_snapshots(segment)
        return logits

    def _logits(self, segments: list[Segment], pause: Callable[[], None] | None) -> Tensor:
        model = self._model
        if len(segments) > 1 and all(len(s.tokens) == 1 and s.cache is not None for s in segments):
            model.pager.cache.planner.keep_to_budget()
            tokens, caches = [s.tokens[0] for s in segments], [s.cache for s in segments]
            if (logits := model.decoder_of_tokens.forward_many(model, tokens, caches)) is not None:
                return logits
        inputs = inputs_of(segments, model.device) | {"output_router_logits": False, "return_dict": True}
        for segment in segments if len(segments) > 1 or len(segments[0].tokens) > 1 else ():
            if segment.cache is not None:
                model.decoder_of_tokens.release(segment.cache)
        if len(segments) == 1:  # with no shell it is the model's own call, and so the fused kernels where they apply
            (segment,) = segments
            within = any(length < segment.end for length in segment.snapshots)
            shell = model.prefill.in_segments(model, segments, pause) if pause or within else None
            output = model(**inputs, **caching(segments), logits_to_keep=1, shell=shell)
            segment.cache = internals.cache_in(output)
            return output.logits[:, -1]
        for segment in segments:
            segment.cache = internals.new_cache(model) if segment.cache is None else segment.cache
        lasts = torch.tensor([*accumulate(len(segment.tokens) for segment in segments)], device=model.device) - 1
        shell = model.prefill.in_segments(model, segments, pause)
        return model(**inputs, **caching(segments), logits_to_keep=lasts, shell=shell).logits[0]


def _complete_snapshots(segment: Segment) -> None:
    """One at the segment's end can be taken now. An earlier one is of no use if the pass left a layer out of it."""
    for length, snapshot in list(segment.snapshots.items()):
        missing = cache_layers.uncuttable(segment.cache, snapshot)
        if not cache_layers.grows_by_itself(segment.cache) or (missing and length < segment.end):
            del segment.snapshots[length]
        else:
            snapshot |= missing
