"""Choosing one sequence's tokens. Each sequence has its own generator, so its batch-mates never move its draws."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor

from pagemoe.options import Sampling
from pagemoe.pager.errors import PagemoeError
from pagemoe.serving.generation import generate_options

_TOP_K = 50  # what `generate` uses where neither the caller nor the model says


@dataclass(frozen=True, kw_only=True)
class Settings(Sampling):
    min_p: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: tuple[str, ...] = ()


class Sampler:
    """With the settings that `generate` also has, it picks the tokens that `generate` would."""

    def __init__(self, defaults: Any, tokenizer: Any, settings: Settings) -> None:
        options: dict[str, Any] = generate_options(defaults, tokenizer, settings) | {"min_p": settings.min_p}

        def option(name: str, otherwise: float) -> Any:
            return next(v for v in (options.get(name), getattr(defaults, name, None), otherwise) if v is not None)

        self.end_tokens = frozenset(options.get("eos_token_id", ()))
        self._settings, self._generator = settings, torch.Generator()
        self._steps = [transformers.RepetitionPenaltyLogitsProcessor(float(option("repetition_penalty", 1)))]
        self._greedy = not (options["do_sample"] and option("temperature", 1))
        if not self._greedy:
            self._steps.append(transformers.TemperatureLogitsWarper(float(option("temperature", 1))))
            if top_k := option("top_k", _TOP_K):
                self._steps.append(transformers.TopKLogitsWarper(top_k))
            if (top_p := option("top_p", 1)) < 1:
                self._steps.append(transformers.TopPLogitsWarper(top_p))
            if min_p := option("min_p", 0):
                self._steps.append(transformers.MinPLogitsWarper(min_p))
        if settings.seed is None:
            self._generator.seed()
        else:
            self._generator.manual_seed(settings.seed % 2**64)

    def choose(self, logits: Tensor, tokens: list[int], prompt_length: int) -> int:
        """The token to follow `tokens`, given the logits after them."""
        settings, ids = self._settings, torch.tensor([tokens])
        scores = logits.to("cpu", torch.float32, copy=True)[None]
        if scores.isnan().any():
            raise PagemoeError("the model's output is not a number; check its files with `pagemoe verify`")
        if settings.logit_bias:
            scores[0, list(settings.logit_bias)] += torch.tensor(list(settings.logit_bias.values()))
        if settings.presence_penalty or settings.frequency_penalty:
            counts = ids[0, prompt_length:].bincount(minlength=scores.shape[1])
            scores -= settings.frequency_penalty * counts + settings.presence_penalty * (counts > 0)
        for step in self._steps:
            scores = step(ids, scores)
        if self._greedy:
            return int(scores.argmax())
        return int(torch.multinomial(scores.softmax(-1), 1, generator=self._generator))
