"""One reply in the making: its tokens, its cache, and the pieces that it hands to whoever asked."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor
from transformers import Cache, PreTrainedTokenizerBase

from pagemoe.chat.replies import Piece, ReplyParser, split_at
from pagemoe.chat.text_decoder import TextDecoder
from pagemoe.chat.tool_calls import ToolCall
from pagemoe.loader.model import PagedCausalLM
from pagemoe.models.prefill import Snapshot
from pagemoe.options import SamplingParams
from pagemoe.serving.prefix_cache import Prefix
from pagemoe.serving.sampler import Sampler


@dataclass(frozen=True)
class End:
    reason: str  # stop, length, tool_calls, cancelled or error
    error: Exception | None = None


Event = Piece | End


class Sequence:
    """Any thread may `cancel` it. All else happens on the model's thread, which calls `emit` with one `End` last."""

    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        model: PagedCausalLM,
        tokenizer: PreTrainedTokenizerBase,
        emit: Callable[[Event], None],
        *,
        parser: ReplyParser | None = None,
        single_call: bool = False,
        continues_text: bool = False,
    ) -> None:
        self.tokens, self.prompt_length = list(prompt), len(prompt)
        self.cache: Cache | None = None
        self.cached = 0  # tokens in `cache`
        self.marks = {len(prompt)}  # lengths at which a later prompt may part from this one
        self.snapshots: dict[int, Snapshot] = {}  # at those, if the cache cannot be cut
        self.reused = 0  # tokens of the prompt that an earlier request had computed
        self.text = ""  # of the reply, without reasoning or tool calls
        self.cancelled = False
        self.ended: End | None = None
        self.first_token_seconds = self._last_token_seconds = 0.0  # since it was made
        self._created = time.perf_counter()
        self._params, self._emit, self._parser, self._single_call = params, emit, parser, single_call
        self._model, self._tokenizer = model, tokenizer
        stops = model.generation_config.stop_strings or ()
        self._stops = [*params.stop, *([stops] if isinstance(stops, str) else stops)]
        self._most_seconds = model.generation_config.max_time or math.inf
        self._decoder = TextDecoder(tokenizer, continues=prompt if continues_text else ())
        added = tokenizer.get_added_vocab() if parser else {}
        self._markers = {added[text]: text for text in (parser.markers if parser else ()) if text in added}
        self._unchecked = ""  # text that may yet become a stop string
        self._called = False

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def prefix(self) -> Prefix:
        return Prefix(self.tokens[: self.cached], self.cache, self.snapshots)

    @property
    def prefill_tok_s(self) -> float:
        return self.prompt_length / self.first_token_seconds

    @property
    def decode_tok_s(self) -> float | None:
        seconds = self._last_token_seconds - self.first_token_seconds
        return (self.generated - 1) / seconds if seconds else None

    @cached_property
    def _sampler(self) -> Sampler:
        """Made for the first token, since only the model's thread may use the device."""
        return Sampler(self._model, self._tokenizer, self._params, self.tokens)

    def drop_cache(self) -> None:
        self.cache, self.cached, self.snapshots = None, 0, {}

    def cancel(self) -> None:
        self.cancelled = True

    def advance(self, logits: Tensor) -> End | None:
        """Choose the next token and emit its text. Returns the end if this is it, for the caller to `end` with."""
        token = self._sampler.choose(logits)
        self.tokens.append(token)
        self._last_token_seconds = seconds = time.perf_counter() - self._created
        if self.generated == 1:
            self.first_token_seconds = seconds
        stopped = token in self._sampler.end_tokens
        final = stopped or self.generated >= self._params.max_new_tokens or seconds > self._most_seconds
        if token in self._markers:
            self._unchecked += self._decoder.add([], final=True) + self._markers[token]
        else:
            self._unchecked += self._decoder.add([token], final=final)
        text, stop, self._unchecked = split_at(self._unchecked, self._stops, final=final)
        stopped, final = stopped or stop is not None, final or stop is not None
        for piece in self._parser.feed(text, final=final) if self._parser else filter(None, [text]):
            self._emit(piece)
            if isinstance(piece, str):
                self.text += piece
            elif isinstance(piece, ToolCall):
                self._called = True
                if self._single_call:
                    return End("tool_calls")
        return End("length" if not stopped else "tool_calls" if self._called else "stop") if final else None

    def end(self, end: End) -> None:
        self.drop_cache()
        self.ended = end
        self._emit(end)
