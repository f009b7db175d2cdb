"""Text in, streamed text out, with the time that each phase took."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
import torch
from torch import Tensor

from pagemoe.options import Sampling
from pagemoe.pager.errors import PagemoeError

_GREEDY_BELOW = 1e-5  # dividing by a smaller temperature overflows


@dataclass(frozen=True, kw_only=True)
class Generation:
    text: str
    token_ids: list[int]
    prompt_tokens: int
    prefill_tok_s: float
    decode_tok_s: float | None  # None if only one token came


def encode_prompt(tokenizer: Any, prompt: str, *, raw: bool, system: str | None = None) -> list[int]:
    """Through the chat template, unless `raw` or the model has none."""
    if raw or not tokenizer.chat_template:
        if system is not None:
            raise PagemoeError("a system prompt needs the chat template, which is not in use here")
        # With nothing to continue, start a new document.
        start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        has_bos = bool(tokenizer.bos_token) and prompt.startswith(tokenizer.bos_token)
        return tokenizer(prompt, add_special_tokens=not has_bos)["input_ids"] or [start]
    messages = [{"role": "system", "content": system}] * (system is not None) + [{"role": "user", "content": prompt}]
    try:
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    except jinja2.TemplateError as error:
        raise PagemoeError(f"the model's chat template refused the prompt: {error}; try --raw") from error
    return tokenizer(text, add_special_tokens=False)["input_ids"]  # the template writes any BOS itself


def generate_text(
    model: Any, tokenizer: Any, prompt: list[int], sampling: Sampling, on_text: Callable[[str], None], *, raw: bool
) -> Generation:
    """A `raw` prompt is text that the reply continues."""
    ids = torch.tensor([prompt], device=model.device)
    stream = _Stream(TextDecoder(tokenizer, continues=prompt if raw else ()), on_text)
    if sampling.seed is None:
        torch.seed()
    else:
        torch.manual_seed(sampling.seed)
    with torch.inference_mode():
        options = generate_options(model.generation_config, tokenizer, sampling)
        options |= {"num_beams": 1, "num_return_sequences": 1}  # whatever the model's config says, one reply streams
        try:
            model.generate(ids, attention_mask=torch.ones_like(ids), streamer=stream, **options)
        except RuntimeError as error:
            if "probability tensor contains" not in str(error):
                raise
            raise PagemoeError(
                "the scores to sample from are not finite; try `pagemoe verify`, another --dtype or a milder penalty"
            ) from error
    start, first, last = stream.times[0], stream.times[1], stream.times[-1]
    return Generation(
        text=stream.text,
        token_ids=stream.ids,
        prompt_tokens=len(prompt),
        prefill_tok_s=len(prompt) / (first - start),
        decode_tok_s=(len(stream.ids) - 1) / (last - first) if len(stream.ids) > 1 else None,
    )


def generate_options(defaults: Any, tokenizer: Any, sampling: Sampling) -> dict[str, Any]:
    """The arguments of `generate` that override `defaults`, the model's generation config."""
    shaping = {name: v for name in ("temperature", "top_k", "top_p") if (v := getattr(sampling, name)) is not None}
    greedy = shaping.get("temperature", 1.0) < _GREEDY_BELOW or not (shaping or defaults.do_sample)
    options: dict[str, Any] = {"do_sample": False} if greedy else {"do_sample": True, **shaping}
    if sampling.repetition_penalty is not None:
        options["repetition_penalty"] = sampling.repetition_penalty
    ends = defaults.eos_token_id if isinstance(defaults.eos_token_id, list) else [defaults.eos_token_id]
    if ends := [token for token in dict.fromkeys([*ends, tokenizer.eos_token_id]) if token is not None]:
        options |= {"eos_token_id": ends, "pad_token_id": ends[0]}
    return options | {"max_new_tokens": sampling.max_new_tokens}


class TextDecoder:
    """Tokens to text as they come. Text is held back while it ends in the middle of a character."""

    def __init__(self, tokenizer: Any, *, continues: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._ids: list[int] = []
        self._shown = 0  # of `_ids`: the last piece shown is decoded again, for its spacing
        if continues and continues[-1] not in tokenizer.all_special_ids:
            # SentencePiece drops the space that begins a text, so the reply is decoded as if it followed a word.
            self.add(tokenizer.encode("a", add_special_tokens=False), final=True)

    def add(self, tokens: Sequence[int], *, final: bool = False) -> str:
        self._ids += tokens
        before, after = (
            self._tokenizer.decode(self._ids[:stop], skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for stop in (self._shown, None)
        )
        if len(after) <= len(before) or (after.endswith("\ufffd") and not final):
            return ""
        del self._ids[: self._shown]
        self._shown = len(self._ids)
        return after[len(before) :]


class _Stream:
    """transformers' streamer protocol."""

    def __init__(self, decoder: TextDecoder, on_text: Callable[[str], None]) -> None:
        self._decoder, self._on_text = decoder, on_text
        self.times: list[float] = []
        self.ids: list[int] = []
        self.text = ""

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())
        if len(self.times) > 1:  # the first call brings the prompt
            self._show(tokens.flatten().tolist(), final=False)

    def end(self) -> None:
        self._show([], final=True)

    def _show(self, tokens: list[int], *, final: bool) -> None:
        self.ids += tokens
        if text := self._decoder.add(tokens, final=final):
            self.text += text
            self._on_text(text)
