"""Choosing one sequence's tokens. Each sequence has its own generator, so its batch-mates never move its draws."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedTokenizerBase

from pagemoe.checkpoint import internals
from pagemoe.loader.model import PagedCausalLM
from pagemoe.options import SamplingParams
from pagemoe.pager.errors import PagemoeError
from pagemoe.serving.constraints import Constraint

_GREEDY_BELOW = 1e-5  # dividing by a smaller temperature overflows


class Sampler:
    """Picks the tokens that transformers' `generate` would: it has the same logits processors, on the same device."""

    def __init__(
        self,
        model: PagedCausalLM,
        tokenizer: PreTrainedTokenizerBase,
        params: SamplingParams,
        prompt: list[int],
        *,
        constraint: Constraint | None = None,
    ) -> None:
        options = _options(model.generation_config, tokenizer, params)
        self.end_tokens = frozenset(options["eos_token_id"] or ())
        self._params, self._prompt_length, self._constraint = params, len(prompt), constraint
        self._ids = torch.tensor([prompt], device=model.device)
        try:
            self._processors = internals.logits_processors(model, self._ids, options)
        except ValueError as error:
            raise PagemoeError(f"the model's generation config cannot be followed: {error}") from error
        self._biased = self._ids.new_tensor(list(params.logit_bias))
        self._biases = self._ids.new_tensor(list(params.logit_bias.values()), dtype=torch.float32)
        self._generator = torch.Generator(model.device) if options["do_sample"] else None
        if self._generator is not None:
            self._generator.manual_seed(self._generator.seed() if params.seed is None else params.seed % 2**64)

    def choose(self, logits: Tensor) -> int:
        """The next token, given the logits, `[vocabulary]`, that follow the prompt and the tokens chosen so far."""
        params, scores = self._params, logits.to(torch.float32, copy=True)[None]
        if params.logit_bias:
            scores[0, self._biased] += self._biases
        if params.presence_penalty or params.frequency_penalty:
            counts = self._ids[0, self._prompt_length :].bincount(minlength=scores.shape[1])
            scores -= params.frequency_penalty * counts + params.presence_penalty * (counts > 0)
        scores = self._processed(scores) if self._constraint is None else self._constrained(scores, self._constraint)
        if self._generator is None:
            token = scores.argmax(-1, keepdim=True)
            _check_number(scores.gather(-1, token))  # a NaN counts as the largest
        else:
            probabilities = scores.softmax(-1)
            _check_number(probabilities[0, 0])  # one NaN or infinity spoils them all. On a GPU, the draw would abort
            token = torch.multinomial(probabilities, 1, generator=self._generator)
        self._ids = torch.cat([self._ids, token], dim=1)
        if self._constraint is not None:
            self._constraint.accept(int(token))
        return int(token)

    def _processed(self, scores: Tensor) -> Tensor:
        for processor in self._processors:
            scores = processor(self._ids, scores)
        return scores

    def _constrained(self, scores: Tensor, constraint: Constraint) -> Tensor:
        """The constraint comes before top-k and the like, and overrules a setting that would ban all it allows."""
        forbidden = constraint.forbidden(scores)
        scores.masked_fill_(forbidden, -torch.inf)
        if not self._processors:
            return scores
        processed = self._processed(scores.clone()).masked_fill_(forbidden, -torch.inf)
        return scores if processed.max() == -torch.inf else processed


def end_tokens_of(defaults: GenerationConfig, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    ends = defaults.eos_token_id if isinstance(defaults.eos_token_id, list) else [defaults.eos_token_id]
    return [end for end in dict.fromkeys([*ends, tokenizer.eos_token_id]) if end is not None]


def _options(defaults: GenerationConfig, tokenizer: PreTrainedTokenizerBase, params: SamplingParams) -> dict[str, Any]:
    """What overrides `defaults`, the model's generation config."""

    def number(name: str) -> float:  # the processors refuse an int
        return float(next(v for v in (getattr(params, name), getattr(defaults, name), 1) if v is not None))

    samples = defaults.do_sample or any(v is not None for v in (params.temperature, params.top_k, params.top_p))
    return {name: v for name in ("top_k", "top_p", "min_p") if (v := getattr(params, name)) is not None} | {
        "do_sample": samples and number("temperature") >= _GREEDY_BELOW,
        "temperature": number("temperature"),
        "repetition_penalty": number("repetition_penalty"),
        "eos_token_id": end_tokens_of(defaults, tokenizer) or None,
        "max_new_tokens": params.max_new_tokens,
        "num_beams": 1,
    }


def _check_number(score: Tensor) -> None:
    if not score.isfinite():
        raise PagemoeError(
            "the scores to choose from are not finite; try `pagemoe verify`, another --dtype or a milder penalty"
        )
