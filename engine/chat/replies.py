"""Splitting a streamed reply into reasoning, content and tool calls."""

import json
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from pagemoe.chat.formats import ReplyFormat
from pagemoe.chat.json_values import Json
from pagemoe.chat.messages import Tool
from pagemoe.chat.syntaxes import CallSyntax
from pagemoe.chat.tool_calls import CallReader, ToolCall
from pagemoe.pager.errors import PagemoeError

_REASONING_FIELDS = ("reasoning", "thinking")  # how their names start
_CALL_ENDS = frozenset(">]})")  # a call can become whole only with one of these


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
    """The result does not depend on how the text is cut up. A reply with no markers passes through unchanged.

    transformers' response parser finds the regions, by the tokenizer's own template or else by the format's.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        form: ReplyFormat,
        prompt: str,
        tools: Sequence[Tool] = (),
        *,
        constrained: bool = False,
    ) -> None:
        """A `constrained` reply was held to the format, so it is read by that."""
        self._tokenizer, self._format = tokenizer, form
        self._syntaxes = () if not tools else (form.syntax,) if constrained else form.syntaxes
        self._reader = CallReader(tools, constrained=constrained)
        self._own: Json | None = None if constrained else getattr(tokenizer, "response_template", None)
        self._call: str | None = None  # the text from the start of a call that is not whole yet
        self._called: CallSyntax | None = None
        self._unparsed = ""  # of a structured region of the tokenizer's own template
        self._held = ""  # white space, which is layout if a marker follows
        self._trim = False  # whether a marker precedes
        template = self._own or form.response_template(self._syntaxes)
        self._markers = json.dumps(template, ensure_ascii=False).replace("\\", "")
        thought = form.open_thought(prompt)
        self._regions = self._open(template, prompt if self._own else thought.opens + " " if thought else "")
        self._trim = bool(self._regions.initial_events)

    def reads(self, token: str) -> bool:
        """Whether it must be shown this special token's text. Others are left out of a reply."""
        wrappers = self._called.wrappers.replace("\\", "") if self._called else ""
        return self._call is not None or token.replace('"', "") in self._markers.replace('"', "") + wrappers

    def feed(self, text: str, *, final: bool = False) -> Iterator[Piece]:
        rest: str | None = text
        while rest is not None:
            rest = yield from (self._read_regions if self._call is None else self._read_call)(rest, final)
        if final and self._held and not self._trim:
            yield self._held

    def _open(self, template: Json, prefix: str = "") -> Any:
        try:
            return self._tokenizer.get_response_parser(template, prefix=prefix)
        except (ValueError, TypeError) as error:
            raise PagemoeError(f"the tokenizer's response_template cannot be used: {error}") from error

    def _read_regions(self, text: str, final: bool) -> Generator[Piece, None, str | None]:
        """Returns any text that is for the reader of calls."""
        if self._own:
            yield from self._read_own(text, final)
            return None
        events = self._regions.feed(text)
        if final or any(event["field"] == "call" for event in events):
            events += self._regions.finalize()[1]
        for event in events:
            if event["field"] != "call":
                yield from self._text_of(event)
            elif event["type"] == "region_close":
                self._call = ""
                return "".join(event["value"])
        return None

    def _read_call(self, text: str, final: bool) -> Generator[Piece, None, str | None]:
        """Returns the text that follows the call, once that is known."""
        self._call = written = (self._call or "") + text
        if not final and _CALL_ENDS.isdisjoint(text):
            return None
        syntax, opener = next((each, m) for each in self._syntaxes if (m := each.opening.match(written)))
        if found := self._reader.read(syntax, written, final=final):
            calls, end = found
            self._called, self._held, self._trim = syntax, "", True
            yield from calls
        elif final:  # one that cannot be read is shown as it was written
            end, self._called = opener.end(), None
            yield from self._shown(written[:end], str)
        else:
            return None
        self._call = None
        self._regions = self._open(self._format.response_template(self._syntaxes, start=False, called=self._called))
        return written[end:]

    def _read_own(self, text: str, final: bool) -> Iterator[Piece]:
        """A character at a time, since the parser raises for a broken call, and with that forgets what it had read."""
        for step in [*text, None] if final else text:
            self._unparsed += step or ""
            try:
                for event in self._regions.finalize()[1] if step is None else self._regions.feed(step):
                    if event["field"] != "tool_calls":
                        self._unparsed = "" if event["type"] != "region_open" else self._unparsed
                        yield from self._text_of(event)
                    elif event["type"] == "region_close":
                        if not self._syntaxes:
                            raise ValueError("a call with no tools is text")
                        yield from self._reader.calls_in(event["value"])
                        self._unparsed, self._held, self._trim = "", "", True
            except (ValueError, KeyError, RecursionError):
                yield from self._shown(self._unparsed, str)
                self._unparsed, self._regions = "", self._open(self._own or {})

    def _text_of(self, event: Json) -> Iterator[Piece]:
        reasoning = event["field"].startswith(_REASONING_FIELDS)
        if event["type"] == "region_chunk":
            yield from self._shown(event["text"], Reasoning if reasoning else str)
        elif event["field"] != "content":
            self._held, self._trim = "", True

    def _shown(self, text: str, kind: type[str] | type[Reasoning]) -> Iterator[Piece]:
        self._held += text
        if shown := self._held.rstrip():
            self._held, shown = self._held[len(shown) :], shown.lstrip() if self._trim else shown
            self._trim = False
            yield kind(shown)
