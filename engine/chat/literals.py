"""Values as models write them, which is JSON, Python or Gemma's notation, and their types under a tool's schema."""

import json
import re
from typing import Any

from pagemoe.chat.json_values import MAX_DEPTH, Schema, dump, kind_of

JSON = json.JSONDecoder(strict=False)

_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
_SCALAR = re.compile(r"(?i:true|false|null|none)\b|-?\d+(?:\.\d+)?(?:[eE][+-]?\d+)?")
_GEMMA_STRING = re.compile(r'<\|"\|>(.*?)<\|"\|>(?=\s*[,:\]}])', re.DOTALL)
_QUOTED = re.compile(r"'((?:[^'\\]|\\.)*+)'", re.DOTALL)
_BARE_KEY = re.compile(r"[^:{}\[\],\"'<]+")
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|.)", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\", "'": "'", '"': '"'}
_SPACE = re.compile(r"\s*")


def skip_space(text: str, at: int) -> int:
    return match.end() if (match := _SPACE.match(text, at)) else at


def unescaped(text: str) -> str:
    """An unknown escape stays as it is, as in Python."""
    return _ESCAPE.sub(lambda m: chr(int(m[1][1:], 16)) if len(m[1]) > 1 else _ESCAPES.get(m[1], m[0]), text)


def read_literal(text: str, at: int, depth: int = 0) -> tuple[Any, int]:
    """The value that starts at `at`, and where it ends. Raises ValueError if there is none, or none yet."""
    at = skip_space(text, at)
    if text.startswith('"', at):
        return JSON.raw_decode(text, at)
    if match := _GEMMA_STRING.match(text, at):
        return match[1], match.end()
    if match := _QUOTED.match(text, at):
        return unescaped(match[1]), match.end()
    if match := _SCALAR.match(text, at):
        word = match[0].lower()
        return _CONSTANTS[word] if word in _CONSTANTS else json.loads(word), match.end()
    if not text.startswith(("[", "{"), at) or depth > MAX_DEPTH:
        raise ValueError("no value")
    closer, items = "]" if text[at] == "[" else "}", list[Any]()
    at = skip_space(text, at + 1)
    while not text.startswith(closer, at):
        item, at = _read_pair(text, at, depth + 1) if closer == "}" else read_literal(text, at, depth + 1)
        items.append(item)
        at = skip_space(text, at)
        if not text.startswith((",", closer), at):
            raise ValueError("no comma")
        at = skip_space(text, at + (text[at] == ","))
    return items if closer == "]" else dict(items), at + 1


def _read_pair(text: str, at: int, depth: int) -> tuple[tuple[str, Any], int]:
    bare = _BARE_KEY.match(text, at)
    key, at = (bare[0].strip(), bare.end()) if bare else read_literal(text, at, depth)
    at = skip_space(text, at)
    if not isinstance(key, str) or not text.startswith(":", at):
        raise ValueError("no key")
    value, at = read_literal(text, at + 1, depth)
    return (key, value), at


def from_text(text: str, schema: Schema | None) -> Any:
    """Tags do not quote strings, so only the schema tells 7 from "7". Text that fits no declared type stays text."""
    try:
        value, end = read_literal(text, 0)
    except ValueError:
        return text
    if schema is None or text[end:].strip():
        return text
    kinds = schema.kinds
    if "string" in kinds:
        meant = kind_of(value) in kinds & {"object", "array"} or ("null" in kinds and text in ("null", "None"))
        return value if meant else text
    return text if isinstance(value, str) and not kinds else cast(value, schema)


def cast(value: Any, schema: Schema | None) -> Any:
    """A value that was written with a type, as the type that its schema wants, where that loses nothing."""
    kinds = schema.kinds if schema else set()
    kinds |= {"integer"} if "number" in kinds else set()
    if not kinds or kind_of(value) in kinds:
        return value
    if isinstance(value, str):
        try:
            read, end = read_literal(value, 0)
        except ValueError:
            return value
        read = read if isinstance(read, str) else cast(read, schema)
        return read if kind_of(read) in kinds and not value[end:].strip() else value
    if isinstance(value, float) and value.is_integer() and "integer" in kinds:
        return int(value)
    if value in (0, 1) and "boolean" in kinds:
        return bool(value)
    return dump(value) if "string" in kinds and value is not None else value
