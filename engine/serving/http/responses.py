"""OpenAI's Responses API, without its stored state: a request as a chat, and the answer as output items."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from pagemoe.chat.json_values import Json
from pagemoe.chat.replies import Reasoning
from pagemoe.chat.tool_calls import ToolCall
from pagemoe.serving.http.answers import Answer, new_id
from pagemoe.serving.http.exchange import Exchange
from pagemoe.serving.http.protocol import MOST_MESSAGES, MOST_TOOLS, Body, ChatRequest, Count, Effort, Fields, Refusal
from pagemoe.serving.sequence import End, Event

_NAMESPACE = "__"  # between a namespace and the name of a function in it


class _Text(Fields):
    format: Json = {"type": "text"}
    verbosity: Literal["medium"] = "medium"


class _Reasoning(Fields):
    effort: Effort | None = None


class ResponsesRequest(Body):
    only_at_default: ClassVar[dict[str, str]] = {"background": "false", "top_logprobs": "0", "truncation": '"disabled"'}
    ignored: ClassVar[tuple[str, ...]] = (*Body.ignored, "client_metadata", "stream_options", "max_tool_calls")

    input: str | Annotated[list[Json], Field(max_length=MOST_MESSAGES)]
    instructions: str | None = None
    include: list[Literal["reasoning.encrypted_content"]] = []  # reasoning is sent in the clear
    max_output_tokens: Count | None = None
    temperature: float | None = None
    top_p: float | None = None
    tools: list[Json] = Field([], max_length=MOST_TOOLS)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()

    def functions(self) -> Iterator[tuple[str | None, Json]]:
        """Each tool with its namespace."""
        for tool in self.tools:
            if tool.get("type") == "namespace" and isinstance(inner := tool.get("tools"), list):
                yield from ((str(tool.get("name")), each) for each in inner if isinstance(each, dict))
            else:
                yield None, tool

    def as_chat(self) -> ChatRequest:
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        for item in items:
            if "role" not in item and item.get("type") not in ("reasoning", "function_call", "function_call_output"):
                message = f"input items of type {str(item.get('type'))[:60]!r} are not supported"
                raise Refusal(400, message, code="unsupported_parameter", param="input")
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        form = self.text.format
        return ChatRequest.translated(
            messages=system + [_named(item.get("namespace"), item) for item in items],
            tools=[_named(*pair) for pair in self.functions()],
            max_tokens=self.max_output_tokens,
            response_format={"type": form.get("type"), "json_schema": form},
            reasoning_effort=self.reasoning.effort,
            **self.model_dump(include={"stream", "temperature", "top_p", "tool_choice", "parallel_tool_calls"}),
        )


class ResponsesAnswer(Answer):
    def __init__(self, exchange: Exchange, model: str, request: ResponsesRequest) -> None:
        super().__init__(exchange, model)
        self._request, self._id, self._status = request, new_id("resp_"), "in_progress"
        self._places = {
            _named(space, tool)["name"]: (space, tool["name"]) for space, tool in request.functions() if space
        }
        self._output: list[Json] = []  # the items that are done
        self._open: Json | None = None
        self._text: list[str] = []  # of the open item
        self._sent = 0

    def begin(self) -> Iterator[Json]:
        yield self._event("created", response=self.whole())
        yield self._event("in_progress", response=self.whole())

    def add(self, index: int, event: Event) -> Iterator[Json]:
        if isinstance(event, str):
            yield from self._write("message", event)
        elif isinstance(event, Reasoning):
            yield from self._write("reasoning", event.text)
        elif isinstance(event, ToolCall):
            yield from self._close("completed")
            yield from self._call(event)
        elif isinstance(event, End):
            self._status = "incomplete" if event.reason == "length" else "completed"
            yield from self._close(self._status)

    def end(self) -> Iterator[Json]:
        yield self._event(self._status, response=self.whole())

    def whole(self) -> Json:
        request, usage = self._request, self.exchange.usage
        counts = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.generated,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.generated,
        }
        echoed = {"instructions", "max_output_tokens", "parallel_tool_calls", "temperature", "top_p", "tool_choice"}
        return request.model_dump(include={*echoed, "tools", "text"}) | {
            "id": self._id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": list(self._output),
            "store": False,
            "usage": None if self._status == "in_progress" else counts,
        }

    def keep_alive(self) -> str:
        """An event and not a comment, since clients time the gaps between events."""
        return self.frame(self._event("in_progress", response=self.whole()))

    def failure(self, refusal: Refusal) -> str:
        error = {"code": "server_error" if refusal.status >= 500 else "invalid_prompt", "message": str(refusal)}
        return self.frame(self._event("failed", response=self.whole() | {"status": "failed", "error": error}))

    def _event(self, kind: str, **fields: Any) -> Json:
        self._sent += 1
        return {"type": f"response.{kind}", "sequence_number": self._sent - 1, **fields}

    def _text_event(self, item: Json, kind: str, **fields: Any) -> Json:
        """`{}` in `kind` stands for the name of the item's text."""
        answer = item["type"] == "message"
        fields |= {"logprobs": []} if answer and "{}" in kind else {}
        kind = kind.format("output_text" if answer else "reasoning_text")
        return self._event(kind, item_id=item["id"], output_index=len(self._output), content_index=0, **fields)

    def _write(self, kind: str, text: str) -> Iterator[Json]:
        if self._open is None or self._open["type"] != kind:
            yield from self._close("completed")
            own = (
                {"id": new_id("msg_"), "role": "assistant"}
                if kind == "message"
                else {"id": new_id("rs_"), "summary": []}
            )
            self._open = {"type": kind, **own, "status": "in_progress", "content": []}
            yield self._event("output_item.added", output_index=len(self._output), item=self._open)
            yield self._text_event(self._open, "content_part.added", part=_part(self._open, ""))
        self._text.append(text)
        yield self._text_event(self._open, "{}.delta", delta=text)

    def _close(self, status: str) -> Iterator[Json]:
        if (item := self._open) is None:
            return
        part = _part(item, "".join(self._text))
        self._open, self._text = None, []
        yield self._text_event(item, "{}.done", text=part["text"])
        yield self._text_event(item, "content_part.done", part=part)
        yield self._done(item | {"status": status, "content": [part]})

    def _call(self, call: ToolCall) -> Iterator[Json]:
        space, name = self._places.get(call.name, (None, call.name))
        item = {"type": "function_call", "id": new_id("fc_"), "call_id": new_id("call_"), "name": name}
        item |= {"namespace": space} if space else {}
        place = {"item_id": item["id"], "output_index": len(self._output)}
        started = item | {"arguments": "", "status": "in_progress"}
        yield self._event("output_item.added", output_index=len(self._output), item=started)
        yield self._event("function_call_arguments.delta", **place, delta=call.arguments)
        yield self._event("function_call_arguments.done", **place, name=name, arguments=call.arguments)
        yield self._done(item | {"arguments": call.arguments, "status": "completed"})

    def _done(self, item: Json) -> Json:
        self._output.append(item)
        return self._event("output_item.done", output_index=len(self._output) - 1, item=item)


def _named(namespace: object, fields: Json) -> Json:
    """Templates know of no namespaces."""
    return fields | {"name": f"{namespace}{_NAMESPACE}{fields.get('name')}"} if namespace else fields


def _part(item: Json, text: str) -> Json:
    if item["type"] == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
