"""Render a chat with the tokenizer's template, and find the assistant's replies in the result.

Few templates mark replies, and many render a turn differently once another follows it. So a reply is found by
rendering the whole chat again with a marker in its place: what stays the same is not the reply.
"""

import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from transformers import PreTrainedTokenizerBase

from pagemoe.chat.messages import Chat, Message
from pagemoe.pager.errors import PagemoeError

_MARKER = "Zq7ReplyMarker7qZ"
# transformers hands templates plain data only, so the stopped clock is a macro over a table of formatted fields.
_CLOCK = (
    "{% macro strftime_now(format) %}{% set parts = format.split('%') %}{{ parts[0] }}"
    "{% for part in parts[1:] %}{% set code = part[:2] if part[:1] == '-' else part[:1] %}"
    "{{ pagemoe_clock[code] if code in pagemoe_clock else '%' ~ code }}{{ part[code | length :] }}"
    "{% endfor %}{% endmacro %}\n"
)


class Template:
    """A tokenizer's chat template, with its clock stopped at `now`."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, now: datetime) -> None:
        self._tokenizer = tokenizer
        self._clock = _clock_fields(now)
        tokens = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        tokens = (tokens | set(tokenizer.all_special_tokens)) - {""}
        self.special = re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))))

    def render(self, messages: list[Message], tools: Any, *, prompt: bool = False) -> str:
        try:
            source = self._tokenizer.get_chat_template(tools=tools)
            clock = {"chat_template": _CLOCK + source, "pagemoe_clock": self._clock} if "strftime_now" in source else {}
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=prompt, **clock
            )
        except Exception as error:  # a template is a program, and can fail in any way
            reason = " ".join(str(error).split())[:200]
            raise PagemoeError(f"the model's chat template refuses this chat ({reason}); change the record") from None


class Transcript:
    """One rendered chat."""

    def __init__(self, template: Template, chat: Chat) -> None:
        self.text = template.render(chat.messages, chat.tools)
        self._template = template
        self._chat = chat
        self._check_tool_calls()

    def replies(self) -> Iterator[tuple[int, int]]:
        """The character span of each reply that carries loss, from the end of its header to the end of its turn."""
        end = 0
        for index, message in enumerate(self._chat.messages[: self._chat.replies[-1] + 1]):
            if message["role"] == "assistant":
                before, after = self._around(index)
                start = self._start(index, before, end)
                end = self._end(index, after, start)
                if index in self._chat.replies:
                    yield start, end

    def _render(self, messages: list[Message], *, prompt: bool = False) -> str:
        """An altered chat, or "" if the template refuses it."""
        try:
            return self._template.render(messages, self._chat.tools, prompt=prompt)
        except PagemoeError:
            return ""

    def _check_tool_calls(self) -> None:
        bare = [{key: value for key, value in item.items() if key != "tool_calls"} for item in self._chat.messages]
        if bare != self._chat.messages and self._render(bare) == self.text:
            raise PagemoeError("the model's chat template ignores 'tool_calls'; write the calls in 'content' instead")

    def _around(self, index: int, *, last: bool = False) -> tuple[str, str] | tuple[None, None]:
        """The text before and after a marker that replaces this message."""
        messages = self._chat.messages
        marker = _MARKER
        while marker in self.text:
            marker += f"{len(self.text)}{marker}"
        rest = [] if last else messages[index + 1 :]
        parts = self._render([*messages[:index], {"role": "assistant", "content": marker}, *rest]).split(marker)
        return (parts[0], parts[1]) if len(parts) == 2 else (None, None)

    def _start(self, index: int, before: str | None, earliest: int) -> int:
        """Where generation would begin: after the header that a generation prompt adds."""
        earlier = self._chat.messages[:index]
        prompt = self._render(earlier, prompt=True)
        header = prompt[_shared_prefix(prompt, self._render(earlier)) :]
        if header and self.text.startswith(prompt):
            return len(prompt)
        if before is not None and (start := _shared_prefix(before, self.text)) >= earliest:
            found = self.text.rfind(header, earliest, start)
            return start if found < 0 else found + len(header)
        if header and (found := self.text.find(header, earliest)) >= 0:
            return found + len(header)
        raise _not_found(index)

    def _end(self, index: int, after: str | None, start: int) -> int:
        if after is not None and self.text.endswith(after, start):
            return len(self.text) - len(after) + self._closing_length(index, after)
        # A tool call can end with a token of its own, or change how later turns are rendered.
        closers = self._template.special.findall(self._render(self._chat.messages[: index + 1]))
        if closers and (found := self.text.find(closers[-1], start)) >= 0:
            return found + len(closers[-1])
        raise _not_found(index)

    def _closing_length(self, index: int, after: str) -> int:
        """How much of the text after a reply ends its turn."""
        special = self._template.special.search(after)
        if special and not after[: special.start()].strip():
            return special.end()
        # The turn ends in ordinary text, if at all: whatever also follows it when it is the last.
        closing = self._around(index, last=True)[1] or ""
        closing = closing[: _shared_prefix(closing, after)]
        special = self._template.special.search(closing)
        return special.end() if special else len(closing.rstrip())


def _clock_fields(now: datetime) -> dict[str, str]:
    """Each strftime code with its value. Windows has no %-d and its like, so those are made here."""
    fields = {code: now.strftime(f"%{code}") for code in "aAbBcdDeFHIjmMpRSTuwxXyYzZ"}
    return fields | {f"-{code}": str(int(fields[code])) for code in "dHIjmMS"}


def _not_found(index: int) -> PagemoeError:
    return PagemoeError(f"cannot find message {index + 1} in the chat template's output; change or remove the record")


def _shared_prefix(first: str, second: str) -> int:
    """The length of the common prefix, by bisection: comparing slices is far faster than a loop over characters."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first.startswith(second[low:middle], low):
            low = middle
        else:
            high = middle - 1
    return low
