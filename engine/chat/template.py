"""A tokenizer's chat template, as a program to run."""

import inspect
import re
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from typing import Any

from jinja2 import Environment, TemplateError, meta
from transformers import PreTrainedTokenizerBase

from pagemoe.chat.formats import format_of
from pagemoe.chat.messages import Message, Tool
from pagemoe.pager.errors import PagemoeError

_RENDERER_ARGUMENTS = ("messages", "conversations")
# transformers hands templates plain data only, so the stopped clock is a macro over a table of formatted fields.
_CLOCK = (
    "{% macro strftime_now(format) %}{% set parts = format.split('%') %}{{ parts[0] }}"
    "{% for part in parts[1:] %}{% set code = part[:2] if part[:1] == '-' else part[:1] %}"
    "{{ pagemoe_clock[code] if code in pagemoe_clock else '%' ~ code }}{{ part[code | length :] }}"
    "{% endfor %}{% endmacro %}\n"
)


class TemplateRefusal(PagemoeError):
    """The template raised, or left part of a chat out."""


class Template:
    """A tokenizer may have one template for chats with tools and one for the rest. `now` stops its clock."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, now: datetime | None, *, tools: bool) -> None:
        self._tokenizer = tokenizer
        try:
            self.source: str = tokenizer.get_chat_template(tools=[{}] if tools else None)
        except ValueError:
            raise PagemoeError("the tokenizer has several chat templates, and none is named 'default'") from None
        self.format = format_of(self.source)
        self._program: dict[str, Any] = {"chat_template": self.source}
        if now is not None and "strftime_now" in self.source:
            self._program = {"chat_template": _CLOCK + self.source, "pagemoe_clock": _clock_fields(now)}
        own = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*own, *_RENDERER_ARGUMENTS, *self._program} - {"documents"}
        tokens = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self.special_tokens = (tokens | set(tokenizer.all_special_tokens)) - {""}
        longest_first = sorted(self.special_tokens, key=len, reverse=True)
        self.special = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    @cached_property
    def reads(self) -> set[str]:
        """The variables that it takes from outside. Jinja cannot parse the tags that transformers adds."""
        source = re.sub(r"{%-?\s*(?:end)?generation\s*-?%}", "", self.source)
        environment = Environment(extensions=["jinja2.ext.loopcontrols"])
        try:
            return meta.find_undeclared_variables(environment.parse(source))
        except TemplateError:
            return set()

    def render(
        self, messages: list[Message], tools: list[Tool], variables: Mapping[str, Any], *, prompt: bool = False
    ) -> str:
        if reserved := self._reserved.intersection(variables):
            raise PagemoeError(f"chat_template_kwargs cannot set {min(reserved)}, which is not a template's variable")
        options = {"tools": tools or None, "tokenize": False, "add_generation_prompt": prompt, **self._program}
        try:
            return self._tokenizer.apply_chat_template(messages, **options, **variables)
        except Exception as error:  # a template is a program, and can fail in any way
            reason = " ".join(str(error).split())[:200]
            raise TemplateRefusal(f"the model's chat template refuses this chat ({reason})") from None


def _clock_fields(now: datetime) -> dict[str, str]:
    """Each strftime code with its value. Windows has no %-d and its like, so those are made here."""
    fields = {code: now.strftime(f"%{code}") for code in "aAbBcdDeFHIjmMpRSTuwxXyYzZ"}
    return fields | {f"-{code}": str(int(fields[code])) for code in "dHIjmMS"}
