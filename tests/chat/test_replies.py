"""Reasoning and tool calls come out the same however the text is cut into tokens."""

from itertools import groupby

import pytest

from pagemoe.chat.replies import Reasoning, ReplyParser
from pagemoe.chat.tool_calls import ToolCall

SCHEMA = {"properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
OSLO, NOW = ToolCall("weather", '{"city": "Oslø"}'), ToolCall("now", "{}")
OSLO_JSON, NOW_JSON = '{"name": "weather", "arguments": {"city": "Oslø"}}', '{"name": "now", "arguments": {}}'
HMM = Reasoning("Hm,\n\nso.")
HARMONY = "<|channel|>analysis<|message|>Hm,\n\nso.<|end|><|start|>assistant<|channel|>"
CASES = {
    "plain": ("", " \n a < b, <thin> <think> \n", [" \n a < b, <thin> <think> \n"]),
    "blank": ("", " \n", [" \n"]),
    "cut in a marker": ("", "<thi", ["<thi"]),
    "qwen3 thought": ("", "<think>\nHm,\n\nso.\n</think>\n\nYes.", [HMM, "Yes."]),
    "qwen3 empty thought": ("", "<think>\n\n</think>\n\nYes.", ["Yes."]),
    "qwen3 thought opened by the prompt": ("<think>\n", "Hm,\n\nso.\n</think>\n\nYes.", [HMM, "Yes."]),
    "qwen3 thinking off": ("<think>\n\n</think>\n\n", "Yes.", ["Yes."]),
    "unfinished thought": ("", "<think>Hm,\n\nso.", [HMM]),
    "a call in a thought": ("", "<think>try <tool_call></think>", [Reasoning("try <tool_call>")]),
    "qwen3 calls": (
        "",
        f"<think>Hm,\n\nso.</think>Wait.\n<tool_call>\n{OSLO_JSON}\n</tool_call>\n<tool_call>{NOW_JSON}</tool_call>\n",
        [HMM, "Wait.", OSLO, NOW],
    ),
    "qwen3-coder call": (
        "",
        "<tool_call>\n<function=weather>\n<parameter=city>\n7\n</parameter>\n<parameter=days>\n7\n</parameter>\n"
        "</function>\n</tool_call>",
        [ToolCall("weather", '{"city": "7", "days": 7}')],
    ),
    "broken call": ("", '<tool_call>{"name": </tool_call>', ['<tool_call>{"name": </tool_call>']),
    "call with no name": ("", "<tool_call>[3]", ["<tool_call>[3]"]),
    "granite calls": ("", f"<|tool_call|>[{OSLO_JSON}, {NOW_JSON}]", [OSLO, NOW]),
    "granite 3.2 thought": (
        "<|start_of_role|>system write after 'Here is my thought process:'",
        "Here is my thought process:\nHm,\n\nso.\n\nHere is my response:\nYes.",
        [HMM, "Yes."],
    ),
    "the same words unasked": (
        "Here is my thought process:",
        "Here is my thought process: no",
        ["Here is my thought process: no"],
    ),
    "granite 3.3 thought": (
        "<|start_of_role|>system between <think></think> and <response></response>",
        "<think>Hm,\n\nso.</think><response>Yes.</response>",
        [HMM, "Yes."],
    ),
    "tags that the user asked for": ("Use <think>, <response>", "<response>1</response>", ["<response>1</response>"]),
    "gpt-oss answer": ("<|start|>assistant", HARMONY + "final<|message|>Yes.", [HMM, "Yes."]),
    "gpt-oss call": (
        "<|start|>assistant",
        HARMONY + 'commentary to=functions.weather <|constrain|>json<|message|>{"city":"Oslø"}',
        [HMM, OSLO],
    ),
}


def joined(pieces):
    merged = []
    for kind, run in groupby(pieces, type):
        if kind is ToolCall:
            merged += run
        else:
            merged.append(kind("".join(piece if kind is str else piece.text for piece in run)))
    return merged


@pytest.mark.parametrize("case", CASES)
def test_a_reply_is_split_the_same_wherever_it_is_cut(case):
    prompt, text, expected = CASES[case]
    for parts in (list(text), *([text[:cut], text[cut:]] for cut in range(len(text)))):
        parser = ReplyParser(prompt, TOOLS)
        pieces = [piece for part in parts for piece in parser.feed(part)]
        assert joined([*pieces, *parser.feed("", final=True)]) == expected


def test_without_tools_a_call_is_only_text():
    text = f"<tool_call>{NOW_JSON}</tool_call>"
    assert list(ReplyParser("").feed(text, final=True)) == [text]
