"""What a constrained reply may be, as a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pagemoe.chat.formats import ReplyFormat, Thought
from pagemoe.chat.json_values import Json, Schema
from pagemoe.chat.messages import Tool
from pagemoe.chat.syntaxes import fill
from pagemoe.chat.tool_calls import listed_text, plain_text
from pagemoe.pager.errors import PagemoeError

# One spelling of white space, that of templates, since a model that may write any amount can do so for ever.
_JSON_OPTIONS = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}
_ANYTHING = r"/(?s:.*)/"
_MARKER = re.compile(r"<[^<>\s$]+[>= ]|\[[A-Z_]+\]")
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}
_OBJECT_KEYWORDS |= {"title", "description", "$schema", "$comment", "examples", "default"}


@dataclass(frozen=True, kw_only=True)
class Demands:
    schema: Json | None = None  # of the answer
    tools: Sequence[Tool] = ()  # that may be called. Each is held to its `parameters`
    must_call: bool = False
    many_calls: bool = True


class Grammar:
    def __init__(self, form: ReplyFormat, special: Mapping[str, int]) -> None:
        """`special` holds the tokens that text cannot spell."""
        self._format, self._syntax, self._special = form, form.syntax, special
        self._splitter = re.compile(f"({'|'.join(map(re.escape, sorted(special, key=len, reverse=True))) or '(?!)'})")
        self._lines = [r"SPACE: /[ \n]{1,2}/"]

    def write(self, demands: Demands, thought: Thought | None, *, thinking: bool) -> str:
        """`thought` may precede the answer, freely. If the prompt is already `thinking`, it only has to end."""
        answer, options = self._literal(self._format.answer), []
        if demands.schema is not None and not demands.must_call:
            options.append(f"{answer} {_json(demands.schema)}")
        if demands.tools and (demands.must_call or demands.schema is not None):
            options.append(self._calls(demands))
        elif demands.tools:
            options += self._text_or_calls(demands, answer)
        start = self._rule(" | ".join(options))
        if thought is not None:
            rest = f"{self._until(thought.closes)} {self._literal(thought.resumes) if thought.resumes else 'SPACE?'}"
            space = "" if thought.opener else "SPACE? "  # a header opens the reply
            start = f"{rest} {start}" if thinking else f"({space}{self._literal(thought.opens)} {rest})? {start}"
        return "\n".join([f"start: {start}", *self._lines])

    def _rule(self, body: str, attribute: str = "") -> str:
        self._lines.append(f"rule{len(self._lines)}{attribute}: {body}")
        return f"rule{len(self._lines) - 1}"

    def _terminal(self, body: str) -> str:
        self._lines.append(f"TEXT{len(self._lines)}: {body}")
        return f"TEXT{len(self._lines) - 1}"

    def _literal(self, text: str) -> str:
        pieces = filter(None, self._splitter.split(text))
        return " ".join(f"<[{self._special[p]}]>" if p in self._special else json.dumps(p) for p in pieces) or '""'

    def _text_without(self, *markers: str) -> str:
        return self._terminal(
            " & ".join([_ANYTHING, *(f"~({_ANYTHING} {json.dumps(m)} {_ANYTHING})" for m in markers)])
        )

    def _until(self, closer: str, *forbidden: str) -> str:
        """Any text, then `closer`."""
        lead, *rest = self._splitter.split(closer)
        if not rest:
            return self._rule(f"{self._text_without(*forbidden)} {json.dumps(closer)}", "[lazy]")
        text = self._text_without(closer, *forbidden)
        return f"{self._terminal(f'{text} {json.dumps(lead)}') if lead else text + '?'} {self._literal(''.join(rest))}"

    def _text_or_calls(self, demands: Demands, answer: str) -> list[str]:
        """Free text, in which the marker that opens a call is followed by a proper one."""
        markers = list(dict.fromkeys(_MARKER.findall(self._syntax.opens + self._syntax.call.partition("$")[0])))
        if self._format.answer or not markers:  # a header, or else the first character, tells an answer from a call
            text = self._text_without(*markers) if self._format.answer else self._terminal(r"/[^{\s](?s:.*)/")
            return [f"{answer} {text}?", self._calls(demands)]
        first, *others = markers
        return [f"{self._text_without(*markers)}?", f"{self._until(first, *others)} {self._calls(demands, first)}"]

    def _calls(self, demands: Demands, written: str = "") -> str:
        """One call or more, whose start has been `written`."""
        syntax = self._syntax
        bodies = {tool["function"]["name"]: self._arguments(tool["function"]) for tool in demands.tools}

        def any_call(before: str, written: str = "") -> str:
            head, tail = (before + syntax.call).removeprefix(written).split("$ARGUMENTS")
            heads = {name: self._literal(fill(head, NAME=name, INDEX="0")) for name in bodies}
            return self._rule(
                " | ".join(f"{heads[name]} {body} {self._literal(tail)}" for name, body in bodies.items())
            )

        first = any_call(self._format.before_calls + syntax.opens, written)
        more = f"{any_call(syntax.between)}*" if demands.many_calls and self._format.many_calls else ""
        return f"{first} {more} {self._literal(syntax.closes)}"

    def _arguments(self, function: Json) -> str:
        schema: Json = {"type": "object"}
        schema |= function.get("parameters") or {"additionalProperties": False}
        if schema["type"] != "object":
            raise PagemoeError(f"the parameters of {function['name'][:60]!r} must be of type object")
        properties, required = schema.get("properties", {}), schema.get("required", [])
        listed = isinstance(properties, dict) and isinstance(required, list)
        plain = listed and schema.keys() <= _OBJECT_KEYWORDS and all(str(key) in properties for key in required)
        if not self._syntax.argument:
            # A function has no use for arguments that it does not name, unless it says so.
            return self._rule(_json({"additionalProperties": False} | schema if plain and properties else schema))
        if not plain:
            raise PagemoeError(
                f"this model writes arguments one by one, so the parameters of {function['name'][:60]!r} "
                "must be a plain object of `properties`"
            )
        first = rest = '""'  # the arguments from some property on, with none before them and with some
        for key in reversed(properties):
            one, comma = self._argument(key, properties[key], schema), self._literal(self._syntax.comma)
            first = self._rule(f"{one} {rest}" + f" | {first}" * (key not in required))
            rest = self._rule(f"({comma} {one}){'?' * (key not in required)} {rest}")
        return first

    def _argument(self, key: str, node: Json, root: Json) -> str:
        syntax, schema = self._syntax, Schema(node, root)
        before, after = (fill(part, KEY=key) for part in syntax.argument.split("$VALUE"))
        if syntax.text_argument and (choices := listed_text(schema)):
            return self._rule(" | ".join(self._literal(fill(syntax.text_argument, KEY=key, VALUE=c)) for c in choices))
        if syntax.text_argument and plain_text(schema):
            opening, closing = (fill(part, KEY=key) for part in syntax.text_argument.split("$VALUE"))
            closer, space = closing.strip(), closing[len(closing.rstrip()) :]
            text = f"{self._literal(opening)} {self._until(closer)} {self._literal(space)}"
            null = "null" in schema.kinds and opening != before  # otherwise the text can spell it
            return self._rule(text + f" | {self._literal(before + 'null' + after)}" * null)
        return self._rule(f"{self._literal(before)} {_json(_with_root(node, root))} {self._literal(after)}")


def _json(schema: Json) -> str:
    return f"%json {json.dumps(schema | _JSON_OPTIONS)}"


def _with_root(node: Json, root: Json) -> Json:
    """A part of a schema as a schema of its own, with its references intact."""
    if not isinstance(node, dict) or '"$ref": "#' not in json.dumps(node):
        return node if isinstance(node, dict) else {"allOf": [node]}
    return json.loads(json.dumps(node | {"$defs": {"root": root}}).replace('"$ref": "#', '"$ref": "#/$defs/root'))
