"""A chat, in the form that chat templates read."""

from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]  # `role`, `content`, and whatever else a template reads


@dataclass(frozen=True, kw_only=True)
class Chat:
    messages: list[Message]
    replies: list[int]  # indices of the messages that carry loss
    tools: list[dict[str, Any]] | None = None
    plain: tuple[str, str] | None = None  # prompt and completion, for a tokenizer with no chat template
