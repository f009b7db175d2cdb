"""One request: the sequences that it needs, and its answer in OpenAI's shapes, whole or as chunks."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from pagemoe.chat.replies import Reasoning, ReplyParser
from pagemoe.chat.tool_calls import ToolCall
from pagemoe.options import SamplingParams
from pagemoe.serving.http.protocol import MOST_CHOICES, ChatRequest, CompletionRequest, Refusal
from pagemoe.serving.sequence import End, Event, Sequence
from pagemoe.serving.service import Service

Json = dict[str, Any]
_PASSED_ON = {"temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"}


class Exchange:
    """Making one tokenises, and so belongs off the event loop. The rest runs on `loop`."""

    def __init__(
        self, service: Service, name: str, request: ChatRequest | CompletionRequest, loop: asyncio.AbstractEventLoop
    ) -> None:
        self.request, self.sequences = request, list[Sequence]()
        self._service, self._loop, self._events = service, loop, asyncio.Queue[tuple[int, Event]]()
        self._chat = isinstance(request, ChatRequest)
        identifier = ("chatcmpl-" if self._chat else "cmpl-") + uuid.uuid4().hex
        self._head = {"id": identifier, "created": int(time.time()), "model": name}
        self._echoes: list[str] = []
        most = min(MOST_CHOICES, service.scheduler.limits.batch + service.scheduler.limits.queue)
        if request.n * (1 if isinstance(request, ChatRequest) else len(request.prompt)) > most:
            raise Refusal(400, f"a request may ask for at most {most} choices", param="n")
        if isinstance(request, ChatRequest):
            self._add_chat(request)
        else:
            self._add_completions(request)

    def cancel(self) -> None:
        for sequence in self.sequences:
            sequence.cancel()

    async def whole(self) -> Json:
        deltas: list[list[Json]] = [[] for _ in self.sequences]
        reasons = {}
        async for index, delta, reason in self._deltas():
            deltas[index].append(delta)
            reasons[index] = reason
        choices = [self._choice(i, "message", _merged(parts), reasons[i]) for i, parts in enumerate(deltas)]
        return self._object("chat.completion", choices) | {"usage": self._usage()}

    async def chunks(self) -> AsyncIterator[Json]:
        counted = self.request.stream_options.include_usage
        async for index, delta, reason in self._deltas():
            chunk = self._object("chat.completion.chunk", [self._choice(index, "delta", delta, reason)])
            yield chunk | {"usage": None} if counted else chunk
        if counted:
            yield self._object("chat.completion.chunk", []) | {"usage": self._usage()}

    def _add_chat(self, request: ChatRequest) -> None:
        prompts, tools = self._service.prompts, request.tools if request.tool_choice == "auto" else []
        variables = request.chat_template_kwargs
        if request.reasoning_effort is not None:
            if not prompts.template_reads("reasoning_effort", tools):
                message = "this model's chat template has no reasoning_effort"
                raise Refusal(400, message, code="unsupported_parameter", param="reasoning_effort")
            variables = variables | {"reasoning_effort": request.reasoning_effort}
        text = prompts.render([message.model_dump(exclude_none=True) for message in request.messages], tools, variables)
        prompt, limit = prompts.encode(text, rendered=True), request.max_completion_tokens or request.max_tokens
        for _ in range(request.n):
            self._add(prompt, limit, parser=ReplyParser(text, tools), single_call=not request.parallel_tool_calls)

    def _add_completions(self, request: CompletionRequest) -> None:
        for given in request.prompt:
            prompt = self._service.prompts.encode(given, rendered=False) if isinstance(given, str) else given
            for _ in range(request.n):
                self._add(prompt, request.max_tokens, continues_text=True)
                if request.echo:
                    self._echoes.append(given if isinstance(given, str) else self._service.tokenizer.decode(given))

    def _add(self, prompt: list[int], limit: int | None, **options: Any) -> None:
        request, defaults = self.request, self._service.model.generation_config
        # OpenAI's defaults, which sample from every token, unless the model has advice of its own.
        values: Json = {"temperature": None if defaults.do_sample else 1.0}
        params = SamplingParams(
            **values | request.model_dump(include=_PASSED_ON, exclude_none=True),
            max_new_tokens=self._service.prompts.reply_limit(prompt, limit),
            top_k=(defaults.top_k or 0) if request.top_k is None else max(0, request.top_k),
            seed=None if request.seed is None else request.seed + len(self.sequences) % request.n,
            logit_bias={int(token): bias for token, bias in request.logit_bias.items()},
            stop=tuple(filter(None, request.stop)),
        )
        emit = partial(self._emit, len(self.sequences))
        self.sequences.append(self._service.new_sequence(prompt, params, emit, **options))

    def _emit(self, index: int, event: Event) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed, at shutdown
            self._loop.call_soon_threadsafe(self._events.put_nowait, (index, event))

    async def _deltas(self) -> AsyncIterator[tuple[int, Json, str | None]]:
        """Each choice's index, what it adds to its message, and its finish reason once it has one."""
        calls, left = [0] * len(self.sequences), len(self.sequences)
        for index in range(left if self._chat else 0):
            yield index, {"role": "assistant", "content": ""}, None
        for index, text in enumerate(self._echoes):
            yield index, {"content": text}, None
        while left:
            index, event = await self._events.get()
            if isinstance(event, End):
                if event.error is not None:
                    raise event.error
                if event.reason == "cancelled":
                    raise Refusal(499, "the client has gone")
                left -= 1
                yield index, {}, event.reason
            elif isinstance(event, ToolCall):
                call = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": vars(event)}
                yield index, {"tool_calls": [call | {"index": calls[index]}]}, None
                calls[index] += 1
            elif isinstance(event, Reasoning):
                yield index, {"reasoning_content": event.text}, None
            else:
                yield index, {"content": event}, None

    def _object(self, chat_kind: str, choices: list[Json]) -> Json:
        return self._head | {"object": chat_kind if self._chat else "text_completion", "choices": choices}

    def _choice(self, index: int, chat_key: str, message: Json, reason: str | None) -> Json:
        body = {chat_key: message} if self._chat else {"text": message.get("content", "")}
        return {"index": index, **body, "logprobs": None, "finish_reason": reason}

    def _usage(self) -> Json:
        firsts = self.sequences[:: self.request.n]
        prompt = sum(sequence.prompt_length for sequence in firsts)
        completion = sum(sequence.generated for sequence in self.sequences)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(sequence.reused for sequence in firsts)},
        }


def _merged(deltas: list[Json]) -> Json:
    content, reasoning = ("".join(delta.get(key, "") for delta in deltas) for key in ("content", "reasoning_content"))
    calls = [{k: v for k, v in call.items() if k != "index"} for d in deltas for call in d.get("tool_calls", ())]
    message: Json = {"role": "assistant", "content": content or (None if calls else ""), "refusal": None}
    return message | {key: value for key, value in (("reasoning_content", reasoning), ("tool_calls", calls)) if value}
