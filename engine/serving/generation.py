"""A single reply, streamed."""

from collections.abc import Callable

from transformers import PreTrainedTokenizerBase

from pagemoe.chat.prompts import Prompts
from pagemoe.loader.model import PagedCausalLM
from pagemoe.options import SamplingParams
from pagemoe.serving.scheduler import Limits, Scheduler
from pagemoe.serving.sequence import Event, Sequence


def generate_text(
    model: PagedCausalLM,
    tokenizer: PreTrainedTokenizerBase,
    prompt: list[int],
    params: SamplingParams,
    emit: Callable[[Event], None],
    *,
    rendered: str | None = None,
) -> Sequence:
    """The finished sequence. The prompt is a `rendered` chat, or else text that the reply continues."""
    # No other reply waits, so the prompt takes one pass, which reads each expert once. None follows to reuse its cache.
    total = len(prompt) + params.max_new_tokens
    limits = Limits(context=total, cache_tokens=total, pass_tokens=total, batch=1, queue=0, prefixes=0)
    scheduler = Scheduler(model, limits, interruptible=False)
    if rendered is None:
        sequence = Sequence(prompt, params, model, tokenizer, emit, continues_text=True)
    else:
        prompts = Prompts(tokenizer)
        parser, ends = prompts.parser(rendered), prompts.end_tokens
        sequence = Sequence(prompt, params, model, tokenizer, emit, parser=parser, end_tokens=ends)
    scheduler.submit([sequence])
    scheduler.finish(sequence)
    return sequence
