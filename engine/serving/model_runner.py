"""One forward pass for several sequences, each with a KV cache of its own.

Their new tokens are laid end to end, so norms, routers, experts and the head see one batch, and each expert is
read once. Only the modules that mix tokens (attention, or a recurrent layer) run once for each sequence. Nothing
is padded, prompts and single tokens share a pass, and a sequence joins or leaves without moving any cache.
A pass of single tokens goes to the fused CPU kernel or a CUDA graph instead, if the model suits it.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from pagemoe.checkpoint import internals
from pagemoe.loader.model import PagedCausalLM

# A layer may mix tokens in places that cannot be seen from outside, so families are admitted by name, and each is
# tested against its stock forward. The sequences of any other model take turns.
FAMILIES = (
    "deepseek_v3",
    "glm4_moe",
    "gpt_oss",
    "granitemoe",
    "mixtral",
    "nemotron_h",
    "olmoe",
    "qwen2_moe",
    "qwen3_moe",
    "qwen3_next",
)
_LENGTH_DEPENDENT_ROPES = ("dynamic", "longrope")  # these would follow the longest sequence in the pass
_Part = tuple[slice, Cache | None]  # a sequence's place among the pass's tokens, and its cache


@dataclass
class Segment:
    """Tokens that continue a cache. A pass fills in `cache` if it is None."""

    tokens: list[int]
    start: int
    cache: Cache | None


class ModelRunner:
    def __init__(self, model: PagedCausalLM) -> None:
        self._model = model
        self._cache_name = internals.cache_argument(inspect.signature(model.forward).parameters)
        rope = getattr(getattr(model.base_model, "rotary_emb", None), "rope_type", None)
        self.shared = model.config.model_type in FAMILIES and rope not in _LENGTH_DEPENDENT_ROPES
        layers = model.base_model.layers if self.shared else ()
        self._mixers = [module for layer in layers for module in layer.children() if _takes_cache(module)]

    def run(self, segments: list[Segment]) -> Tensor:
        """The logits after each segment: `[segments, vocabulary]`. More than one segment needs `shared`."""
        if len(segments) > 1 and all(len(s.tokens) == 1 and s.cache is not None for s in segments):
            tokens, caches = [s.tokens[0] for s in segments], [s.cache for s in segments]
            if (logits := self._model.decoder_of_tokens.forward_many(self._model, tokens, caches)) is not None:
                return logits
        row = partial(torch.tensor, device=self._model.device)
        inputs: dict[str, Any] = {
            "input_ids": row([[token for segment in segments for token in segment.tokens]]),
            "position_ids": row([[s.start + i for s in segments for i in range(len(s.tokens))]]),
            "output_router_logits": False,
            "return_dict": True,
        }
        for segment in segments if inputs["input_ids"].numel() > 1 else ():
            if segment.cache is not None:
                self._model.fused_decoding.release(segment.cache)
        if len(segments) == 1:  # the model's own call, and so the fused kernel where that applies
            output = self._model(**inputs, **{self._cache_name: segments[0].cache}, use_cache=True, logits_to_keep=1)
            segments[0].cache = internals.cache_in(output)
            return output.logits[:, -1]
        for segment in segments:
            segment.cache = internals.new_cache(self._model) if segment.cache is None else segment.cache
        ends = list(accumulate(len(segment.tokens) for segment in segments))
        parts = [(slice(end - len(s.tokens), end), s.cache) for s, end in zip(segments, ends, strict=True)]
        with self._mixing_apart(parts):
            return self._model(**inputs, use_cache=False, logits_to_keep=row(ends) - 1).logits[0]

    @contextmanager
    def _mixing_apart(self, parts: list[_Part]) -> Iterator[None]:
        try:
            for mixer in self._mixers:
                mixer.forward = partial(_mix_each, mixer.forward, mixer.layer_idx, parts)
            yield
        finally:
            for mixer in self._mixers:
                vars(mixer).pop("forward", None)


def _takes_cache(module: nn.Module) -> bool:
    names = inspect.signature(module.forward).parameters
    return internals.cache_argument(names) in names


def _mix_each(
    forward: Callable[..., Any], layer: int, parts: list[_Part], hidden_states: Tensor, **arguments: Any
) -> Any:
    outputs, name = [], internals.cache_argument(arguments)
    for part, cache in parts:
        hidden = hidden_states[:, part]
        own = {name: cache, "attention_mask": internals.continuation_mask(cache, layer, hidden)}
        own |= {key: _cut(arguments[key], part) for key in ("position_ids", "position_embeddings") if key in arguments}
        outputs.append(forward(hidden, **arguments | own))
    if isinstance(outputs[0], Tensor):
        return torch.cat(outputs, dim=1)
    return torch.cat([output[0] for output in outputs], dim=1), None  # and no attention weights


def _cut(value: Any, part: slice) -> Any:
    if isinstance(value, tuple):
        return tuple(_cut(item, part) for item in value)
    return None if value is None else value[:, part]
