"""One reply in the making: its tokens, its cache, and the pieces that it hands to whoever asked."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from pagemoe.chat.calls import Call
from pagemoe.chat.replies import Piece, ReplyParser, split_at
from pagemoe.serving.generation import TextDecoder
from pagemoe.serving.prefix_cache import Prefix
from pagemoe.serving.sampler import Sampler, Settings


@dataclass(frozen=True)
class End:
    reason: str  # stop, length, tool_calls, cancelled or error
    error: Exception | None = None


Event = Piece | End


class Job:
    """Any thread may `cancel` it. All else happens on the model's thread, which calls `emit` with one `End` last."""

    def __init__(
        self,
        prompt: list[int],
        settings: Settings,
        defaults: Any,
        tokenizer: Any,
        emit: Callable[[Event], None],
        *,
        parser: ReplyParser | None = None,
        single_call: bool = False,
        continues_text: bool = False,
    ) -> None:
        self.tokens, self.prompt_length = list(prompt), len(prompt)
        self.cache: Any = None
        self.cached = 0  # tokens in `cache`
        self.reused = 0  # tokens of the prompt that an earlier request had computed
        self.cancelled = False
        self.created, self.first_token_seconds = time.perf_counter(), 0.0
        self._settings, self._emit, self._parser, self._single_call = settings, emit, parser, single_call
        self._sampler = Sampler(defaults, tokenizer, settings)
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
        return Prefix(self.tokens[: self.cached], self.cache)

    def cancel(self) -> None:
        self.cancelled = True

    def advance(self, logits: Tensor) -> End | None:
        """Choose the next token and emit its text. Returns the end if this is it, for the caller to `end` with."""
        token = self._sampler.choose(logits, self.tokens, self.prompt_length)
        self.tokens.append(token)
        if self.generated == 1:
            self.first_token_seconds = time.perf_counter() - self.created
        stopped = token in self._sampler.end_tokens
        final = stopped or self.generated >= self._settings.max_new_tokens
        if token in self._markers:
            self._unchecked += self._decoder.add([], final=True) + self._markers[token]
        else:
            self._unchecked += self._decoder.add([token], final=final)
        text, stop, self._unchecked = split_at(self._unchecked, self._settings.stop, final=final)
        stopped, final = stopped or stop is not None, final or stop is not None
        for piece in self._parser.feed(text, final=final) if self._parser else filter(None, [text]):
            self._emit(piece)
            if isinstance(piece, Call):
                self._called = True
                if self._single_call:
                    return End("tool_calls")
        return End("length" if not stopped else "tool_calls" if self._called else "stop") if final else None

    def end(self, end: End) -> None:
        self.cache, self.cached = None, 0
        self._emit(end)
