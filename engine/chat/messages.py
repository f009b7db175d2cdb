"""A chat in the one form that the rest of the package reads, which is OpenAI's with its loose ends tied.

A message has a `role` (system, user, assistant or tool) and a string `content`. An assistant's may have
`reasoning_content`, and `tool_calls` whose arguments are objects. Any other field goes to the template as it came.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from pagemoe.chat.json_values import Json

Message = Json
Tool = Json  # {"type": "function", "function": {"name": ..., "description": ..., "parameters": ...}}


class Correction(StrEnum):
    """Ways in which a chat's tokens can differ from those that version 0.1.0 trained on."""

    ROLES = "developer, function and ipython messages take the roles that the server gives them"
    SYSTEM = "system messages that the template would leave out reach the model"
    PARTS = "text parts are joined as the server joins them"
    REASONING = "reasoning reaches the template under the name that it reads"
    WEIGHTS = "a reply with a loss_weight of 0 carries no loss"
    NULLS = "the nulls with which a table pads tools and arguments are removed"
    TOOLS = "tools reach the model in the form that the server gives them"
    CALLS = "tool calls, their results and the text beside them are written as the model reads them"
    LOSS = "loss covers a turn up to its last token, and no tool's result"
    VARIABLES = "a record's chat_template_kwargs reach the template"


@dataclass(frozen=True, kw_only=True)
class Chat:
    messages: list[Message]
    replies: list[int] = field(default_factory=list)  # indices of the messages that carry loss
    tools: list[Tool] = field(default_factory=list)
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    plain: tuple[str, str] | None = None  # prompt and completion, for a tokenizer with no chat template
    corrections: frozenset[Correction] = frozenset()


def joined(texts: list[str]) -> str:
    """Parts of one message. A newline goes between two that no white space separates."""
    texts = [text for text in texts if text]
    gaps = [not (a[-1].isspace() or b[0].isspace()) for a, b in zip(texts, texts[1:], strict=False)]  # noqa: RUF007
    return "".join(text + "\n" * gap for text, gap in zip(texts, [*gaps, False], strict=False))
