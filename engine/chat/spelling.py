"""Handing a chat to a template in the types and under the names that it reads."""

import hashlib
import re
from dataclasses import dataclass
from typing import Literal

from pagemoe.chat.json_values import Json, dump
from pagemoe.chat.messages import Chat, Message, Tool
from pagemoe.chat.template import Template

_PREAMBLE = "Zq7Preamble{}qZ"


@dataclass(frozen=True, kw_only=True)
class Spelling:
    parts: bool = False  # content is a list of text parts
    reasoning: str = "reasoning_content"
    string_arguments: bool = False
    # Any that the chat has; or for each call one of nine characters (Mistral), or one that holds its name (Kimi)
    ids: Literal["given", "short", "named"] = "given"
    tools: Literal["given", "complete", "flat"] = "given"  # complete: with a description and parameters

    def render(self, template: Template, chat: Chat, *, prompt: bool = False) -> str:
        messages = chat.messages if self.ids == "given" else self._with_ids(chat.messages)
        spelled = [self._message(index, message) for index, message in enumerate(messages)]
        text = template.render(spelled, [self._tool(tool) for tool in chat.tools], chat.variables, prompt=prompt)
        if template.format.preamble is None or not any("preamble" in message for message in messages):
            return text
        # The name of the message's first call was marked. The text goes in before that call.
        opener, form = template.format.preamble
        mark = _PREAMBLE.format(r"(\d+)")
        text = re.sub(f"({opener}){mark}", lambda m: form.format(messages[int(m[2])]["preamble"]) + m[1], text)
        return re.sub(mark, "", text)

    def _message(self, index: int, message: Message) -> Message:
        spelled = dict(message)
        if self.parts:
            spelled["content"] = [{"type": "text", "text": message["content"]}]
        if "reasoning_content" in message:
            spelled[self.reasoning] = message["reasoning_content"]
        if "tool_calls" in message:
            mark = _PREAMBLE.format(index) * ("preamble" in message)
            spelled["tool_calls"] = [self._call(call, mark * (n == 0)) for n, call in enumerate(message["tool_calls"])]
        return spelled

    def _call(self, call: Json, mark: str) -> Json:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        function = {"name": mark + name, "arguments": dump(arguments) if self.string_arguments else arguments}
        return call | {"function": function}

    def _tool(self, tool: Tool) -> Tool:
        if self.tools == "complete":
            function = {"name": "", "description": ""} | tool["function"]
            schema = function.get("parameters")
            schema = {"type": "object", "properties": {}} | (schema if isinstance(schema, dict) else {})
            return tool | {"function": function | {"parameters": schema}}
        return tool["function"] if self.tools == "flat" else tool

    def _with_ids(self, messages: list[Message]) -> list[Message]:
        renamed, count = list(messages), 0
        for index, message in enumerate(messages):
            calls = []
            for call, result in zip(message.get("tool_calls", ()), results_of(messages, index), strict=True):
                name, given = call["function"]["name"], str(call.get("id", ""))
                if self.ids == "named":
                    identity = f"functions.{name}:{count}"
                elif len(given) == 9 and given.isalnum():
                    identity = given
                else:
                    identity = hashlib.sha256(str(count).encode()).hexdigest()[:9]
                calls.append(call | {"id": identity})
                count += 1
                if result is not None:
                    renamed[result] = messages[result] | {"tool_call_id": identity}
            if calls:
                renamed[index] = message | {"tool_calls": calls}
        return renamed


def results_of(messages: list[Message], index: int) -> list[int | None]:
    """For each call in a message, the index of its result: the one with its id, or else the next that is left."""
    calls, left = messages[index].get("tool_calls", ()), list[int]()
    while calls and index + len(left) + 1 < len(messages) and messages[index + len(left) + 1]["role"] == "tool":
        left.append(index + len(left) + 1)
    found: list[int | None] = []
    for call in calls:
        found.append(next((at for at in left if messages[at].get("tool_call_id", ()) == call.get("id")), None))
        left = [at for at in left if at != found[-1]]
    return [left.pop(0) if at is None and left else at for at in found]
