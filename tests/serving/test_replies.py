"""Reasoning, tool calls and stop strings come out the same however the text is cut into tokens."""

import json
from itertools import groupby

import pytest
import torch
import transformers

from pagemoe.chat.calls import Call
from pagemoe.chat.prompts import Prompts, TooLong
from pagemoe.chat.replies import Reasoning, ReplyParser
from pagemoe.checkpoint.byte_tokenizer import END_ID, byte_tokenizer
from pagemoe.pager.errors import PagemoeError
from pagemoe.serving.sampler import Settings
from pagemoe.serving.sequence import Job

SCHEMA = {"properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
OSLO, NOW = Call("weather", '{"city": "Oslø"}'), Call("now", "{}")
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
        [Call("weather", '{"city": "7", "days": 7}')],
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
        if kind is Call:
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


def scripted(text, *, limit=999, stop=(), **options):
    """The pieces and the end of a job whose model writes `text` and then its end token."""
    tokenizer, pieces = byte_tokenizer(), []
    tokenizer.add_tokens(["<|tool_call|>", "<|channel|>", "<|message|>", "<|other|>"], special_tokens=True)
    settings = Settings(max_new_tokens=limit, stop=stop)
    job = Job([0], settings, transformers.GenerationConfig(), tokenizer, pieces.append, **options)
    ends = (job.advance(torch.eye(len(tokenizer))[token]) for token in [*tokenizer.encode(text), END_ID])
    reason = next(filter(None, ends)).reason
    return joined(pieces), reason


def test_markers_that_are_special_tokens_reach_the_parser_and_others_are_hidden():
    text = f"ø<|other|><|tool_call|>[{OSLO_JSON}, {NOW_JSON}]"
    assert scripted(text, parser=ReplyParser("", TOOLS)) == (["ø", OSLO, NOW], "tool_calls")
    assert scripted(text, parser=ReplyParser("", TOOLS), single_call=True) == (["ø", OSLO], "tool_calls")
    assert scripted(text, parser=ReplyParser("", TOOLS), limit=6) == (["ø<|tool_call|>[{"], "length")
    prompt, text, expected = CASES["gpt-oss call"]
    assert scripted(text, parser=ReplyParser(prompt, TOOLS)) == (expected, "tool_calls")


def test_a_stop_string_ends_the_reply_and_is_never_shown():
    assert scripted("aab🙂aab!c", stop=("zz", "ab!")) == (["aab🙂a"], "stop")
    assert scripted("aab", stop=("ab!",)) == (["aab"], "stop")
    assert scripted("aab!", stop=("ab!",), limit=3) == (["aab"], "length")
    assert scripted("aab!", stop=("ab!",), limit=4) == (["a"], "stop")


def prompts_with(template, context=64):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    return Prompts(tokenizer, context)


def test_earlier_calls_are_written_out_for_a_template_that_ignores_them():
    calls = [{"role": "assistant", "content": "", "tool_calls": [{"function": json.loads(OSLO_JSON)}]}]
    assert prompts_with("{# <|tool_call|> #}{{ messages[0].content }}").render(calls) == f"<|tool_call|>[{OSLO_JSON}]"
    assert prompts_with("{{ messages[0].content }}").render(calls) == f"<tool_call>\n{OSLO_JSON}\n</tool_call>"
    own = "{{ messages[0].content }}|{{ messages[0].tool_calls[0].function.arguments.city }}"
    assert prompts_with(own).render(calls) == "|Oslø"


def test_a_model_with_no_template_continues_the_messages_and_takes_no_tools():
    messages = [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}]
    assert prompts_with(None).render(messages) == "a\nb"
    with pytest.raises(PagemoeError, match="no place for tools"):
        prompts_with(None).render(messages, TOOLS)


def test_a_huge_prompt_is_refused_from_its_start():
    with pytest.raises(TooLong, match="far longer"):
        prompts_with(None).encode("word " * 10**6, rendered=False)
