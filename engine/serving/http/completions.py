"""Answers of OpenAI's chat completions and completions."""

import json
import uuid
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field

from pagemoe.chat.json_values import Json
from pagemoe.chat.replies import Reasoning
from pagemoe.chat.tool_calls import ToolCall
from pagemoe.serving.http.answers import Answer, new_id
from pagemoe.serving.http.exchange import Exchange
from pagemoe.serving.http.protocol import ChatRequest, CompletionRequest
from pagemoe.serving.scoring import TokenScore
from pagemoe.serving.sequence import End, Event


@dataclass
class _Choice:
    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    scores: list[Json] = field(default_factory=list)
    scores_sent: int = 0
    offset: int = 0  # in characters, of the next token to be scored
    reason: str | None = None


class _Choices(Answer):
    """A token's score goes out with the next chunk of its choice."""

    prefix: str
    objects: tuple[str, str]  # whole, and a chunk

    def __init__(self, exchange: Exchange, model: str) -> None:
        super().__init__(exchange, model)
        self._head = {"id": self.prefix + uuid.uuid4().hex, "created": self.created, "model": model}
        self._choices = [_Choice() for _ in exchange.sequences]
        self._counted = exchange.request.stream_options.include_usage

    @abstractmethod
    def _body(self, choice: _Choice) -> Json: ...

    @abstractmethod
    def _delta(self, choice: _Choice, event: Event) -> Json: ...

    @abstractmethod
    def _score(self, choice: _Choice, score: TokenScore) -> Json: ...

    @abstractmethod
    def _logprobs(self, scores: list[Json]) -> Json: ...

    def add(self, index: int, event: Event) -> Iterator[Json]:
        choice = self._choices[index]
        if isinstance(event, TokenScore):
            choice.scores.append(self._score(choice, event))
            return
        if isinstance(event, End):
            choice.reason = event.reason
        elif isinstance(event, str):
            choice.text.append(event)
        yield self._chunk(index, self._delta(choice, event))

    def end(self) -> Iterator[Json]:
        if self._counted:
            yield self._head | {"object": self.objects[1], "choices": [], "usage": self._usage()}

    def whole(self) -> Json:
        choices = [self._choice(index, self._body(each), each.scores) for index, each in enumerate(self._choices)]
        return self._head | {"object": self.objects[0], "choices": choices, "usage": self._usage()}

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    def frame(self, event: Json) -> str:
        return f"data: {json.dumps(event)}\n\n"

    def closing(self) -> str:
        return "data: [DONE]\n\n"

    def _chunk(self, index: int, body: Json) -> Json:
        choice = self._choices[index]
        scores, choice.scores_sent = choice.scores[choice.scores_sent :], len(choice.scores)
        chunk = self._head | {"object": self.objects[1], "choices": [self._choice(index, body, scores)]}
        return chunk | {"usage": None} if self._counted else chunk

    def _choice(self, index: int, body: Json, scores: list[Json]) -> Json:
        logprobs = self._logprobs(scores) if scores else None
        return {"index": index, **body, "logprobs": logprobs, "finish_reason": self._choices[index].reason}

    def _usage(self) -> Json:
        usage = self.exchange.usage
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.generated,
            "total_tokens": usage.prompt + usage.generated,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
        }

    def _spelled(self, token: int) -> str:
        """As OpenAI spells a token that is part of a character."""
        data = self.exchange.service.tokens.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class ChatAnswer(_Choices):
    prefix, objects = "chatcmpl-", ("chat.completion", "chat.completion.chunk")

    @property
    def _legacy(self) -> bool:
        """Whether the request has the older `functions`, whose answer is one `function_call`."""
        request = self.exchange.request
        return isinstance(request, ChatRequest) and bool(request.functions) and not request.tools

    def begin(self) -> Iterator[Json]:
        for index in range(len(self._choices)):
            yield self._chunk(index, {"delta": {"role": "assistant", "content": ""}})

    def _delta(self, choice: _Choice, event: Event) -> Json:
        delta: Json = {"content": event} if isinstance(event, str) else {}
        if isinstance(event, Reasoning):
            choice.reasoning.append(event.text)
            delta = {"reasoning_content": event.text}
        elif isinstance(event, ToolCall):
            choice.calls.append({"id": new_id("call_"), "type": "function", "function": vars(event)})
            indexed = choice.calls[-1] | {"index": len(choice.calls) - 1}
            delta = {"function_call": vars(event)} if self._legacy else {"tool_calls": [indexed]}
        elif choice.reason == "tool_calls" and self._legacy:
            choice.reason = "function_call"
        return {"delta": delta}

    def _body(self, choice: _Choice) -> Json:
        content = "".join(choice.text) or (None if choice.calls else "")
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if choice.reasoning:
            message["reasoning_content"] = "".join(choice.reasoning)
        if choice.calls:
            message |= {"function_call": choice.calls[0]["function"]} if self._legacy else {"tool_calls": choice.calls}
        return {"message": message}

    def _score(self, choice: _Choice, score: TokenScore) -> Json:
        def entry(token: int, logprob: float | None) -> Json:
            data = self.exchange.service.tokens.bytes_of(token)
            return {"token": self._spelled(token), "logprob": logprob, "bytes": list(data)}

        return entry(score.token, score.logprob) | {"top_logprobs": [entry(*pair) for pair in score.top]}

    def _logprobs(self, scores: list[Json]) -> Json:
        return {"content": scores, "refusal": None}


class CompletionAnswer(_Choices):
    prefix, objects = "cmpl-", ("text_completion", "text_completion")

    def begin(self) -> Iterator[Json]:
        request, tokenizer = self.exchange.request, self.exchange.service.tokenizer
        assert isinstance(request, CompletionRequest)
        for index, choice in enumerate(self._choices):
            given = request.prompt[index // request.n]
            text = given if isinstance(given, str) else tokenizer.decode(given)
            if request.echo:
                yield from self.add(index, text)
            else:
                choice.offset = len(text)

    def _delta(self, choice: _Choice, event: Event) -> Json:
        return {"text": event if isinstance(event, str) else ""}

    def _body(self, choice: _Choice) -> Json:
        return {"text": "".join(choice.text)}

    def _score(self, choice: _Choice, score: TokenScore) -> Json:
        offset, data = choice.offset, self.exchange.service.tokens.bytes_of(score.token)
        choice.offset += sum(byte & 0xC0 != 0x80 for byte in data)
        top: Json = {}
        for token, logprob in (*score.top, (score.token, score.logprob)):
            top.setdefault(self._spelled(token), logprob)
        entry = {"tokens": self._spelled(score.token), "token_logprobs": score.logprob, "text_offset": offset}
        return entry | {"top_logprobs": None if score.logprob is None else top}

    def _logprobs(self, scores: list[Json]) -> Json:
        return {name: [score[name] for score in scores] for name in scores[0]}
