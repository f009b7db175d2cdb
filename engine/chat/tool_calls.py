"""Reading the tool calls that a model wrote.

Arguments may hold any text, closing tags too, so a call is read from its start rather than cut at a marker. A reader
that accepts part of a stream gives the same answer for all of it; where more text could change that, it waits.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pagemoe.chat.json_values import SURROGATE, Json, Schema, find_problem
from pagemoe.chat.literals import JSON, cast, from_text, read_literal, skip_space, unescaped
from pagemoe.chat.messages import Tool
from pagemoe.chat.syntaxes import NAME, CallSyntax

_PYTHON_CALL = re.compile(rf"[\s,]*({NAME})\(")
_PYTHON_KEY = re.compile(r"[\s,]*([^\s=,()'\"]+)\s*=\s*")
_PYTHON_CLOSE = re.compile(r"[\s,]*\)")
_PYTHON_END = re.compile(r"[\s,]*(?:\]|</function_calls>)")
# Some templates do not escape quotes, so a string ends at the quote that an argument or the call's end follows.
_PYTHON_STRING = re.compile(r"""(['"])((?:\\.|[^\\])*?)\1(?=\s*,\s*[\w.-]+\s*=|\s*\)[ \t]*[,\]\n<])""", re.DOTALL)
_CDATA = re.compile(r"<!\[CDATA\[(.*)\]\]>", re.DOTALL)
_ANNOTATIONS = {"type", "description", "title", "default", "examples", "anyOf", "nullable", "$ref"}


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # a JSON object


def plain_text(schema: Schema) -> bool:
    """Whether a constrained call spells this parameter as bare text. It spells any other as JSON."""
    free = all(node.keys() <= _ANNOTATIONS for node in schema.options())
    return free and schema.kinds - {"null"} == {"string"}


def listed_text(schema: Schema) -> list[str]:
    """The strings that a parameter is chosen from, which a constrained call also spells bare."""
    choices = schema.node.get("enum")
    simple = schema.node.keys() <= {"enum", "type", "description", "title", "default"} and isinstance(choices, list)
    return choices if simple and choices and all(isinstance(c, str) and "<" not in c for c in choices) else []


class CallReader:
    def __init__(self, tools: Sequence[Tool], *, constrained: bool = False) -> None:
        """A `constrained` call is well formed, so no tag in it is taken for missing."""
        functions = (tool["function"] for tool in tools)
        self._parameters = {each["name"]: Schema(each.get("parameters")).properties for each in functions}
        self._constrained = constrained

    def read(self, syntax: CallSyntax, text: str, *, final: bool) -> tuple[list[ToolCall], int] | None:
        """The calls that `text` opens with, and where they end. None if they are broken, or not whole yet."""
        if (opener := syntax.opening.match(text)) is None:
            return None
        try:
            if syntax.body == "tags":
                arguments, end = self._tags(syntax, opener[1], text, opener.end(), final)
                return [_call(opener[1], arguments)], end
            found: Any
            if syntax.body == "python":
                found, end = self._python(text, opener.end(), final)
            else:
                found, end = (read_literal if syntax.body == "braces" else JSON.raw_decode)(text, opener.end() - 1)
                found = found if syntax.body == "call" else {"name": opener[1], "arguments": found}
            return self.calls_in(found), end
        except (ValueError, RecursionError):
            return None

    def calls_in(self, found: Any) -> list[ToolCall]:
        """A parsed call, or a list of them. Raises ValueError for anything else."""
        calls = []
        for item in found if isinstance(found, list) and found else [found]:
            item = item.get("function", item) if isinstance(item, dict) else None
            if not isinstance(item, dict) or not isinstance(name := item.get("name"), str):
                raise ValueError("a call needs a name")
            arguments: Any = next((item[key] for key in ("arguments", "parameters", "args") if item.get(key)), {})
            arguments = json.loads(arguments, strict=False) if isinstance(arguments, str) else arguments
            if not isinstance(arguments, dict):
                raise ValueError("a call's arguments are an object")
            declared = self._parameters.get(name, {})
            calls.append(_call(name, {key: cast(value, declared.get(key)) for key, value in arguments.items()}))
        return calls

    def _python(self, text: str, at: int, final: bool) -> tuple[list[Json], int]:
        calls: list[Json] = []
        while not (end := _PYTHON_END.match(text, at)):
            if final and not text[at:].strip():
                return calls, len(text)
            head, arguments = _expect(_PYTHON_CALL, text, at), {}
            at = head.end()
            while not (close := _PYTHON_CLOSE.match(text, at)):
                key = _expect(_PYTHON_KEY, text, at)
                arguments[key[1]], at = self._python_value(text + "\n" * final, key.end())
            calls.append({"name": head[1], "arguments": arguments})
            at = close.end()
        return calls, end.end()

    def _python_value(self, text: str, at: int) -> tuple[Any, int]:
        if self._constrained or not text.startswith(("'", '"'), at):
            return read_literal(text, at)
        string = _expect(_PYTHON_STRING, text, at)
        try:
            return json.loads(string[0], strict=False), string.end()
        except ValueError:
            return unescaped(string[2]), string.end()

    def _tags(self, syntax: CallSyntax, name: str, text: str, at: int, final: bool) -> tuple[Json, int]:
        arguments: Json = {}
        declared, keys = self._parameters.get(name, {}), re.compile(syntax.key)
        padding = "\n" * ("\n$VALUE\n" in syntax.argument)
        while not (end := re.compile(syntax.call_end).match(text, at := skip_space(text, at))):
            if final and arguments and at == len(text):
                return arguments, at
            key = _expect(keys, text, at)
            schema, at = declared.get(key[1]), key.end()
            said = key[2] if keys.groups > 1 else None  # whether it is a string
            if said != "true" and (value := self._json_value(syntax, schema, text, at, final)):
                arguments[key[1]], at = value
                continue
            unseen = declared.keys() - arguments.keys() - {key[1]} if name in self._parameters else None
            raw, at = self._text_value(syntax, unseen, text, at, final)
            raw = raw.removeprefix(padding).removesuffix(padding)
            if syntax.cdata and not self._constrained and (data := _CDATA.fullmatch(raw)):
                raw, said = data[1], "true"
            if said == "true":
                arguments[key[1]] = raw
            else:
                arguments[key[1]] = from_text(raw, schema or (Schema({}) if said else None))
        return arguments, end.end()

    def _json_value(
        self, syntax: CallSyntax, schema: Schema | None, text: str, at: int, final: bool
    ) -> tuple[Any, int] | None:
        """JSON quotes its own strings, so the tags in them need no guessing."""
        at = skip_space(text, at)
        if self._constrained:
            if schema is not None and (plain_text(schema) or listed_text(schema)):
                return None
        elif schema is None or "string" in schema.kinds or not text.startswith(("{", "["), at):
            return None
        try:
            value, at = JSON.raw_decode(text, at)
            return value, _expect(re.compile(rf"\s*{syntax.value_end}"), text, at).end()
        except ValueError:
            if final:
                return None
            raise

    def _text_value(
        self, syntax: CallSyntax, unseen: set[str] | None, text: str, start: int, final: bool
    ) -> tuple[str, int]:
        """A value ends at a closing tag that another argument or the call's end follows, or where one is missing."""
        if self._constrained:
            end = text.index(syntax.value_end, start)
            return text[start:end], end + len(syntax.value_end)
        ending = rf"(?:\s*(?:{syntax.call_end}|{syntax.wrappers or syntax.call_end}))*\s*"
        last = re.compile(ending + (rf"(?:{syntax.opener}|\Z)" if final else f"(?:{syntax.opener})"))
        tags = re.compile(rf"(?P<key>{syntax.key})|(?P<close>{syntax.value_end})|{syntax.call_end}")
        depth, closed_at = 0, -1  # of arguments that the text itself spells out; where the value's own may have closed
        for tag in tags.finditer(text, start):
            if tag["close"]:
                closed_at = -1 if depth else skip_space(text, tag.end())
                depth = max(0, depth - 1)
                continue
            before = text[start : tag.start()]
            if tag["key"]:
                expected = unseen is None or tag[2] in unseen
                ends = expected and before.rstrip(" ").endswith(("\n", syntax.value_end))
                depth += 1
            else:
                ends = bool(last.match(text, tag.end()))
            if ends or closed_at == tag.start():
                return _unclosed(before, syntax), tag.start()
        if final and text.rstrip().endswith(syntax.value_end):
            return _unclosed(text[start:], syntax), len(text)
        raise ValueError("the value has no end")


def _unclosed(text: str, syntax: CallSyntax) -> str:
    if (stripped := text.rstrip()).endswith(syntax.value_end):
        return stripped.removesuffix(syntax.value_end)
    return text if "\n$VALUE\n" in syntax.argument else text.removesuffix("\n")


def _expect(pattern: re.Pattern[str], text: str, at: int) -> re.Match[str]:
    if (match := pattern.match(text, at)) is None:
        raise ValueError(f"expected {pattern.pattern}")
    return match


def _call(name: str, arguments: Json) -> ToolCall:
    """Only what a client could send back is a call."""
    written = SURROGATE.sub("\ufffd", json.dumps(arguments, ensure_ascii=False, allow_nan=False))
    if find_problem([name]) or find_problem(json.loads(written)):
        raise ValueError("the call is nested too deeply")
    return ToolCall(name, written)
