"""Whether every part of a chat reaches the rendered text.

Searching the text for a message proves little: a short one is found anywhere, and a template may escape or trim it.
So the chat is rendered once more with a numbered mark in each part.
"""

import re
from dataclasses import dataclass, replace

from pagemoe.chat.json_values import Json
from pagemoe.chat.messages import Chat, Message, Tool

_MARKS = re.compile(r"Zq(\d+)qZ")
# Templates take what precedes one of these in a reply for reasoning.
_THOUGHT_END = re.compile(r"(.*)((?:</think>|<channel\|>).*)", re.DOTALL)


@dataclass(frozen=True)
class Part:
    kind: str  # text, reasoning, call or tool
    index: int  # of its message or tool
    description: str


class MarkedChat:
    def __init__(self, chat: Chat) -> None:
        self._parts: list[Part] = []
        messages = [self._message(index, message) for index, message in enumerate(chat.messages)]
        self.chat = replace(chat, messages=messages, tools=[self._tool(*pair) for pair in enumerate(chat.tools)])

    def missing_from(self, text: str) -> list[Part]:
        found = set(_MARKS.findall(text))
        return [part for number, part in enumerate(self._parts) if str(number) not in found]

    def _mark(self, text: str, kind: str, index: int, description: str) -> str:
        self._parts.append(Part(kind, index, description))
        return f"{text}Zq{len(self._parts) - 1}qZ"

    def _message(self, index: int, message: Message) -> Message:
        marked, text = dict(message), message["content"]
        if message.get("reasoning_content", "").strip():
            marked["reasoning_content"] = self._mark(message["reasoning_content"], "reasoning", index, "reasoning")
        split = _THOUGHT_END.fullmatch(text) if message["role"] == "assistant" else None
        if split and split[1].removeprefix("<think>").strip():
            text = self._mark(split[1], "reasoning", index, "reasoning") + split[2]
        if text.strip():
            marked["content"] = self._mark(text, "text", index, f"the {message['role']} message {_quoted(message)}")
        if "preamble" in message:
            marked["preamble"] = self._mark(message["preamble"], "text", index, "the text before a tool call")
        if "tool_calls" in message:
            marked["tool_calls"] = [self._call(index, call) for call in message["tool_calls"]]
        return marked

    def _call(self, index: int, call: Json) -> Json:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        marked = {
            self._mark(key, "call", index, f"the argument {key[:60]!r} of a call to {name[:60]!r}"): value
            for key, value in arguments.items()
        }
        name = self._mark(name, "call", index, f"the call to {name[:60]!r}")
        return call | {"function": {"name": name, "arguments": marked}}

    def _tool(self, index: int, tool: Tool) -> Tool:
        function = tool["function"]
        description = f"the tool {function['name'][:60]!r}"
        marked = function | {"name": self._mark(function["name"], "tool", index, description)}
        if function.get("description"):
            marked["description"] = self._mark(str(function["description"]), "tool", index, description)
        schema = function.get("parameters")
        if isinstance(schema, dict) and isinstance(schema.get("properties"), dict):
            # The mark is not in the key, since some templates skip a property for its name.
            properties = {
                key: node | {"description": self._mark("", "tool", index, description)}
                for key, node in schema["properties"].items()
                if isinstance(node, dict)
            }
            marked["parameters"] = schema | {"properties": schema["properties"] | properties}
        return tool | {"function": marked}


def _quoted(message: Message) -> str:
    return repr(message["content"][:40] + "..." * (len(message["content"]) > 40))
