"""Messages and text to tokens, within a context."""

import re
import sys
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase

from pagemoe.chat.dialect import Dialects
from pagemoe.chat.formats import ReplyFormat, format_of
from pagemoe.chat.json_values import Json
from pagemoe.chat.messages import Chat, Tool
from pagemoe.chat.normaliser import Normaliser
from pagemoe.chat.replies import ReplyParser
from pagemoe.chat.template import TemplateRefusal
from pagemoe.pager.errors import PagemoeError

_CHARACTERS_PER_TOKEN = 8  # more than most text has
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_COMMON_EFFORTS = ("low", "medium", "high")


class TooLong(PagemoeError):
    """A prompt would not leave room for a reply in the context."""


class Prompts:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, context: int = sys.maxsize) -> None:
        self._tokenizer, self._context = tokenizer, context
        self.has_template = bool(tokenizer.chat_template)
        self._dialects = Dialects(tokenizer)

    @cached_property
    def end_tokens(self) -> list[int]:
        """Those that close the assistant's turn."""
        return self._dialects.end_tokens() if self.has_template else []

    def source(self, tools: Sequence[Tool] = ()) -> str:
        return self._dialects.choose(tools).template.source if self.has_template else ""

    def render(
        self, messages: list[Json], tools: Any = (), variables: Mapping[str, Any] = {}, *, continues: bool = False
    ) -> str:
        """The text that the assistant's next turn follows. Messages and tools may be in any spelling.

        If it `continues`, the last message is the start of that turn.
        """
        normaliser = Normaliser(tools, empty_replies=True)
        chat = Chat(messages=normaliser.messages(messages), tools=normaliser.tools, variables=variables)
        if not self.has_template:
            return _plain_text(chat)
        start = chat.messages.pop() if continues else {"role": "assistant", "content": ""}
        if start["role"] != "assistant" or "tool_calls" in start:
            raise PagemoeError("only a last message from the assistant, with no tool calls, can be continued")
        dialect = self._dialects.choose(chat.tools)
        adapted = dialect.adapt(chat)
        text = dialect.render(adapted, prompt=True)
        dialect.check(adapted, prompt=True)
        if not start["content"]:
            return text
        thought = dialect.template.format.open_thought(text)
        return text + (thought.closes if thought else "") + dialect.template.format.answer + start["content"]

    def format(self, prompt: str, tools: Sequence[Tool] = ()) -> ReplyFormat:
        return format_of(self.source(tools), prompt)

    def parser(self, prompt: str, tools: Sequence[Tool] = (), *, constrained: bool = False) -> ReplyParser:
        """For the reply to a rendered prompt."""
        return ReplyParser(self._tokenizer, self.format(prompt, tools), prompt, tools, constrained=constrained)

    def thinking(self, effort: str | None, tools: Sequence[Tool] = ()) -> Json:
        """The template's variables for a reasoning effort: its switch, and the nearest level that it takes."""
        if effort is None or not self.has_template:
            return {}
        template = self._dialects.choose(tools).template
        source = template.source
        variables: Json = {name: effort != "none" for name in ("enable_thinking", "thinking") if name in template.reads}
        if "reasoning_effort" not in template.reads or (variables and effort == "none"):
            return variables
        # A template that names no levels prints any, and its model knows the common three.
        levels = [level for level in EFFORTS if re.search(rf"['\"]{level}['\"]", source) or level in _COMMON_EFFORTS]
        for level in sorted(levels, key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(effort) - 0.1)):
            try:
                self.render([{"role": "user", "content": "a"}], variables=variables | {"reasoning_effort": level})
            except TemplateRefusal:
                continue
            return variables | {"reasoning_effort": level}
        return variables

    def encode(self, text: str, *, rendered: bool) -> list[int]:
        """A huge text is refused from its start alone, since tokenising all of it takes seconds and gigabytes."""
        tokenizer, size = self._tokenizer, _CHARACTERS_PER_TOKEN * max(self._context, 1024)
        while size < len(text):
            if len(tokenizer(text[:size], verbose=False)["input_ids"]) > 2 * self._context:
                raise TooLong(f"the prompt is far longer than the context of {self._context} tokens")
            size *= 2
        if rendered and self.has_template:  # the template writes any BOS itself
            return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        has_bos = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
        # With nothing to continue, start a new document.
        start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        return tokenizer(text, add_special_tokens=not has_bos, verbose=False)["input_ids"] or [start]

    def reply_limit(self, prompt: Sequence[int], wanted: int | None) -> int:
        """`wanted` tokens, or all that the context leaves if that is fewer or `wanted` is None."""
        if not prompt:
            raise PagemoeError("the prompt has no tokens")
        room = self._context - len(prompt)
        if room < (wanted != 0):
            needs = f"{len(prompt)} for the prompt" + " and 1 for the reply" * (wanted != 0)
            raise TooLong(f"the context is {self._context} tokens, but this needs {needs}")
        return room if wanted is None else min(wanted, room)

    def first_turn(self, text: str, system: str | None, variables: Mapping[str, Any]) -> str:
        """A user's first message, rendered."""
        messages = [{"role": "system", "content": system}] * (system is not None) + [{"role": "user", "content": text}]
        try:
            return self.render(messages, variables=variables)
        except PagemoeError as error:
            raise PagemoeError(f"{error}; try --raw") from error


def _plain_text(chat: Chat) -> str:
    """With no template, the model continues the messages, a line each."""
    if chat.tools:
        raise PagemoeError("this model has no chat template, and so no place for tools")
    write = format_of("").syntax.write
    calls = (write([call["function"] for call in message.get("tool_calls", ())]) for message in chat.messages)
    return "\n".join(message["content"] + written for message, written in zip(chat.messages, calls, strict=True))
