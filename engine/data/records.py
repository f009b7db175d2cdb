"""Turn a JSON record in any supported layout into a document or a chat."""

from typing import Any

from pagemoe.chat.json_values import Json, present, unpack
from pagemoe.chat.messages import Chat, Correction, Message
from pagemoe.chat.normaliser import Normaliser
from pagemoe.pager.errors import PagemoeError

MAX_MESSAGES = 2000


def parse_record(record: Any) -> str | Chat:
    """A document's text, or a chat. Many chat data sets also carry a rendered `text`, so that comes last."""
    if not isinstance(record, dict):
        raise PagemoeError('a record must be a JSON object, such as {"text": "..."}')
    fields = present(record)
    for name in ("messages", "conversations"):
        if name in fields:
            chat = _ChatRecord(fields)
            return chat.finish(chat.messages(name))
    if "prompt" in fields and "completion" in fields:
        return _ChatRecord(fields).prompt_completion()
    if "instruction" in fields and "output" in fields:
        return _ChatRecord(fields).alpaca()
    if "text" in fields:
        return _string(fields, "text")
    found = ", ".join(repr(name[:30]) for name in list(fields)[:8]) or "no field with a value"
    raise PagemoeError(
        f"a record needs text, messages, conversations, prompt and completion, or instruction and output; found {found}"
    )


def _string(fields: Json, name: str) -> str:
    value = fields.get(name, "")
    if not isinstance(value, str):
        raise PagemoeError(f"{name!r} must be a string; put its value in quotes")
    return value


class _ChatRecord:
    def __init__(self, fields: Json) -> None:
        self._fields = fields
        self._normaliser = Normaliser(fields.get("tools") or fields.get("functions"))
        if fields.get("functions"):
            self._normaliser.corrections.add(Correction.TOOLS)

    def messages(self, name: str) -> list[Message]:
        value = self._fields[name]
        if not isinstance(value, list) or not value or not all(isinstance(item, dict) for item in value):
            raise PagemoeError(f'{name!r} must be a list of messages, such as [{{"role": "user", "content": "..."}}]')
        return self._normaliser.messages(value)

    def prompt_completion(self) -> Chat:
        prompt, completion = self._fields["prompt"], self._fields["completion"]
        context = self._side("prompt", "user")
        plain = (prompt, completion) if isinstance(prompt, str) and isinstance(completion, str) else None
        return self.finish(context + self._side("completion", "assistant"), len(context), plain)

    def alpaca(self) -> Chat:
        fields = self._fields
        prompt = "\n\n".join(filter(None, (_string(fields, "instruction"), _string(fields, "input"))))
        output = _string(fields, "output")
        history = fields.get("history") or []
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise PagemoeError("'history' must be a list of [question, answer] pairs")
        messages = [
            {"role": role, "content": self._normaliser.text(text)}
            for pair in (*history, (prompt, output))
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
        return self.finish(messages, plain=None if history else (prompt + "\n\n", output))

    def finish(self, messages: list[Message], first_reply: int = 0, plain: tuple[str, str] | None = None) -> Chat:
        corrections = self._normaliser.corrections
        system = self._normaliser.text(self._fields.get("system", ""))
        # Many data sets repeat their first message in a column.
        if system and not (messages[0]["role"] == "system" and system.strip() in messages[0]["content"]):
            corrections |= {Correction.SYSTEM} if messages[0]["role"] == "system" else set()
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
        variables = unpack(self._fields.get("chat_template_kwargs") or {}, "chat_template_kwargs")
        if not isinstance(variables, dict):
            raise PagemoeError("'chat_template_kwargs' must be a JSON object")
        return Chat(
            messages=messages,
            replies=replies,
            tools=self._normaliser.tools,
            variables=present(variables),
            plain=plain,
            corrections=frozenset(corrections | ({Correction.VARIABLES} if variables else set())),
        )

    def _side(self, name: str, role: str) -> list[Message]:
        value = self._fields[name]
        if not isinstance(value, str | list):
            raise PagemoeError(f"{name!r} must be a string or a list of messages")
        return [{"role": role, "content": value}] if isinstance(value, str) else self.messages(name)
