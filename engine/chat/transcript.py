"""Render a chat for training, and find the assistant's replies in the result.

Few templates mark replies, and many render a turn differently once another follows it. So a reply is found by
rendering the whole chat again with a marker in its place: what stays the same is not the reply.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

from pagemoe.chat.dialect import Dialect
from pagemoe.chat.messages import Chat, Correction, Message
from pagemoe.pager.errors import PagemoeError

_MARKER = "Zq7ReplyMarker7qZ"


class Transcript:
    """One rendered chat."""

    def __init__(self, dialect: Dialect, chat: Chat) -> None:
        self._dialect, self._template = dialect, dialect.template
        self._chat = dialect.adapt(chat)
        self.text = dialect.render(self._chat)
        self.dropped_reasoning = dialect.check(self._chat)
        self.corrections = set(self._chat.corrections)

    def replies(self) -> Iterator[tuple[int, int]]:
        """The character span of each reply that carries loss, from the end of its header to the end of its turn."""
        messages, form = self._chat.messages, self._template.format
        results, end = re.compile(form.results or "(?!)", re.DOTALL), 0
        resumes: int | None = None  # where the turn goes on, after results that are inside it
        for index, message in enumerate(messages[: self._chat.replies[-1] + 1]):
            if message["role"] != "assistant":
                resumes = resumes if message["role"] == "tool" else None
                continue
            before, after = self._around(index)
            start = self._start(index, before, end) if resumes is None else resumes
            answered = index + 1 < len(messages) and messages[index + 1]["role"] == "tool"
            if result := results.search(self.text, start) if answered else None:
                end, resumes = result.span()
                self.corrections.add(Correction.LOSS)
            else:
                end, resumes = self._end(index, after, start), None
                if stop := next((stop for stop in form.stops if self.text.startswith(stop, end)), ""):
                    end += len(stop)
                    self.corrections.add(Correction.LOSS)
            if index in self._chat.replies:
                yield start, end

    def _render(self, messages: list[Message], *, prompt: bool = False) -> str:
        """An altered chat, or "" if the template refuses it."""
        try:
            return self._dialect.render(replace(self._chat, messages=messages), prompt=prompt)
        except PagemoeError:
            return ""

    def _around(self, index: int, *, last: bool = False) -> tuple[str | None, str | None]:
        """The text before and after a marker that replaces this message."""
        messages = self._chat.messages
        marker = _MARKER
        while marker in self.text:
            marker += f"{len(self.text)}{marker}"
        rest = [] if last else messages[index + 1 :]
        parts = self._render([*messages[:index], {"role": "assistant", "content": marker}, *rest]).split(marker)
        if len(parts) == 2:
            return parts[0], parts[1]
        # Turns may not alternate without the calls, but a marker before them still shows where they start.
        parts = self._render([*messages[:index], messages[index] | {"preamble": marker}, *rest]).split(marker)
        return parts[0] if len(parts) == 2 else None, None

    def _start(self, index: int, before: str | None, earliest: int) -> int:
        """Where generation would begin: after the header that a generation prompt adds."""
        earlier = self._chat.messages[:index]
        prompt = self._render(earlier, prompt=True)
        header = prompt[_shared_prefix(prompt, self._render(earlier)) :]
        if header and self.text.startswith(prompt):
            return len(prompt)
        if before is not None and (start := _shared_prefix(before, self.text)) >= earliest:
            found = self.text.rfind(header, earliest, start)
            return self._before_thought(start) if found < 0 else found + len(header)
        if header and (found := self.text.find(header, earliest)) >= 0:
            return found + len(header)
        raise _not_found(index)

    def _before_thought(self, at: int) -> int:
        """A prompt that forbids a thought may share the first characters of the marker that opens one."""
        markers = (thought.opens for thought in self._template.format.thoughts)
        starts = (self.text.find(marker, max(0, at - len(marker) + 1), at + len(marker) - 1) for marker in markers)
        return next((start for start in starts if start >= 0), at)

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
