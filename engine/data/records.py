"""Turn a JSON record in any supported layout into a document or a chat."""

import json
from typing import Any

from pagemoe.chat.messages import Chat, Message
from pagemoe.data.json_stream import find_problem
from pagemoe.pager.errors import PagemoeError

MAX_MESSAGES = 2000

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")},
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
    "human": "user",
}
_TEXT_PARTS = ("text", "input_text", "output_text")


def parse_record(record: Any) -> str | Chat:
    """A document's text, or a chat. Many chat data sets also carry a rendered `text`, so that comes last."""
    if not isinstance(record, dict):
        raise PagemoeError('a record must be a JSON object, such as {"text": "..."}')
    fields = _present(record)
    for name in ("messages", "conversations"):
        if name in fields:
            return _chat(fields, _messages(fields[name], name))
    if "prompt" in fields and "completion" in fields:
        return _prompt_completion(fields)
    if "instruction" in fields and "output" in fields:
        return _alpaca(fields)
    if "text" in fields:
        return _string(fields, "text")
    found = ", ".join(repr(name[:30]) for name in list(fields)[:8]) or "no field with a value"
    raise PagemoeError(
        f"a record needs text, messages, conversations, prompt and completion, or instruction and output; found {found}"
    )


def _present(fields: dict[str, Any]) -> dict[str, Any]:
    """Tables exported as JSON write null for the columns a row lacks."""
    return {name: value for name, value in fields.items() if value is not None}


def _string(fields: dict[str, Any], name: str) -> str:
    value = fields.get(name, "")
    if not isinstance(value, str):
        raise PagemoeError(f"{name!r} must be a string; put its value in quotes")
    return value


def _prompt_completion(fields: dict[str, Any]) -> Chat:
    prompt, completion = fields["prompt"], fields["completion"]
    context = _side(prompt, "prompt", "user")
    plain = (prompt, completion) if isinstance(prompt, str) and isinstance(completion, str) else None
    return _chat(fields, context + _side(completion, "completion", "assistant"), len(context), plain)


def _side(value: Any, name: str, role: str) -> list[Message]:
    if not isinstance(value, str | list):
        raise PagemoeError(f"{name!r} must be a string or a list of messages")
    return [{"role": role, "content": value}] if isinstance(value, str) else _messages(value, name)


def _alpaca(fields: dict[str, Any]) -> Chat:
    prompt = "\n\n".join(filter(None, (_string(fields, "instruction"), _string(fields, "input"))))
    output = _string(fields, "output")
    history = fields.get("history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise PagemoeError("'history' must be a list of [question, answer] pairs")
    messages = [
        {"role": role, "content": _content(text)}
        for pair in (*history, (prompt, output))
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    return _chat(fields, messages, plain=None if history else (prompt + "\n\n", output))


def _chat(
    fields: dict[str, Any], messages: list[Message], first_reply: int = 0, plain: tuple[str, str] | None = None
) -> Chat:
    if (system := _string(fields, "system")) and messages[0]["role"] != "system":
        messages, first_reply, plain = [{"role": "system", "content": system}, *messages], first_reply + 1, None
    if len(messages) > MAX_MESSAGES:
        raise PagemoeError(f"the chat has more than {MAX_MESSAGES:,} messages; split it")
    replies = [
        index
        for index, message in enumerate(messages)
        if index >= first_reply and message["role"] == "assistant" and message.get("weight") != 0
    ]
    if not replies:
        raise PagemoeError("the chat has no assistant message to learn from; add one or remove the record")
    tools = _objects(fields["tools"], "tools") if fields.get("tools") else None
    return Chat(messages=messages, replies=replies, tools=tools or None, plain=plain)


def _messages(value: Any, name: str) -> list[Message]:
    if not isinstance(value, list) or not value or not all(isinstance(item, dict) for item in value):
        raise PagemoeError(f'{name!r} must be a list of messages, such as [{{"role": "user", "content": "..."}}]')
    return [_message(_present(item)) for item in value]


def _message(fields: dict[str, Any]) -> Message:
    """The form that chat templates read. Other fields, such as `reasoning_content`, pass through."""
    speaker = str(fields.pop("role", fields.pop("from", ""))).strip().lower()
    if speaker not in _ROLES:
        raise PagemoeError(f"a message has the role {speaker[:40]!r}; set 'role' to system, user, assistant or tool")
    content = fields.pop("content", fields.pop("value", None))
    calls = fields.pop("tool_calls", None) or fields.pop("function_call", None)
    if speaker == "function_call":
        content, calls = "", content
    if calls:
        fields["tool_calls"] = [_tool_call(call) for call in _objects(calls, "tool_calls")]
    elif content is None:
        raise PagemoeError(f"a message from {speaker!r} has no 'content'; add it or remove the message")
    return {"role": _ROLES[speaker], "content": "" if content is None else _content(content), **fields}


def _content(value: Any) -> str:
    parts = value if isinstance(value, list) else [value]
    texts = [
        part.get("text") if isinstance(part, dict) and part.get("type", "text") in _TEXT_PARTS else part
        for part in parts
    ]
    strings = [text for text in texts if isinstance(text, str)]
    if len(strings) < len(texts):
        raise PagemoeError("a message's content must be a string or a list of text parts; quote or remove the rest")
    return "".join(strings)


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    """Templates expect the arguments as an object; OpenAI's format stores them as a string of JSON."""
    call = call if "function" in call else {"type": "function", "function": call}
    function = call["function"]
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise PagemoeError("a tool call needs a function with a 'name'")
    return {**call, "function": {**function, "arguments": _unpack(function.get("arguments") or {}, "arguments")}}


def _objects(value: Any, name: str) -> list[dict[str, Any]]:
    value = _unpack(value, name)
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in items):
        raise PagemoeError(f"{name!r} must be a list of JSON objects")
    return items


def _unpack(value: Any, name: str) -> Any:
    """Parse JSON that is stored inside a string."""
    if not isinstance(value, str):
        return value
    try:
        value = json.loads(value)
    except (ValueError, RecursionError):
        raise PagemoeError(f"{name!r} is a string that does not hold valid JSON; fix it") from None
    if problem := find_problem(value):
        raise PagemoeError(problem)
    return value
