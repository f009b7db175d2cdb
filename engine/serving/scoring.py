"""Log-probabilities of a reply's tokens, and of a prompt's. They are the model's own, before any sampling setting."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pagemoe.loader.model import PagedCausalLM
from pagemoe.models.loss import Head
from pagemoe.pager.errors import PagemoeError

_CHUNK_ELEMENTS = 1 << 21  # logits that exist at once


@dataclass(frozen=True)
class TokenScore:
    token: int
    logprob: float | None  # None for a prompt's first token, which nothing predicts
    top: tuple[tuple[int, float], ...] = ()  # the likeliest tokens, best first


def scores_of(logits: Tensor, tokens: list[int], top: int) -> list[TokenScore]:
    """`logits` is `[tokens, vocabulary]`."""
    logprobs = logits.to(torch.float32).log_softmax(-1).clamp_(min=-9999)  # JSON has no infinity
    own = logprobs[range(len(tokens)), tokens].tolist()
    if any(map(math.isnan, own)):  # one NaN or infinity spoils its whole row
        raise PagemoeError("the model's logits are not finite; try `pagemoe verify`, or another --dtype")
    values, ids = (part.tolist() for part in logprobs.topk(min(top, logits.shape[1])))
    rows = zip(tokens, own, ids, values, strict=True)
    return [TokenScore(token, logprob, tuple(zip(i, v, strict=True))) for token, logprob, i, v in rows]


class PassScorer:
    """The logits at every position of a pass, a few at a time, from the hidden states that its backbone gave."""

    def __init__(self, model: PagedCausalLM) -> None:
        self._model = model
        self._output: Any = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Of passes that run inside this one, its own ends last."""
        with self._model.base_model.register_forward_hook(lambda _, __, output: setattr(self, "_output", output)):
            yield

    def logits(self, start: int, stop: int) -> Iterator[Tensor]:
        if start >= stop:  # a pass of single tokens does not go through the backbone
            return
        head = Head(self._model, type(self._model).forward.__wrapped__, self._output)
        rows = max(1, _CHUNK_ELEMENTS // self._model.pager.cache.planner.trunk.vocabulary)
        for hidden in self._output.last_hidden_state[:, start:stop].split(rows, dim=1):
            yield head(hidden)[0]
