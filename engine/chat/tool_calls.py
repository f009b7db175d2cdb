"""Reading the tool calls that a model wrote."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

_FUNCTION = re.compile(r"\s*<function=([^>\s]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\s]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # a JSON object


def parse_tool_calls(text: str, tools: Sequence[dict[str, Any]], name: str | None = None) -> list[ToolCall]:
    """A JSON call, a list of them, Qwen3-Coder's tags, or just the arguments of `name`. Empty if it is none."""
    try:
        if name is not None:
            return [_call({"name": name, "arguments": text})]
        if tagged := _FUNCTION.fullmatch(text):
            name = tagged[1]
            arguments = {key: _typed(value, tools, name, key) for key, value in _PARAMETER.findall(tagged[2])}
            return [_call({"name": name, "arguments": arguments})]
        found = json.loads(text, strict=False)
        return [_call(item) for item in (found if isinstance(found, list) else [found])]
    except (ValueError, RecursionError):
        return []


def _call(item: Any) -> ToolCall:
    if not isinstance(item, dict) or not isinstance(item.get("name"), str):
        raise ValueError("a call needs a name")
    arguments = item.get("arguments", item.get("parameters", {}))
    arguments = json.loads(arguments, strict=False) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError("a call's arguments are an object")
    return ToolCall(item["name"], json.dumps(arguments, ensure_ascii=False, allow_nan=False))


def _typed(value: str, tools: Sequence[dict[str, Any]], name: str, key: str) -> Any:
    """Tags do not quote strings, so only the tool's schema tells 7 from "7"."""
    try:
        schema = next(tool["function"] for tool in tools if tool["function"]["name"] == name)
        declared = schema["parameters"]["properties"][key]
        kinds = [option.get("type", "") for option in declared.get("anyOf", [declared])]
        return value if any("string" in kind for kind in kinds) else json.loads(value)
    except (StopIteration, LookupError, TypeError, AttributeError, ValueError):
        return value
