"""One reply in the making: its tokens, its cache, and the pieces that it hands to whoever asked."""

import math
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor
from transformers import Cache, PreTrainedTokenizerBase

from pagemoe.chat.replies import Piece, Reasoning, ReplyParser, split_at
from pagemoe.chat.text_decoder import TextDecoder
from pagemoe.chat.tool_calls import ToolCall
from pagemoe.loader.model import PagedCausalLM
from pagemoe.models.prefill import Snapshot
from pagemoe.options import SamplingParams
from pagemoe.serving.constraints import Constraint
from pagemoe.serving.prefix_cache import Prefix
from pagemoe.serving.sampler import Sampler
from pagemoe.serving.scoring import TokenScore, scores_of


@dataclass(frozen=True)
class End:
    reason: str  # stop, length, tool_calls, cancelled or error
    error: Exception | None = None
    stop: str | None = None  # the stop string that ended it


Event = Piece | TokenScore | End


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
        end_tokens: Collection[int] = (),
        constraint: Constraint | None = None,
        top_logprobs: int | None = None,
        scores_prompt: bool = False,
    ) -> None:
        """`end_tokens` add to the model's. With `top_logprobs`, even 0, it emits a score for each token."""
        self.tokens, self.prompt_length = list(prompt), len(prompt)
        self.cache: Cache | None = None
        self.cached = 0  # tokens in `cache`
        self.marks = {len(prompt)}  # lengths at which a later prompt may part from this one
        self.snapshots: dict[int, Snapshot] = {}  # at those, if the cache cannot be cut
        self.reused = 0  # tokens of the prompt that an earlier request had computed
        self.text = ""  # of the reply, without reasoning or tool calls
        self.reasoning, self.reasoning_tokens = "", 0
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
        self._end_tokens, self._constraint, self._top = end_tokens, constraint, top_logprobs
        self._scored = 0 if scores_prompt else len(prompt)  # tokens of the prompt that need no more scoring
        self._special = {
            index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special
        }
        self._hidden = set[str]()  # special tokens whose text is there only for a stop string to match
        self._unchecked = ""  # text that may yet become a stop string
        self._called = False

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def prefix(self) -> Prefix:
        return Prefix(self.tokens[: self.cached], self.cache, self.snapshots)

    @property
    def scores_prompt(self) -> bool:
        """Whether it still needs logits for tokens of its prompt, which a cached prefix would not give."""
        return self._scored < self.prompt_length

    @property
    def prefill_tok_s(self) -> float:
        return self.prompt_length / self.first_token_seconds

    @property
    def decode_tok_s(self) -> float | None:
        seconds = self._last_token_seconds - self.first_token_seconds
        return (self.generated - 1) / seconds if seconds else None

    @cached_property
    def sampler(self) -> Sampler:
        """Made for the first token, since only the model's thread may use the device."""
        return Sampler(self._model, self._tokenizer, self._params, self.tokens, constraint=self._constraint)

    def drop_cache(self) -> None:
        self.cache, self.cached, self.snapshots = None, 0, {}

    def cancel(self) -> None:
        self.cancelled = True

    def score_prompt(self, start: int, logits: Iterable[Tensor]) -> None:
        """Emit scores, given the logits that follow each token from `start` on, in chunks of `[tokens, vocabulary]`."""
        if not self._scored:
            self._emit(TokenScore(self.tokens[0], None))
            self._scored = 1
        for chunk in logits:
            targets = self.tokens[self._scored : min(start + 1 + len(chunk), self.prompt_length)]
            rows = chunk[self._scored - start - 1 :][: len(targets)]  # some were scored before a preemption
            for score in scores_of(rows, targets, self._top or 0):
                self._emit(score)
            self._scored, start = self._scored + len(targets), start + len(chunk)

    def advance(self, logits: Tensor) -> End | None:
        """Choose the next token and emit its text. Returns the end if this is it, for the caller to `end` with."""
        if not self._params.max_new_tokens:
            return End("length")
        token = self.sampler.choose(logits)
        self.tokens.append(token)
        self._last_token_seconds = seconds = time.perf_counter() - self._created
        if self.generated == 1:
            self.first_token_seconds = seconds
        stopped = token in self.sampler.end_tokens or token in self._end_tokens
        if self._top is not None and not (stopped and self._parser):  # a chat's scores are those of its text
            self._emit(scores_of(logits[None], [token], self._top)[0])
        final = stopped or self.generated >= self._params.max_new_tokens or seconds > self._most_seconds
        self._unchecked += self._text_of(token, stopped=stopped, final=final)
        text, stop, self._unchecked = split_at(self._unchecked, self._stops, final=final)
        for hidden in self._hidden:
            text = text.replace(hidden, "")
        stopped, final = stopped or stop is not None, final or stop is not None
        for piece in self._parser.feed(text, final=final) if self._parser else filter(None, [text]):
            self._emit(piece)
            if isinstance(piece, str):
                self.text += piece
            elif isinstance(piece, Reasoning):
                self.reasoning, self.reasoning_tokens = self.reasoning + piece.text, self.generated
            elif isinstance(piece, ToolCall):
                self._called = True
                if self._single_call:
                    return End("tool_calls")
        return End("length" if not stopped else "tool_calls" if self._called else "stop", stop=stop) if final else None

    def _text_of(self, token: int, *, stopped: bool, final: bool) -> str:
        """A special token has text only for the parser or a stop string."""
        if (special := self._special.get(token)) is None:
            return self._decoder.add([token], final=final)
        if stopped or not (self._parser and self._parser.reads(special)):
            if not any(special in stop for stop in self._stops):
                return self._decoder.add([token], final=final)
            self._hidden.add(special)
        return self._decoder.add([], final=True) + special

    def end(self, end: End) -> None:
        self.drop_cache()
        self.ended = end
        self._emit(end)
