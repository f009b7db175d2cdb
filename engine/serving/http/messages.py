"""Anthropic's Messages API: a request as a chat, and the answer as content blocks."""

import json
from collections.abc import Iterator
from typing import ClassVar, Literal

from pydantic import Field

from pagemoe.chat.json_values import Json
from pagemoe.chat.replies import Reasoning
from pagemoe.chat.tool_calls import ToolCall
from pagemoe.serving.http.answers import Answer, new_id
from pagemoe.serving.http.exchange import Exchange
from pagemoe.serving.http.protocol import MOST_MESSAGES, Body, ChatRequest, Count, Effort, Fields, Refusal
from pagemoe.serving.sequence import End, Event

_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled"]


class _Output(Fields):
    effort: Effort | None = None
    format: Json | None = None


class MessagesRequest(Body):
    ignored: ClassVar[tuple[str, ...]] = (*Body.ignored, "cache_control", "context_management", "inference_geo")

    messages: list[Json] = Field(min_length=1, max_length=MOST_MESSAGES)
    system: str | list[Json] = ""
    max_tokens: Count | None = None
    stop_sequences: list[str] = []
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    tools: list[Json] = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking | None = None
    output_config: _Output = _Output()

    def as_chat(self) -> ChatRequest:
        choice, form, effort = self.tool_choice, self.output_config.format, self.output_config.effort
        if self.thinking is not None:
            effort = "none" if self.thinking.type == "disabled" else effort or "medium"
        return ChatRequest.translated(
            messages=[{"role": "system", "content": self.system}] * bool(self.system) + self.messages,
            continue_final_message=self.messages[-1].get("role") == "assistant",
            stop=self.stop_sequences,
            tool_choice={"any": "required", "tool": {"name": choice.name}}.get(choice.type, choice.type),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            response_format=form and {"type": form.get("type"), "json_schema": form},
            reasoning_effort=effort,
            **self.model_dump(include={"stream", "max_tokens", "temperature", "top_p", "top_k", "tools"}),
        )


class MessagesAnswer(Answer):
    def __init__(self, exchange: Exchange, model: str) -> None:
        super().__init__(exchange, model)
        self._id, self._blocks, self._is_open = new_id("msg_"), list[Json](), False
        self._stop: Json = {"stop_reason": None, "stop_sequence": None}

    def begin(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.whole()}

    def add(self, index: int, event: Event) -> Iterator[Json]:
        if isinstance(event, str):
            yield from self._write({"type": "text", "text": ""}, event)
        elif isinstance(event, Reasoning):
            yield from self._write({"type": "thinking", "thinking": "", "signature": ""}, event.text)
        elif isinstance(event, ToolCall):
            yield from self._start({"type": "tool_use", "id": new_id("toolu_"), "name": event.name, "input": {}})
            self._blocks[-1]["input"] = json.loads(event.arguments)
            yield self._delta({"type": "input_json_delta", "partial_json": event.arguments})
        elif isinstance(event, End):
            reason = "stop_sequence" if event.reason == "stop" and event.stop else _REASONS[event.reason]
            self._stop = {"stop_reason": reason, "stop_sequence": event.stop if reason == "stop_sequence" else None}

    def end(self) -> Iterator[Json]:
        yield from self._close()
        yield {"type": "message_delta", "delta": self._stop, "usage": self._usage()}
        yield {"type": "message_stop"}

    def whole(self) -> Json:
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self.model}
        return head | {"content": list(self._blocks), **self._stop, "usage": self._usage()}

    def keep_alive(self) -> str:
        return self.frame({"type": "ping"})

    @staticmethod
    def error(refusal: Refusal) -> Json:
        kind = _ERRORS.get(refusal.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(refusal)}}

    def _usage(self) -> Json:
        usage = self.exchange.usage
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.generated,
        }

    def _write(self, empty: Json, text: str) -> Iterator[Json]:
        kind = empty["type"]
        if not self._is_open or self._blocks[-1]["type"] != kind:
            yield from self._start(empty)
        self._blocks[-1][kind] += text
        yield self._delta({"type": f"{kind}_delta", kind: text})

    def _start(self, block: Json) -> Iterator[Json]:
        yield from self._close()
        self._blocks.append(dict(block))
        self._is_open = True
        yield {"type": "content_block_start", "index": len(self._blocks) - 1, "content_block": block}

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": len(self._blocks) - 1, "delta": delta}

    def _close(self) -> Iterator[Json]:
        if self._is_open:
            self._is_open = False
            yield {"type": "content_block_stop", "index": len(self._blocks) - 1}
