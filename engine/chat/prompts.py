"""Messages and text to tokens, within a context."""

import inspect
import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from pagemoe.chat.messages import Message
from pagemoe.pager.errors import PagemoeError

_CHARACTERS_PER_TOKEN = 8  # more than most text has
_RENDERER_ARGUMENTS = ("messages", "conversations")


class TooLong(PagemoeError):
    """A prompt, or a prompt and its reply, would not fit in the context."""


class Prompts:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, context: int = sys.maxsize) -> None:
        self._tokenizer, self._context = tokenizer, context
        self.has_template = bool(tokenizer.chat_template)
        own = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*own, *_RENDERER_ARGUMENTS} - {"documents"}

    def template_reads(self, name: str, tools: Sequence[Any] = ()) -> bool:
        return self.has_template and name in self._tokenizer.get_chat_template(tools=tools or None)

    def render(self, messages: list[Message], tools: Sequence[Any] = (), variables: Mapping[str, Any] = {}) -> str:
        """The text that the assistant's next turn follows. With no template, that is the messages, a line each."""
        if reserved := self._reserved.intersection(variables):
            raise PagemoeError(f"chat_template_kwargs cannot set {min(reserved)}, which is not a template's variable")
        if tools and not self.template_reads("tools", tools):
            raise PagemoeError("this model's chat template has no place for tools")
        if not self.template_reads("tool_calls", tools):
            messages = [self._with_calls_in_content(message, tools) for message in messages]
        if not self.has_template:
            return "\n".join(message["content"] for message in messages)
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=tools or None, add_generation_prompt=True, tokenize=False, **variables
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise PagemoeError(f"the model's chat template refused the messages: {str(error)[:200]}") from error

    def encode(self, text: str, *, rendered: bool) -> list[int]:
        """A huge text is refused from its start alone, since tokenising all of it takes seconds and gigabytes."""
        tokenizer, size = self._tokenizer, _CHARACTERS_PER_TOKEN * max(self._context, 1024)
        while size < len(text):
            if len(tokenizer(text[:size], verbose=False)["input_ids"]) > 2 * self._context:
                raise TooLong(f"the prompt is far longer than the context of {self._context} tokens")
            size *= 2
        if rendered and self.has_template:  # the template writes any BOS itself
            return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        has_bos = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
        # With nothing to continue, start a new document.
        start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        return tokenizer(text, add_special_tokens=not has_bos, verbose=False)["input_ids"] or [start]

    def reply_limit(self, prompt: Sequence[int], wanted: int | None) -> int:
        """`wanted` tokens, or if that is None all that the context leaves."""
        if not prompt:
            raise PagemoeError("the prompt has no tokens")
        if len(prompt) + (wanted or 1) > self._context:
            reply = f" and {wanted} for the reply" if wanted else ""
            raise TooLong(f"the context is {self._context} tokens, but this needs {len(prompt)} for the prompt{reply}")
        return wanted or self._context - len(prompt)

    def _with_calls_in_content(self, message: Message, tools: Sequence[Any]) -> Message:
        """Granite 3's template, among others, expects earlier calls as the text that the model wrote."""
        calls = [call["function"] for call in message.get("tool_calls", ())]
        if calls and self.template_reads("<|tool_call|>", tools):
            written = "<|tool_call|>" + json.dumps(calls, ensure_ascii=False)
        else:
            written = "".join(f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>" for call in calls)
        return message | {"content": message["content"] + written}


def encode_prompt(tokenizer: PreTrainedTokenizerBase, text: str, *, raw: bool, system: str | None = None) -> list[int]:
    """A user's first message; or text to continue, if `raw` or the model has no chat template."""
    prompts = Prompts(tokenizer)
    if raw or not prompts.has_template:
        if system is not None:
            raise PagemoeError("a system prompt needs the chat template, which is not in use here")
        return prompts.encode(text, rendered=False)
    messages = [{"role": "system", "content": system}] * (system is not None) + [{"role": "user", "content": text}]
    try:
        return prompts.encode(prompts.render(messages), rendered=True)
    except PagemoeError as error:
        raise PagemoeError(f"{error}; try --raw") from error
