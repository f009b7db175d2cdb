"""Choosing tokens on the device. Each sequence has its own generator, so its batch-mates never move its draws."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedTokenizerBase

from pagemoe.checkpoint import internals
from pagemoe.loader.model import PagedCausalLM
from pagemoe.options import SamplingParams
from pagemoe.pager.errors import PagemoeError
from pagemoe.serving.constraints import Constraint

_NOT_FINITE = -1  # in place of a token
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
        # Samplers of one kind look at nothing but the scores, and treat them alike, so they can share the work.
        is_plain = not (params.logit_bias or params.presence_penalty or params.frequency_penalty or constraint)
        self._has_no_memory = is_plain and all(type(each).__name__.endswith("Warper") for each in self._processors)
        self._kind = repr(options | {"max_new_tokens": 0}) if self._has_no_memory else self
        self._drawn: int | None = None

    def choose(self, logits: Tensor) -> int:
        """The next token, given the logits, `[vocabulary]`, that follow the prompt and the tokens chosen so far."""
        token, self._drawn = int(_draw([self], logits[None])) if self._drawn is None else self._drawn, None
        if token == _NOT_FINITE:
            raise PagemoeError(
                "the scores to choose from are not finite; try `pagemoe verify`, another --dtype or a milder penalty"
            )
        if not self._has_no_memory:
            self._ids = torch.cat([self._ids, self._ids.new_full((1, 1), token)], dim=1)
        if self._constraint is not None:
            self._constraint.accept(token)
        return token

    def _scores(self, logits: Tensor) -> Tensor:
        params, scores = self._params, logits.to(torch.float32, copy=True)
        if params.logit_bias:
            scores[0].index_add_(0, self._biased, self._biases)
        if params.presence_penalty or params.frequency_penalty:
            chosen = self._ids[0, self._prompt_length :]
            counts = chosen.new_zeros(scores.shape[1]).index_add_(0, chosen, torch.ones_like(chosen))
            scores -= params.frequency_penalty * counts + params.presence_penalty * (counts > 0)
        return self._processed(scores) if self._constraint is None else self._constrained(scores, self._constraint)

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
        return torch.where(processed.max() == -torch.inf, scores, processed)


def draw_ahead(logits: Mapping[Sampler, Tensor]) -> None:
    """Settle what each will `choose` from these logits, with one wait for the device."""
    kinds, drawn = defaultdict(list), []
    for sampler in logits:
        kinds[sampler._kind].append(sampler)
    for alike in kinds.values():
        with suppress(Exception):  # `choose` meets it again, for the sequence at fault alone
            drawn.append((alike, _draw(alike, torch.stack([logits[sampler] for sampler in alike]))))
    tokens = torch.cat([tokens for _, tokens in drawn]).tolist() if drawn else []
    for sampler, token in zip((sampler for alike, _ in drawn for sampler in alike), tokens, strict=True):
        sampler._drawn = token


def _draw(alike: list[Sampler], logits: Tensor) -> Tensor:
    """A token for each row. The draw is `multinomial`'s, without its check, which on a GPU would abort the process."""
    scores = alike[0]._scores(logits)
    if alike[0]._generator is None:
        tokens = scores.argmax(-1)
        telling = scores.gather(-1, tokens[:, None])[:, 0]  # a NaN counts as the largest
    else:
        probabilities, noise = scores.softmax(-1), torch.empty_like(scores)
        for sampler, row in zip(alike, noise, strict=True):
            row.exponential_(generator=sampler._generator)
        tokens, telling = (probabilities / noise).argmax(-1), probabilities[:, 0]  # one NaN or infinity spoils them all
    return tokens.masked_fill_(~telling.isfinite(), _NOT_FINITE)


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
