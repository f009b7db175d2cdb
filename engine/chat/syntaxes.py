"""How each family spells a tool call. One description serves to read a call, to write one, and to constrain one."""

import re
from dataclasses import dataclass
from functools import cached_property
from string import Template
from typing import Any, Literal

from pagemoe.chat.json_values import Json, dump

NAME = r"[^\s<>\[\]{}()\"'`|]{1,256}"  # of a function


@dataclass(frozen=True, kw_only=True)
class CallSyntax:
    """In the spellings, $NAME, $INDEX, $ARGUMENTS, $KEY and $VALUE stand for what varies."""

    sign: str  # a pattern, found in the templates that use this syntax
    opener: str  # a pattern for a call's start, up to its arguments. Its one group, if any, is the function's name
    # What follows the opener: JSON with the name in it, JSON arguments, tags, or arguments like Gemma's or Python's
    body: Literal["call", "json", "tags", "braces", "python"]
    call: str
    argument: str = ""  # empty where the arguments are one JSON object
    text_argument: str = ""  # for a string, which it writes with no escapes
    cdata: bool = False  # a string that holds markup is written as XML's character data
    comma: str = ""
    opens: str = ""  # a group of calls
    between: str = ""
    closes: str = ""
    wrappers: str = ""  # a pattern for what stands around calls and says nothing
    key: str = ""  # for tags, patterns: what precedes a value, with the key as its first group
    value_end: str = ""
    call_end: str = ""

    @cached_property
    def opening(self) -> re.Pattern[str]:
        return re.compile(self.opener, re.DOTALL)

    def write(self, functions: list[Json]) -> str:
        calls = [
            fill(self.call, NAME=function["name"], INDEX=str(index), ARGUMENTS=self._arguments(function["arguments"]))
            for index, function in enumerate(functions)
        ]
        return self.opens + self.between.join(calls) + self.closes

    def _arguments(self, arguments: Json) -> str:
        return self.comma.join(map(self._argument, arguments.items())) if self.argument else dump(arguments)

    def _argument(self, pair: tuple[str, Any]) -> str:
        key, value = pair
        if isinstance(value, str) and self.text_argument:
            value = f"<![CDATA[{value}]]>" if self.cdata and re.search("[<&\n]", value) else value
            return fill(self.text_argument, KEY=key, VALUE=value)
        return fill(self.argument, KEY=key, VALUE=dump(value))


def fill(spelling: str, **values: str) -> str:
    return Template(spelling).safe_substitute(values)


def _invoke(prefix: str, group: str, *, typed: bool = False) -> CallSyntax:
    """MiniMax's tags, which others have taken up with a prefix. DeepSeek's also say whether a value is a string."""
    argument = f'<{prefix}parameter name="$KEY"%s>$VALUE</{prefix}parameter>\n'
    return CallSyntax(
        sign=f"<{group}>" if not typed else rf"\A(?=.*{_DSML}).*{group.removeprefix(_DSML)}>",
        opener=rf'<{prefix}invoke name="({NAME})">',
        body="tags",
        call=f'<{prefix}invoke name="$NAME">\n$ARGUMENTS</{prefix}invoke>\n',
        argument=argument % (' string="false"' * typed),
        text_argument=argument % (' string="true"' * typed),
        opens=f"<{group}>\n",
        closes=f"</{group}>",
        wrappers=rf"</?{_DSML}(?: |tool_|function_)calls>" if typed else f"</?{group}>",  # their openers are alike
        key=rf'<{prefix}parameter name="([^"\n]+)"(?: string="(true|false)")?>',
        value_end=f"</{prefix}parameter>",
        call_end=f"</{prefix}invoke>",
    )


def _deepseek(text: str) -> str:
    """Its tokens have full-width bars, and blocks for spaces."""
    return text.replace("!", "\uff5c").replace("~", "\u2581")


_JSON_CALL = '{"name": "$NAME", "arguments": $ARGUMENTS}'
_DSML = _deepseek("!DSML!")
_DEEPSEEK_GROUP: Json = {
    "body": "json",
    "opens": _deepseek("<!tool~calls~begin!>"),
    "closes": _deepseek("<!tool~calls~end!>"),
    "wrappers": _deepseek(r"<!tool~calls~(?:begin|end)!>|(?:```\s*)?<!tool~call~end!>"),
}

QWEN_JSON = CallSyntax(
    sign="<tool_call>",
    opener=r"<tool_call>\s*[{\[]",
    body="call",
    call=f"<tool_call>\n{_JSON_CALL}\n</tool_call>",
    between="\n",
    wrappers="</tool_call>",
)
QWEN_XML = CallSyntax(
    sign="<function=",
    opener=rf"(?:<tool_call>\s*)?<function=({NAME})>",
    body="tags",
    call="<tool_call>\n<function=$NAME>\n$ARGUMENTS</function>\n</tool_call>",
    argument="<parameter=$KEY>\n$VALUE\n</parameter>\n",
    text_argument="<parameter=$KEY>\n$VALUE\n</parameter>\n",
    between="\n",
    wrappers="</tool_call>",
    key=r"<parameter=([^>\n]+)>",
    value_end="</parameter>",
    call_end="</function>|</tool_call>",
)
GLM = CallSyntax(
    sign="<arg_key>",
    opener=rf"<tool_call>\s*({NAME})\s*(?=<arg_key>|</tool_call>)",
    body="tags",
    call="<tool_call>$NAME$ARGUMENTS</tool_call>",
    argument="<arg_key>$KEY</arg_key><arg_value>$VALUE</arg_value>",
    text_argument="<arg_key>$KEY</arg_key><arg_value>$VALUE</arg_value>",
    key=r"<arg_key>([^<\n]+)</arg_key>\s*<arg_value>",
    value_end="</arg_value>",
    call_end="</tool_call>",
)
GEMMA = CallSyntax(
    sign=r"<\|tool_call>",
    opener=rf"<\|tool_call>\s*call:({NAME})\{{",
    body="braces",
    call="<|tool_call>call:$NAME{$ARGUMENTS}<tool_call|>",
    argument="$KEY:$VALUE",
    text_argument='$KEY:<|"|>$VALUE<|"|>',
    comma=",",
    wrappers=r"<tool_call\|>",
)
HARMONY = CallSyntax(
    sign=r"<\|channel\|>",
    opener=rf"(?:<\|start\|>assistant)?(?:<\|channel\|>\w+)? ?to=functions\.({NAME})"
    r"(?: ?<\|channel\|>\w+)? ?(?:<\|constrain\|>)? ?\w*<\|message\|>\s*\{",
    body="json",
    call="<|channel|>commentary to=functions.$NAME <|constrain|>json<|message|>$ARGUMENTS",
    wrappers=r"<\|call\|>",
)
GRANITE = CallSyntax(
    sign=r"<\|tool_call\|>",
    opener=r"<\|tool_call\|>\s*[{\[]",
    body="call",
    call=_JSON_CALL,
    opens="<|tool_call|>[",
    between=", ",
    closes="]",
)
LLAMA = CallSyntax(
    sign='"parameters": dictionary',
    opener=r'\A\s*(?:<\|python_tag\|>)?\{(?=\s*"name")',
    body="call",
    call='{"name": "$NAME", "parameters": $ARGUMENTS}',
)
INKLING = CallSyntax(
    sign=r"<\|content_invoke_tool_json\|>",
    opener=rf"(?:\A|<\|message_model\|>){NAME}<\|content_invoke_tool_json\|>\{{",
    body="call",
    call='$NAME<|content_invoke_tool_json|>{"name":"$NAME","args":$ARGUMENTS}<|end_message|>',
    between="<|message_model|>",
)
MISTRAL_LIST = CallSyntax(
    sign=r"\[TOOL_CALLS\]",
    opener=r"\[TOOL_CALLS\]\s*[{\[]",
    body="call",
    call=_JSON_CALL,
    opens="[TOOL_CALLS][",
    between=", ",
    closes="]",
)
MUSE = _invoke("atem:", "atem:function_calls")
# These are told apart by their openers, so a reply is searched for all of them. A template's own is the first that
# it shows the sign of.
COMMON = (
    _invoke("", "minimax:tool_call"),
    *(
        _invoke(_DSML + space, _DSML + group, typed=True)
        for space, group in ((" ", " calls"), ("", "tool_calls"), ("", "function_calls"))
    ),
    CallSyntax(
        sign="```json.{0,200}" + _deepseek("<!tool~call~end!>"),
        opener=_deepseek(rf"<!tool~call~begin!>function<!tool~sep!>({NAME})\s*```json\s*\{{"),
        call=_deepseek("<!tool~call~begin!>function<!tool~sep!>$NAME\n```json\n$ARGUMENTS\n```<!tool~call~end!>"),
        between="\n",
        **_DEEPSEEK_GROUP,
    ),
    CallSyntax(
        sign=_deepseek("<!tool~sep!>"),
        opener=_deepseek(rf"<!tool~call~begin!>({NAME})<!tool~sep!>\s*\{{"),
        call=_deepseek("<!tool~call~begin!>$NAME<!tool~sep!>$ARGUMENTS<!tool~call~end!>"),
        **_DEEPSEEK_GROUP,
    ),
    CallSyntax(  # Kimi's
        sign=r"<\|tool_call_begin\|>",
        opener=rf"<\|tool_call_begin\|>\s*(?:functions\.)?({NAME}):\d+\s*<\|tool_call_argument_begin\|>\s*\{{",
        body="json",
        call="<|tool_call_begin|>functions.$NAME:$INDEX<|tool_call_argument_begin|>$ARGUMENTS<|tool_call_end|>",
        opens="<|tool_calls_section_begin|>",
        closes="<|tool_calls_section_end|>",
        wrappers=r"<\|tool_calls_section_begin\|>|<\|tool_calls_section_end\|>|<\|tool_call_end\|>",
    ),
    CallSyntax(  # LFM2's
        sign=r"<\|tool_call_start\|>|<\|tool_list_start\|>|List of tools: ",
        opener=r"<\|tool_call_start\|>\s*\[",
        body="python",
        call="$NAME($ARGUMENTS)",
        argument="$KEY=$VALUE",
        comma=", ",
        opens="<|tool_call_start|>[",
        between=", ",
        closes="]<|tool_call_end|>",
        wrappers=r"<\|tool_call_end\|>",
    ),
    CallSyntax(  # Olmo's
        sign="<function_calls>",
        opener=rf"<function_calls>\s*(?={NAME}\()",
        body="python",
        call="$NAME($ARGUMENTS)",
        argument="$KEY=$VALUE",
        comma=", ",
        opens="<function_calls>",
        between="\n",
        closes="</function_calls>",
    ),
    CallSyntax(  # Mistral's
        sign=r"\[ARGS\]",
        opener=rf"\[TOOL_CALLS\]\s*({NAME})(?:\[CALL_ID\]\w+)?\[ARGS\]\s*\{{",
        body="json",
        call="[TOOL_CALLS]$NAME[ARGS]$ARGUMENTS",
    ),
    MISTRAL_LIST,
    CallSyntax(  # MiniCPM's
        sign="<function name=",
        opener=rf'<function name="({NAME})">',
        body="tags",
        call='<function name="$NAME">$ARGUMENTS</function>',
        argument='<param name="$KEY">$VALUE</param>',
        text_argument='<param name="$KEY">$VALUE</param>',
        cdata=True,
        between="\n",
        key=r'<param name="([^"\n]+)">',
        value_end="</param>",
        call_end="</function>",
    ),
    GEMMA,
    GRANITE,
    GLM,
    QWEN_XML,
    QWEN_JSON,
)
