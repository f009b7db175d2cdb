"""One request's sequences, and their events. Every API is a translation onto this."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from pagemoe.chat.grammar import Demands
from pagemoe.chat.json_values import Json
from pagemoe.chat.messages import Tool
from pagemoe.chat.normaliser import BadMessage, Normaliser
from pagemoe.options import SamplingParams
from pagemoe.serving.constraints import Constraint, UnusableSchema
from pagemoe.serving.http.protocol import MOST_CHOICES, ChatRequest, CompletionRequest, Refusal
from pagemoe.serving.sequence import End, Event, Sequence
from pagemoe.serving.service import Service

KEEP_ALIVE_SECONDS = 10
_PASSED_ON = {"temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"}


@dataclass(frozen=True)
class Usage:
    prompt: int
    cached: int
    generated: int
    reasoning: int


class Exchange:
    """Making one tokenises, and so belongs off the event loop. The rest runs on `loop`."""

    def __init__(
        self, service: Service, request: ChatRequest | CompletionRequest, loop: asyncio.AbstractEventLoop
    ) -> None:
        self.request, self.service, self.sequences = request, service, list[Sequence]()
        self._loop, self._events = loop, asyncio.Queue[tuple[int, Event]]()
        most = min(MOST_CHOICES, service.scheduler.limits.batch + service.scheduler.limits.queue)
        if request.n * (1 if isinstance(request, ChatRequest) else len(request.prompt)) > most:
            raise Refusal(400, f"a request may ask for at most {most} choices", param="n")
        if isinstance(request, ChatRequest):
            self._add_chat(request)
        else:
            self._add_completions(request)

    @property
    def usage(self) -> Usage:
        firsts = self.sequences[:: self.request.n]
        return Usage(
            prompt=sum(sequence.prompt_length for sequence in firsts),
            cached=sum(sequence.reused for sequence in firsts),
            generated=sum(sequence.generated for sequence in self.sequences),
            reasoning=sum(sequence.reasoning_tokens for sequence in self.sequences),
        )

    def cancel(self) -> None:
        for sequence in self.sequences:
            sequence.cancel()

    async def events(self) -> AsyncIterator[tuple[int, Event] | None]:
        """Each event with its choice's index, until all have ended; and None after each long silence."""
        left = len(self.sequences)
        while left:
            try:
                async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                    index, event = await self._events.get()
            except TimeoutError:
                yield None
                continue
            if isinstance(event, End):
                if isinstance(event.error, UnusableSchema):
                    raise Refusal(400, str(event.error))
                if event.error is not None:
                    raise event.error
                if event.reason == "cancelled":
                    raise Refusal(499, "the client has gone")
                left -= 1
            yield index, event

    def _add_chat(self, request: ChatRequest) -> None:
        service, (text, tools) = self.service, render(self.service, request)
        prompt = service.prompts.encode(text, rendered=True)
        limit = service.prompts.reply_limit(prompt, request.max_completion_tokens or request.max_tokens)
        constraint = self._constraint(request, text, tools)
        if request.logprobs:
            service.tokens.prepare()
        for _ in range(request.n):
            self._add(
                prompt,
                limit,
                parser=service.prompts.parser(text, tools, constrained=constraint is not None),
                constraint=constraint and constraint.copy(),
                end_tokens=service.prompts.end_tokens,
                single_call=not request.parallel_tool_calls,
                top_logprobs=request.top_logprobs if request.logprobs else None,
            )

    def _constraint(self, request: ChatRequest, text: str, tools: list[Tool]) -> Constraint | None:
        name, schema = request.forced_name, request.response_format.wanted
        must_call = name is not None or request.tool_choice == "required"
        allowed = [tool for tool in tools if name in (None, tool["function"]["name"])]
        if must_call and not allowed:
            missing = "tools" if name is None else f"a tool named {name[:60]!r}"
            raise Refusal(400, f"tool_choice needs {missing}", param="tool_choice")
        if not must_call and schema is None and not any(tool["function"].get("strict") for tool in tools):
            return None
        many = request.parallel_tool_calls and name is None
        demands, prompts = (
            Demands(schema=schema, tools=allowed, must_call=must_call, many_calls=many),
            self.service.prompts,
        )
        return self.service.tokens.constrain(demands, prompts.format(text, tools), text, prompts.source(tools))

    def _add_completions(self, request: CompletionRequest) -> None:
        prompts, scored = self.service.prompts, request.logprobs is not None
        if scored:
            self.service.tokens.prepare()
        for given in request.prompt:
            prompt = prompts.encode(given, rendered=False) if isinstance(given, str) else given
            options = {"top_logprobs": request.logprobs, "scores_prompt": scored and request.echo}
            for _ in range(request.n):
                self._add(prompt, prompts.reply_limit(prompt, request.max_tokens), continues_text=True, **options)

    def _add(self, prompt: list[int], limit: int, **options: Any) -> None:
        request, defaults = self.request, self.service.model.generation_config
        # OpenAI's defaults, which sample from every token, unless the model has advice of its own.
        values: Json = {"temperature": None if defaults.do_sample else 1.0}
        params = SamplingParams(
            **values | request.model_dump(include=_PASSED_ON, exclude_none=True),
            max_new_tokens=limit,
            top_k=(defaults.top_k or 0) if request.top_k is None else max(0, request.top_k),
            seed=None if request.seed is None else request.seed + len(self.sequences) % request.n,
            logit_bias={int(token): bias for token, bias in request.logit_bias.items()},
            stop=tuple(filter(None, request.stop)),
        )
        emit = partial(self._emit, len(self.sequences))
        self.sequences.append(self.service.new_sequence(prompt, params, emit, **options))

    def _emit(self, index: int, event: Event) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed, at shutdown
            self._loop.call_soon_threadsafe(self._events.put_nowait, (index, event))


def render(service: Service, request: ChatRequest) -> tuple[str, list[Tool]]:
    """A chat's prompt, and the tools that it offers."""
    prompts, tools = service.prompts, Normaliser(request.tools or request.functions).tools
    tools = [] if (request.tool_choice, request.function_call) in (("none", None), ("auto", "none")) else tools
    variables = prompts.thinking(request.reasoning_effort, tools) | request.chat_template_kwargs
    try:
        text = prompts.render(request.messages, tools, variables, continues=request.continue_final_message)
    except BadMessage as error:
        param = f"messages[{error.index}]"
        raise Refusal(400, f"{param}: {error}", code="value_error", param=param) from None
    return text, tools
