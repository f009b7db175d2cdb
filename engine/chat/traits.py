"""What a template can take, found by trying small chats on it.

A chat is adapted by these traits and not by its own fate, so that a chat and each start of it are adapted alike: the
model is then served the prompts that it was trained on.
"""

from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import product
from typing import Any

from pagemoe.chat.audit import MarkedChat, Part
from pagemoe.chat.json_values import dump, unpack
from pagemoe.chat.messages import Chat, Message, Tool
from pagemoe.chat.spelling import Spelling
from pagemoe.chat.template import Template, TemplateRefusal

_SYSTEM, _USER, _REPLY = ({"role": role, "content": "a"} for role in ("system", "user", "assistant"))
_END = "Zq7End7qZ"


def _round(count: int = 1, **fields: str) -> list[Message]:
    """A message with calls, and their results."""
    function = {"name": "f", "arguments": {"x": "a"}}
    calls = [{"id": f"call_number_{n}", "type": "function", "function": function} for n in range(count)]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "a"} for call in calls]
    return [{"role": "assistant", "content": "", "tool_calls": calls, **fields}, *results]


class Traits:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._tools_spelling = lru_cache(16)(self._find_tools_spelling)

    @cached_property
    def plain(self) -> Spelling:
        """For chats with no calls."""
        parts = not self._keeps([_USER, _REPLY], Spelling()) and self._keeps([_USER, _REPLY], Spelling(parts=True))
        source = self._template.source
        name = next((name for name in ("reasoning_content", "thinking", "reasoning") if name in source), "thinking")
        return Spelling(parts=parts, reasoning=name)

    @cached_property
    def calls(self) -> Spelling | None:
        """None if the template has no way to print calls, or loses those of a later turn."""
        chat = [_USER, *_round(), _REPLY, _USER, *_round(), _REPLY]
        for strings, ids in product((False, True), ("given", "short", "named")):
            spelling = replace(self.plain, string_arguments=strings, ids=ids)  # type: ignore[arg-type]
            if self._keeps(chat, spelling) and "{'x" not in self._render(chat, spelling):  # no Python for JSON
                return spelling if self._repeats_header(spelling) else None
        return None

    @cached_property
    def system(self) -> bool:
        """Mistral's templates print it only if the user speaks last, and so never in training."""
        return all(self._keeps([_SYSTEM, *chat]) or not self._keeps(chat) for chat in ([_USER], [_USER, _REPLY]))

    @cached_property
    def second_system(self) -> bool:
        return self._keeps([_SYSTEM, _SYSTEM, _USER])

    @cached_property
    def late_system(self) -> bool:
        return all(
            self._keeps([*start, _USER, *middle, _SYSTEM, _USER])
            for start, middle in product(([], [_SYSTEM]), ([], [_REPLY]))
        )

    @cached_property
    def second_user(self) -> bool:
        return self._keeps([_USER, _USER])

    @cached_property
    def empty_reply(self) -> bool:
        return self._keeps([_USER, _REPLY | {"content": ""}, _USER])

    @cached_property
    def results(self) -> bool:
        return self.calls is not None or self._keeps([_USER, _REPLY, _round()[1], _REPLY])

    @cached_property
    def user_after_result(self) -> bool:
        return self.calls is None or self._keeps([_USER, *_round(), _USER], self.calls)

    @cached_property
    def parallel_calls(self) -> bool:
        return self._keeps([_USER, *_round(2), _REPLY], self.calls)

    @cached_property
    def text_with_calls(self) -> bool:
        """Whether a message's text stays beside its calls, before their results."""
        said, result = _round(content=_END, reasoning_content="a")
        text = self._render([_USER, said, result | {"content": "Zq7Result7qZ"}, _REPLY], self.calls)
        return 0 <= text.find(_END) < text.find("Zq7Result7qZ")

    @cached_property
    def end_tokens(self) -> list[str]:
        """The special tokens that close the assistant's turn."""
        template, form = self._template, self._template.format
        after = self._render([_USER, _REPLY | {"content": _END}]).partition(_END)[2]
        closer = template.special.match(after.lstrip())
        # One that also closes a thought does not end the turn.
        closers = [closer[0]] if closer and closer[0] not in (thought.closes for thought in form.thoughts) else []
        return [token for token in dict.fromkeys([*closers, *form.stops]) if token in template.special_tokens]

    def tools(self, tools: list[Tool]) -> tuple[str | None, frozenset[int]]:
        """How to spell these tools, or None if the template has no place for any; and those it does not print whole."""
        return self._tools_spelling(dump(tools))

    def _find_tools_spelling(self, text: str) -> tuple[str | None, frozenset[int]]:
        tools, found = unpack(text, "tools"), []
        for style in ("given", "complete", "flat"):
            spelling = replace(self.plain, tools=style)
            marked = MarkedChat(Chat(messages=[_USER], tools=tools))
            missing = self._missing(marked, spelling)
            if missing is not None and len(missing) < len(marked.missing_from("")) - 1:
                found.append((style, frozenset(part.index for part in missing if part.kind == "tool")))
                if not missing:
                    break
        return min(found, key=lambda pair: len(pair[1]), default=(None, frozenset(range(len(tools)))))

    def _repeats_header(self, spelling: Spelling) -> bool:
        """DeepSeek-V3's template opens only the first group of calls in a chat."""
        opens = self._template.format.syntax.opens.strip()
        once, twice = (self._render([_USER, *_round(), _REPLY] * n, spelling).count(opens) for n in (1, 2))
        return not opens or not once or twice > once

    def _keeps(self, messages: list[Message], spelling: Spelling | None = None) -> bool:
        missing = self._missing(MarkedChat(Chat(messages=messages)), spelling or self.plain)
        return missing is not None and all(part.kind == "reasoning" for part in missing)

    def _missing(self, marked: MarkedChat, spelling: Spelling) -> list[Part] | None:
        try:
            return marked.missing_from(spelling.render(self._template, marked.chat))
        except TemplateRefusal:
            return None

    def _render(self, messages: list[Message], spelling: Spelling | None = None, **fields: Any) -> str:
        try:
            return (spelling or self.plain).render(self._template, Chat(messages=messages, **fields))
        except TemplateRefusal:
            return ""
