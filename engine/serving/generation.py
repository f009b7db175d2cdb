"""A single reply, streamed, with the speed of each phase."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from pagemoe.serving.sampler import SamplingParams
from pagemoe.serving.scheduler import Limits, Scheduler
from pagemoe.serving.sequence import Event, Sequence


@dataclass(frozen=True, kw_only=True)
class Generation:
    text: str
    token_ids: list[int]
    prompt_tokens: int
    prefill_tok_s: float
    decode_tok_s: float | None  # None if only one token came


def generate_text(
    model: Any,
    tokenizer: PreTrainedTokenizerBase,
    prompt: list[int],
    params: SamplingParams,
    on_text: Callable[[str], None],
    *,
    raw: bool,
) -> Generation:
    """A `raw` prompt is text that the reply continues."""
    pieces: list[str] = []

    def emit(event: Event) -> None:
        if isinstance(event, str):
            pieces.append(event)
            on_text(event)

    # No other reply waits, so the prompt takes one pass, which reads each expert once. None follows to reuse its cache.
    total = len(prompt) + params.max_new_tokens
    limits = Limits(context=total, cache_tokens=total, pass_tokens=total, batch=1, queue=0, prefixes=0)
    scheduler = Scheduler(model, limits, interruptible=False)
    sequence = Sequence(prompt, params, model, tokenizer, emit, continues_text=raw)
    scheduler.submit([sequence])
    scheduler.finish(sequence)
    return Generation(
        text="".join(pieces),
        token_ids=sequence.tokens[len(prompt) :],
        prompt_tokens=len(prompt),
        prefill_tok_s=len(prompt) / sequence.first_token_seconds,
        decode_tok_s=sequence.decode_tok_s,
    )
