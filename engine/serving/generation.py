"""A single reply, streamed."""

from collections.abc import Callable

from transformers import PreTrainedTokenizerBase

from pagemoe.loader.model import PagedCausalLM
from pagemoe.options import SamplingParams
from pagemoe.serving.scheduler import Limits, Scheduler
from pagemoe.serving.sequence import Event, Sequence


def generate_text(
    model: PagedCausalLM,
    tokenizer: PreTrainedTokenizerBase,
    prompt: list[int],
    params: SamplingParams,
    on_text: Callable[[str], None],
    *,
    raw: bool,
) -> Sequence:
    """The finished sequence. A `raw` prompt is text that the reply continues."""

    def emit(event: Event) -> None:
        if isinstance(event, str):
            on_text(event)

    # No other reply waits, so the prompt takes one pass, which reads each expert once. None follows to reuse its cache.
    total = len(prompt) + params.max_new_tokens
    limits = Limits(context=total, cache_tokens=total, pass_tokens=total, batch=1, queue=0, prefixes=0)
    scheduler = Scheduler(model, limits, interruptible=False)
    sequence = Sequence(prompt, params, model, tokenizer, emit, continues_text=raw)
    scheduler.submit([sequence])
    scheduler.finish(sequence)
    return sequence
