"""Splitting a streamed reply into reasoning, content and tool calls, by the markers that models write."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pagemoe.chat.tool_calls import ToolCall, parse_tool_calls

_THOUGHTS = {"<think>": "</think>", "Here is my thought process:": "Here is my response:"}  # the second is Granite's
_WRAPPERS = ("<response>", "</response>")  # Granite's, around the answer that follows a thought
_CALL_STARTS, _CALL_END = ("<tool_call>", "<|tool_call|>"), "</tool_call>"
# gpt-oss writes messages, each with a header that names its channel and any tool that it is for.
_HEADER_STARTS, _HEADER_END, _MESSAGE_END = ("<|start|>", "<|channel|>"), "<|message|>", "<|end|>"
_RECIPIENT = re.compile(r"to=functions\.([\w.-]+)")


@dataclass(frozen=True)
class Reasoning:
    text: str


Piece = str | Reasoning | ToolCall


def split_at(text: str, markers: Iterable[str], *, final: bool) -> tuple[str, str | None, str]:
    """The text before the first marker, that marker, and the rest. With none, the rest is what may yet become one."""
    markers = list(markers)
    if found := [(at, marker) for marker in markers if (at := text.find(marker)) >= 0]:
        at, marker = min(found)
        return text[:at], marker, text[at + len(marker) :]
    starts = range(len(text) if final else max(0, len(text) - max(map(len, markers), default=0)), len(text))
    at = next((at for at in starts if any(marker.startswith(text[at:]) for marker in markers)), len(text))
    return text[:at], None, text[at:]


class ReplyParser:
    """The result does not depend on how the text is cut up. A reply with no markers passes through unchanged."""

    def __init__(self, prompt: str, tools: Sequence[dict[str, Any]] = ()) -> None:
        self._tools = tools
        # Granite's words and tags are markers only where its system prompt asks for them. Elsewhere they are text.
        system = prompt.partition("<|end_of_text|>")[0] if prompt.startswith("<|start_of_role|>system") else ""
        self._openers = [opener for opener in _THOUGHTS if opener == "<think>" or opener in system]
        wrappers = _WRAPPERS if "<think>" in system and "<response>" in system else ()
        self._channels = prompt.endswith("<|start|>assistant")
        self._in_content = [*(_CALL_STARTS if tools else ()), *wrappers]
        self._state, self._ends = "start", self._in_content
        self._unread = self._held = self._opener = ""
        self._recipient: str | None = None
        self._trim = False  # white space next to a marker is layout, and belongs to neither side
        if self._channels:
            self._enter("header", [_HEADER_END])
        elif prompt.rstrip().endswith("<think>"):
            self._enter("reasoning", ["</think>"])

    @property
    def markers(self) -> list[str]:
        """What it must be shown, even where the tokenizer counts it as a special token."""
        if self._channels:
            return [*_HEADER_STARTS, _HEADER_END, _MESSAGE_END, "<|constrain|>"]
        return ["<think>", "</think>", *self._in_content, *([_CALL_END] if self._tools else [])]

    def feed(self, text: str, *, final: bool = False) -> Iterator[Piece]:
        self._unread += text
        if self._state == "start" and not self._begin(final):
            return
        while True:
            before, marker, self._unread = split_at(self._unread, self._ends, final=final)
            yield from self._read(before)
            if marker is None:
                break
            yield from self._close(marker)
            self._follow(marker)
        if final:
            yield from self._close("")

    def _begin(self, final: bool) -> bool:
        """Reasoning can only open a reply. False while it is too early to tell."""
        text = self._unread.lstrip()
        if opener := next((opener for opener in self._openers if text.startswith(opener)), None):
            self._unread = text.removeprefix(opener)
            self._enter("reasoning", [_THOUGHTS[opener]])
        elif final or not any(opener.startswith(text) for opener in self._openers):
            self._state = "content"
        return self._state != "start"

    def _enter(self, state: str, ends: list[str]) -> None:
        self._state, self._ends, self._held, self._trim = state, ends, "", True

    def _read(self, text: str) -> Iterator[Piece]:
        self._held += text
        if self._state in ("content", "reasoning") and (shown := self._held.rstrip()):
            self._held, shown = self._held[len(shown) :], shown.lstrip() if self._trim else shown
            self._trim = False
            yield shown if self._state == "content" else Reasoning(shown)

    def _close(self, marker: str) -> Iterator[Piece]:
        if self._state == "call":  # one that cannot be read is shown as it was written
            written = self._opener + self._held + marker * (marker == _CALL_END)
            calls = parse_tool_calls(self._held, self._tools, self._recipient)
            yield from calls if calls else [written]
        elif self._state == "content" and self._held and not marker and not self._trim:
            yield self._held

    def _follow(self, marker: str) -> None:
        if marker in _CALL_STARTS:
            self._opener = marker
            self._enter("call", [_CALL_END, *_CALL_STARTS])
        elif marker == _HEADER_END:
            recipient = _RECIPIENT.search(self._held)
            self._recipient = recipient[1] if recipient else None
            state = "call" if recipient else "reasoning" if "analysis" in self._held else "content"
            self._enter(state, [_MESSAGE_END, *_HEADER_STARTS])
        elif self._channels:
            self._enter("header", [_HEADER_END])
        else:
            self._enter("content", self._in_content)
