"""Adapting a chat to a template, so that all of it reaches the model. What a template can take is left alone."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime

from transformers import PreTrainedTokenizerBase

from pagemoe.chat.audit import MarkedChat
from pagemoe.chat.json_values import dump
from pagemoe.chat.messages import Chat, Correction, Message, Tool
from pagemoe.chat.spelling import Spelling, results_of
from pagemoe.chat.template import Template, TemplateRefusal
from pagemoe.chat.traits import Traits

_LOSS = "pagemoe_loss"  # marks the replies that carry loss while messages are merged and split
_EXAMPLE_CALL = {"name": "function_name", "arguments": {"parameter": "value"}}


@dataclass(frozen=True, kw_only=True)
class AdaptedChat(Chat):
    spelling: Spelling


class Dialect:
    """One template, and the way to speak to it."""

    def __init__(self, template: Template) -> None:
        self.template, self.traits = template, Traits(template)

    def adapt(self, chat: Chat) -> AdaptedChat:
        replies = set(chat.replies)
        messages = [message | {_LOSS: index in replies} for index, message in enumerate(chat.messages)]
        has_calls = any("tool_calls" in message for message in messages)
        spelling = (self.traits.calls if has_calls else None) or self.traits.plain
        tools, corrections = chat.tools, set(chat.corrections)
        if tools:
            style, left_out = self.traits.tools(tools)
            if left_out:
                messages = self._with_tools(messages, [tools[at] for at in sorted(left_out)], teach=style is None)
            if left_out or style != "given":
                corrections.add(Correction.TOOLS)
            tools = tools if style else []
            spelling = replace(spelling, tools=style or "given")  # type: ignore[arg-type]
        steps = (self._calls, Correction.CALLS), (self._systems, Correction.SYSTEM), (self._turns, Correction.CALLS)
        for step, correction in steps:
            if (adapted := list(step(messages))) != messages:
                corrections.add(correction)
            messages = adapted
        if spelling.string_arguments or spelling.ids != "given":
            corrections.add(Correction.CALLS)
        if spelling.parts:
            corrections.add(Correction.PARTS)
        return AdaptedChat(
            messages=[{name: value for name, value in each.items() if name != _LOSS} for each in messages],
            replies=[index for index, message in enumerate(messages) if message.get(_LOSS)],
            tools=tools,
            variables=chat.variables,
            corrections=frozenset(corrections),
            spelling=spelling,
        )

    def render(self, chat: AdaptedChat, *, prompt: bool = False) -> str:
        return chat.spelling.render(self.template, chat, prompt=prompt)

    def check(self, chat: AdaptedChat, *, prompt: bool = False) -> int:
        """Refuse a chat that does not reach the text whole. Returns how many replies lose their reasoning."""
        marked = MarkedChat(replace(chat, tools=[]))  # `adapt` has seen to the tools
        text = chat.spelling.render(self.template, replace(marked.chat, tools=chat.tools), prompt=prompt)
        missing = marked.missing_from(text)
        if lost := next((part for part in missing if part.kind != "reasoning"), None):
            raise TemplateRefusal(f"the model's chat template leaves out {lost.description}")
        return len({part.index for part in missing})

    def _with_tools(self, messages: list[Message], tools: list[Tool], *, teach: bool) -> list[Message]:
        """Describe tools in the system message."""
        text = "You may call these tools:\n" + "\n".join(map(dump, tools))
        if teach:
            text += "\n\nWrite a call like this:\n" + self.template.format.syntax.write([_EXAMPLE_CALL])
        if messages and messages[0]["role"] == "system":
            return [_merged(messages[0], {"content": text}), *messages[1:]]
        return [{"role": "system", "content": text}, *messages]

    def _calls(self, messages: list[Message]) -> Iterator[Message]:
        traits, form, moved = self.traits, self.template.format, set[int | None]()
        for index, message in enumerate(messages):
            calls = message.get("tool_calls")
            if index in moved:
                continue
            if message["role"] == "tool" and not traits.results:
                yield {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
            elif not calls:
                yield message
            elif traits.calls is None:
                written = form.syntax.write([call["function"] for call in calls])
                if not form.syntax.text_argument:  # templates drop what precedes this tag, which JSON can escape
                    written = written.replace("</think>", "<\\/think>")
                yield _without(message, "tool_calls") | {"content": message["content"] + written}
            else:
                if message["content"].strip() and not traits.text_with_calls:
                    if form.preamble:
                        message = message | {"content": "", "preamble": message["content"]}
                    else:
                        yield _without(message, "tool_calls")
                        message = _without(message, "reasoning_content") | {"content": ""}
                if len(calls) == 1 or traits.parallel_calls:
                    yield message
                    continue
                for call, result in zip(calls, results := results_of(messages, index), strict=True):
                    yield message | {"tool_calls": [call]}
                    yield from () if result is None else [messages[result]]
                    message = _without(message, "reasoning_content", "preamble") | {"content": ""}
                moved.update(results)

    def _systems(self, messages: list[Message]) -> Iterator[Message]:
        """One that comes late becomes the user's, since moving it up would show it to the earlier replies."""
        count = next((at for at, message in enumerate(messages) if message["role"] != "system"), len(messages))
        first, rest = messages[:count], messages[count:]
        if count > 1 and not self.traits.second_system:
            first = [_merged(*first)]
        if first and not self.traits.system:
            opening = rest[:1] if rest and rest[0]["role"] == "user" else []
            first, rest = [_merged(*first, *opening) | {"role": "user"}], rest[len(opening) :]
        yield from first
        for message in rest:
            yield message | {"role": "user"} if message["role"] == "system" and not self.traits.late_system else message

    def _turns(self, messages: list[Message]) -> list[Message]:
        """For templates that insist on turns that alternate, or on words in each."""
        traits, turns = self.traits, list[Message]()
        for message in messages:
            pair = turns[-1]["role"] if turns else None, message["role"]
            if pair == ("user", "user") and not traits.second_user:
                message = _merged(turns.pop(), message)
            elif pair == ("tool", "user") and not traits.user_after_result:
                turns.append({"role": "assistant", "content": " "})
            elif pair[1] == "assistant" and not message["content"] and "tool_calls" not in message:
                message = message if traits.empty_reply else message | {"content": " "}
            turns.append(message)
        return turns


class Dialects:
    """A tokenizer's dialects, for chats without tools and with them. `now` stops the templates' clock."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, now: datetime | None = None) -> None:
        self._tokenizer, self._now, self._made = tokenizer, now, dict[bool, Dialect]()

    def choose(self, tools: object = ()) -> Dialect:
        key = bool(tools) and isinstance(self._tokenizer.chat_template, dict)
        if key not in self._made:
            self._made[key] = Dialect(Template(self._tokenizer, self._now, tools=key))
        return self._made[key]

    def end_tokens(self) -> list[int]:
        """The tokens that close the assistant's turn, which a base model's generation config may not list."""
        return self._tokenizer.convert_tokens_to_ids(self.choose().traits.end_tokens)


def _merged(*messages: Message) -> Message:
    return messages[0] | {"content": "\n\n".join(filter(None, (message["content"] for message in messages)))}


def _without(message: Message, *names: str) -> Message:
    return {name: value for name, value in message.items() if name not in names}
