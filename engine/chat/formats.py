"""How each family lays a reply out, as templates for transformers' response parser."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from pagemoe.chat import syntaxes
from pagemoe.chat.json_values import Json
from pagemoe.chat.syntaxes import CallSyntax


@dataclass(frozen=True)
class Thought:
    opens: str
    closes: str
    opener: str = ""  # a pattern, where a thought can start in several ways or places
    closer: str = ""
    resumes: str = ""  # what a model writes between a thought and the next part of its reply


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    syntax: CallSyntax = syntaxes.QWEN_JSON  # the one that this model writes
    thoughts: tuple[Thought, ...] = ()
    layout: str = ""  # a pattern for headers and other markers that say nothing
    answer: str = ""  # what a model writes before its answer
    before_calls: str = ""
    many_calls: bool = True  # in one reply
    stops: tuple[str, ...] = ()  # tokens that end a turn, besides the one that follows a plain reply
    # For a template with no place for text before a call: a pattern for what precedes its name, and the text's spelling
    preamble: tuple[str, str] | None = None
    results: str = ""  # a pattern for tools' results, if the template puts them inside the assistant's turn

    @property
    def syntaxes(self) -> tuple[CallSyntax, ...]:
        return tuple(dict.fromkeys((self.syntax, *syntaxes.COMMON)))

    def open_thought(self, prompt: str) -> Thought | None:
        """The thought that the prompt has begun."""
        return next((thought for thought in self.thoughts if prompt.rstrip().endswith(thought.opens)), None)

    def response_template(
        self, calls: Sequence[CallSyntax], *, start: bool = True, called: CallSyntax | None = None
    ) -> Json:
        """A `call` region runs to the end of the text, since only its reader can tell where the arguments end.

        Past the `start` of a reply, a thought opens only if it has a header of its own.
        """
        text: Json = {"content_args": {"strip": False}}
        fields: Json = {"content": text}
        for number, thought in enumerate(self.thoughts):
            if opener := thought.opener or (rf"\A\s*{re.escape(thought.opens)}" if start else ""):
                closer = thought.closer or re.escape(thought.closes)
                fields[f"reasoning_{number}"] = text | {"open_pattern": opener, "close_pattern": closer}
        layout = [self.layout, called.wrappers if called else ""]
        if calls:
            openers = "|".join(each.opener for each in calls if start or not each.opener.startswith(r"\A")) or "(?!)"
            fields["call"] = text | {"open_pattern": f"(?P<opener>{openers})", "transform": ["{opener}", "{content}"]}
            layout += [re.escape(each.opens.strip()) for each in calls if each.body in ("tags", "json")]
        if pattern := "|".join(filter(None, layout)):
            # Of two openers that match the same text, that of the field whose name sorts first wins.
            fields["wrapper"] = {"open_pattern": pattern, "close_pattern": ""}
        return {"start_anchor_pattern": r"\A", "fields": fields}


_THINK = Thought("<think>", "</think>")
_THOUGHTS = (_THINK, Thought("[THINK]", "[/THINK]"), Thought("<|channel>thought", "<channel|>"))
_GRANITE_WORDS = Thought("Here is my thought process:", "Here is my response:")
_HEADER_REST = r"(?:[^<]|<\|channel\|>|<\|constrain\|>){0,300}"

_HARMONY = ReplyFormat(
    syntax=syntaxes.HARMONY,
    thoughts=(
        Thought(
            "<|channel|>analysis<|message|>",
            "<|end|>",
            opener=rf"(?:<\|start\|>assistant)?<\|channel\|>analysis{_HEADER_REST}<\|message\|>",
            closer=r"<\|end\|>|(?=<\|start\|>|<\|channel\|>)",
            resumes="<|start|>assistant",
        ),
    ),
    layout=rf"(?:<\|start\|>|<\|channel\|>|\A to=){_HEADER_REST}(?:<\|message\|>|\Z)|<\|end\|>",
    answer="<|channel|>final<|message|>",
    many_calls=False,
    stops=("<|call|>", "<|return|>"),
    preamble=(r"<\|start\|>assistant to=functions\.", "<|start|>assistant<|channel|>commentary<|message|>{}<|end|>"),
)
_MUSE = ReplyFormat(
    syntax=syntaxes.MUSE,
    thoughts=(
        Thought(
            " to=self<|message|>",
            "<|eom|>",
            opener=r"(?:\A|<\|start\|>assistant) to=self<\|message\|>",
            resumes="<|start|>assistant",
        ),
    ),
    layout=r"(?:\A|<\|start\|>assistant)(?: to=[^\s<]+)?<\|message\|>|<\|eom\|>",
    answer=" to=user<|message|>",
    before_calls=" to=$NAME<|message|>",
    many_calls=False,
)
_INKLING = ReplyFormat(
    syntax=syntaxes.INKLING,
    thoughts=(
        Thought("<|content_thinking|>", "<|end_message|>", r"<\|content_thinking\|>", resumes="<|message_model|>"),
    ),
    layout=r"<\|message_model\|>|<\|content_text\|>|<\|end_message\|>",
    answer="<|content_text|>",
    stops=("<|content_model_end_sampling|>",),
)
_GEMMA = ReplyFormat(
    syntax=syntaxes.GEMMA,
    thoughts=(Thought("<|channel>thought", "<channel|>", r"<\|channel>thought"),),
    layout=r"<\|turn>model\n",
    stops=("<|tool_response>",),
    preamble=(r"<\|tool_call>call:", "{}"),
    results=r"(?<=<\|tool_response>)response:.*?<tool_response\|>(?!<\|tool_response>)",
)


def format_of(template: str, prompt: str = "") -> ReplyFormat:
    """The format that a chat template's source shows signs of. A prompt can ask for more markers."""
    common = _format_in(template)
    if common.thoughts is not _THOUGHTS:
        return common
    if prompt.endswith("<|start|>assistant"):
        return _HARMONY
    # Granite's words and tags are markers only where its system prompt asks for them. Elsewhere they are text.
    system = prompt.partition("<|end_of_text|>")[0] if prompt.startswith("<|start_of_role|>system") else ""
    if _GRANITE_WORDS.opens in system:
        return replace(common, thoughts=(_GRANITE_WORDS, *_THOUGHTS))
    return replace(common, layout="</?response>") if "<think>" in system and "<response>" in system else common


@lru_cache(8)
def _format_in(template: str) -> ReplyFormat:
    for own in (_INKLING, _MUSE, _HARMONY, _GEMMA):
        if re.search(own.syntax.sign, template):
            return own
    found = (each for each in (*syntaxes.COMMON, syntaxes.LLAMA) if re.compile(each.sign, re.DOTALL).search(template))
    syntax = next(found, syntaxes.QWEN_JSON)
    return ReplyFormat(
        syntax=syntax,
        thoughts=_THOUGHTS,
        many_calls=syntax is not syntaxes.LLAMA,
        stops=("<|observation|>", "<|user|>") if syntax is syntaxes.GLM else (),
        preamble=(r'\[TOOL_CALLS\] ?\[\{"name": "', "{}") if syntax is syntaxes.MISTRAL_LIST else None,
    )
