"""Every spelling of a chat that data sets and clients use, to the form of `messages.py`.

It reads OpenAI's chat messages (with the older `function_call`) and Responses items, Anthropic's blocks, Gemini's
parts, and ShareGPT's turns.
"""

from collections.abc import Iterator
from typing import Any

from pagemoe.chat.json_values import Json, Schema, dump, present, unpack
from pagemoe.chat.messages import Correction, Message, Tool, joined
from pagemoe.pager.errors import PagemoeError

_CALLERS = ("function_call", "tool_call")  # roles whose content is a call
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", *_CALLERS), "assistant"),
    **dict.fromkeys(("tool", "function", "ipython", "observation", "function_response", "tool_response"), "tool"),
}
_REASONING = ("reasoning_content", "thinking", "reasoning")
_TEXT_PARTS = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")
_CALL_PARTS = ("tool_use", "tool_call", "function_call")
_RESULT_PARTS = ("tool_result", "function_call_output")
_SCHEMA_NAMES = ("parameters", "input_schema", "inputSchema")
_NAMED_SCHEMAS = ("properties", "$defs", "definitions")


class BadMessage(PagemoeError):
    def __init__(self, index: int, reason: str) -> None:
        super().__init__(reason)
        self.index = index


class Normaliser:
    """For one chat. `corrections` gathers what it changed."""

    def __init__(self, tools: Any = None, *, empty_replies: bool = False) -> None:
        """With `empty_replies`, an assistant's message may lack content, as one that was cut short does."""
        self.corrections = set[Correction]()
        self._empty_replies = empty_replies
        given = _objects(tools, "tools") if tools else []
        self.tools = [self._tool(each) for tool in given for each in _declarations(tool)]
        self._schemas = {t["function"]["name"]: Schema(t["function"].get("parameters")) for t in self.tools}

    def messages(self, given: list[Json]) -> list[Message]:
        messages: list[Message] = []
        continues = False  # the Responses API spreads one turn over several items
        for index, fields in enumerate(map(present, given)):
            item = fields.get("type") in ("reasoning", *_CALL_PARTS, *_RESULT_PARTS) and "role" not in fields
            try:
                found = self._message({"role": "assistant", "content": [fields]} if item else fields)
            except PagemoeError as error:
                raise BadMessage(index, str(error)) from None
            for message in found:
                if (item or continues) and messages and messages[-1]["role"] == message["role"] == "assistant":
                    message = _one_turn(messages.pop(), message)
                messages.append(message)
            continues = item
        return messages

    def text(self, value: Any) -> str:
        """A string, or text parts."""
        texts = [_text_of(part) for part in (value if isinstance(value, list) else [value])]
        if (text := joined(texts)) != "".join(texts):
            self.corrections.add(Correction.PARTS)
        return text

    def _message(self, fields: Json) -> list[Message]:
        speaker = str(_take(fields, "role", "from") or "").strip().lower()
        if (role := _ROLES.get(speaker)) is None:
            raise PagemoeError(
                f"a message has the role {speaker[:40]!r}; set 'role' to system, user, assistant or tool"
            )
        if speaker in ("developer", "function", "ipython"):
            self.corrections.add(Correction.ROLES)
        if "audio" in fields or fields.get("images"):
            raise PagemoeError("a message has audio or images, but only text is supported; remove them")
        content = _take(fields, "content", "value", "parts", "refusal")
        calls = fields.pop("tool_calls", None) or fields.pop("function_call", None)
        if speaker in _CALLERS:
            content, calls = "", content
        if content is None and not calls and not (role == "assistant" and self._empty_replies):
            raise PagemoeError(f"a message from {speaker!r} has no 'content'; it needs content")
        calls = _objects(calls, "tool_calls") if calls else []
        if fields.get("loss_weight") == 0 and role == "assistant":
            fields["weight"] = 0
            self.corrections.add(Correction.WEIGHTS)
        if role == "tool":
            return [{"role": role, "content": self._result_text(content), **fields}]
        thoughts = [] if (thought := _take(fields, *_REASONING)) is None else [self.text(thought)]
        texts, results = [], []
        for kind, part in _parts(content):
            if kind in _CALL_PARTS:
                calls.append(part)
            elif kind in _RESULT_PARTS:
                results.append(self._result(part))
            elif kind in ("thinking", "reasoning"):
                thoughts.append(self.text(_first(part, "thinking", "text", "content", "summary") or ""))
            elif kind != "redacted_thinking":  # only its maker can read it
                texts.append(part)
        if thoughts:
            fields["reasoning_content"] = joined(thoughts)
            self.corrections.add(Correction.REASONING)
        if calls and role != "assistant":
            raise PagemoeError(f"a message from {speaker!r} has tool calls; only the assistant's may")
        if calls:
            fields["tool_calls"] = [self._call(call) for call in calls]
        if results and not (texts or thoughts or calls):
            return results
        return [*results, {"role": role, "content": self.text(texts), **fields}]

    def _result(self, part: Json) -> Message:
        text = self._result_text(next((part[key] for key in ("content", "output", "response") if key in part), ""))
        names = {"tool_call_id": _first(part, "tool_use_id", "call_id", "tool_call_id", "id"), "name": part.get("name")}
        return {"role": "tool", "content": "Error: " * bool(part.get("is_error")) + text, **present(names)}

    def _result_text(self, value: Any) -> str:
        """A tool may answer with any JSON."""
        parts = value if isinstance(value, list) else [value]
        return self.text(value) if all(isinstance(part, str) or _is_part(part) for part in parts) else dump(value)

    def _call(self, call: Json) -> Json:
        call = present(call)
        if "function" not in call:
            identity = present({"id": _first(call, "call_id", "id")})
            call = {**identity, "type": "function", "function": _first(call, "tool_call") or call}
        function = call["function"]
        if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
            raise PagemoeError("a tool call needs a function with a 'name'")
        given = _first(function, "arguments", "input", "args", "parameters") or {}
        arguments = unpack(given, "arguments")
        if not isinstance(arguments, dict):
            raise PagemoeError(f"the arguments of a call to {name[:60]!r} must be a JSON object")
        if not isinstance(given, str):  # no table pads the inside of a string
            arguments = _without_padding(arguments, self._schemas.get(name))
            self._note(Correction.NULLS, arguments != given)
        self._note(Correction.CALLS, not function.keys() <= {"name", "arguments"})
        return {**call, "type": "function", "function": {"name": name, "arguments": arguments}}

    def _tool(self, given: Json) -> Tool:
        """One in OpenAI's form keeps the order of its keys, since templates print it."""
        tool = present(given)
        if tool.get("type", "function") not in ("function", "custom") or "format" in tool:
            raise PagemoeError(f"tools of type {str(tool.get('type'))[:60]!r} are not supported; only functions are")
        function = tool.get("function", tool)
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise PagemoeError('a tool must look like {"type": "function", "function": {"name": "..."}}')
        if function is tool or "type" not in tool:
            self.corrections.add(Correction.TOOLS)
            function = {name: value for name, value in function.items() if name not in ("type", "cache_control")}
            tool = {"type": "function"}
        cleaned = {}
        for name, value in present(function).items():
            if name in _SCHEMA_NAMES:
                name, value = "parameters", _schema_without_padding(unpack(value or {}, name))
            cleaned[name] = value
        self._note(Correction.NULLS, "function" in given and tool | {"function": cleaned} != given)
        return tool | {"function": cleaned}

    def _note(self, correction: Correction, applies: bool) -> None:
        if applies:
            self.corrections.add(correction)


def _take(fields: Json, *names: str) -> Any:
    """Remove all of these names, and return the value of the first that was there."""
    return next(iter([fields.pop(name) for name in names if name in fields]), None)


def _first(fields: Json, *names: str) -> Any:
    return next((fields[name] for name in names if fields.get(name)), None)


def _objects(value: Any, name: str) -> list[Json]:
    value = unpack(value, name)
    items = [unpack(item, name) for item in value] if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in items):
        raise PagemoeError(f"{name!r} must be a list of JSON objects")
    return items


def _declarations(tool: Json) -> list[Json]:
    listed = _first(tool, "function_declarations", "functionDeclarations")
    return _objects(listed, "tools") if listed else [tool]


def _parts(content: Any) -> Iterator[tuple[Any, Any]]:
    """Each part with its type."""
    for part in [] if content is None else content if isinstance(content, list) else [content]:
        if not isinstance(part, dict):
            yield "text", part
        elif isinstance(call := _first(part, "functionCall", "function_call"), dict):
            yield "function_call", call
        elif isinstance(result := _first(part, "functionResponse", "function_response"), dict):
            yield "tool_result", result
        else:
            yield "thinking" if part.get("thought") is True else part.get("type"), present(part)


def _is_part(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    kind = str(value.get("type"))
    media = kind.removeprefix("input_").removesuffix("_url") in ("image", "audio", "document")
    return media or kind in (*_TEXT_PARTS, "input_file") or present(value).keys() == {"text"}


def _text_of(part: Any) -> str:
    if isinstance(part, dict) and (part.get("type") or "text") in _TEXT_PARTS:
        part = next((part[key] for key in ("text", "value", "content", "refusal") if part.get(key) is not None), None)
    if isinstance(part, str):
        return part
    found = f", not {str(part['type'])[:40]!r}" if isinstance(part, dict) and "type" in part else ""
    raise PagemoeError(f"a message's content must be a string or a list of text parts{found}; quote or remove the rest")


def _one_turn(first: Message, second: Message) -> Message:
    message = first | second
    for name in ("content", "reasoning_content"):
        if name in first and name in second:
            message[name] = joined([first[name], second[name]])
    if "tool_calls" in first and "tool_calls" in second:
        message["tool_calls"] = first["tool_calls"] + second["tool_calls"]
    return message


def _without_padding(value: Any, schema: Schema | None) -> Any:
    """Arrow gives every object all the keys of its column. A null stays only where the schema has room for one."""
    if isinstance(value, list):
        return [_without_padding(item, schema and schema.items) for item in value]
    if not isinstance(value, dict):
        return value
    declared = schema.properties if schema else {}
    return {
        name: _without_padding(item, declared.get(name))
        for name, item in value.items()
        if item is not None or (name in declared and _allows_null(declared[name]))
    }


def _allows_null(schema: Schema) -> bool:
    return "null" in schema.kinds or not schema.kinds


def _schema_without_padding(node: Any, *, names: bool = False) -> Any:
    """With `names`, the keys are those of properties, not keywords."""
    if isinstance(node, list):
        return [_schema_without_padding(item) for item in node]
    if not isinstance(node, dict):
        return node
    kept = {}
    for key, value in node.items():
        if not names and key in ("default", "const", "enum", "examples"):  # values, in which a null may be meant
            if value is not None or (key in ("default", "const") and _allows_null(Schema(present(node)))):
                kept[key] = value
        elif value is not None:
            kept[key] = _schema_without_padding(value, names=not names and key in _NAMED_SCHEMAS)
    return kept
