"""Turn a JSON record in any supported layout into a document or a chat."""

from pagemoe.chat.json_values import Json, present, unpack
from pagemoe.chat.messages import Chat, Correction, Message
from pagemoe.chat.normaliser import Normaliser
from pagemoe.data.columns import layout_of, no_layout
from pagemoe.pager.errors import PagemoeError

MAX_MESSAGES = 2000
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
_REJECTED = ("rejected", "rejected_response", "rejected_messages")
_VERDICTS = ("label", "kto_tag")


def parse_record(fields: Json) -> str | Chat:
    """A document's text, or a chat."""
    fields = present(fields)
    layout = layout_of(fields)
    _refuse_what_would_be_learnt_wrongly(fields, layout)
    if layout is None:
        raise PagemoeError(f"a record {no_layout(fields)}")
    if layout == ("text",):
        return _string(fields, "text")
    chat = _ChatRecord(fields)
    if len(layout) == 1:
        return chat.finish(chat.messages(layout[0]))
    return chat.prompt_completion() if "prompt" in layout else chat.alpaca()


def _refuse_what_would_be_learnt_wrongly(fields: Json, layout: tuple[str, ...] | None) -> None:
    for name in filter(fields.get, _MEDIA):
        raise PagemoeError(
            f"the record has {name!r}, but only text is supported; "
            f"remove such records, or add --columns {name}= if their text stands alone"
        )
    # Some data sets of pairs repeat the chosen chat as `messages`.
    only_chosen = "chosen" in fields and fields.get("messages") == fields["chosen"]
    if (name := next(filter(fields.get, _REJECTED), "")) and not only_chosen and (not layout or "chosen" in fields):
        raise PagemoeError(
            f"the record is a preference pair, with a {name!r} reply; train on pairs with "
            "pagemoe.paged_trainer(trl.DPOTrainer), or on the better replies alone with "
            f"--columns {_field_for_chosen(fields)}=chosen"
        )
    for name in _VERDICTS if layout != ("text",) else ():  # beside a text, a label is a class
        if str(fields.get(name)).strip().lower() in ("false", "0", "0.0", "-1", "no", "bad", "rejected"):
            raise PagemoeError(
                f"the record's {name!r} marks its reply as bad; remove such records, train on both kinds with "
                f"pagemoe.paged_trainer(trl.KTOTrainer), or add --columns {name}= if it means something else"
            )


def _field_for_chosen(fields: Json) -> str:
    """`chosen` is the whole chat, or only the reply to `prompt`."""
    if isinstance(chosen := fields.get("chosen"), list) and len(chosen) > 1:
        return "messages"
    return "completion" if "prompt" in fields else "output" if "instruction" in fields else "text"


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
        if isinstance(value, str) and value.lstrip().startswith("["):  # a table's cell
            value = unpack(value, name)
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
        history = unpack(fields.get("history") or [], "history")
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
