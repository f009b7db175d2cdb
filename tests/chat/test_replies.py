"""Reasoning and tool calls come out the same however the text is cut into tokens."""

import json
import random

import pytest
from chat_support import AWKWARD, TAGS, parsed, real_tokenizer

from pagemoe.chat.prompts import Prompts
from pagemoe.chat.replies import Reasoning
from pagemoe.chat.syntaxes import COMMON
from pagemoe.chat.tool_calls import ToolCall
from pagemoe.checkpoint.byte_tokenizer import byte_tokenizer

SCHEMA = {"properties": {"city": {"type": "string"}, "days": {"type": "integer"}, "wet": {"type": "boolean"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
OSLO, NOW = ToolCall("weather", '{"city": "Oslø"}'), ToolCall("now", "{}")
OSLO_JSON, NOW_JSON = '{"name": "weather", "arguments": {"city": "Oslø"}}', '{"name": "now", "arguments": {}}'
HMM = Reasoning("Hm,\n\nso.")
HARMONY = "<|channel|>analysis<|message|>Hm,\n\nso.<|end|><|start|>assistant<|channel|>"
XML = "<tool_call>\n<function=weather>\n%s</function>\n</tool_call>"
INNER = "Write <function=f>\n<parameter=x>\n1\n</parameter>\n<parameter=y>\n2\n</parameter>\n</function> here"


def weather(**arguments):
    return ToolCall("weather", json.dumps(arguments, ensure_ascii=False))


PROMPTS = Prompts(byte_tokenizer())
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
    "python's boolean": ("", XML % "<parameter=wet>\nFalse\n</parameter>\n", [weather(wet=False)]),
    "no closing tags": (
        "",
        XML % "<parameter=city>\nOslø\n" + XML % "<parameter=city>\nRome\n<parameter=days>\n3\n</parameter>\n",
        [OSLO, weather(city="Rome", days=3)],
    ),
    "no opening tag": ("", "See.\n" + (XML % "<parameter=city>\nOslø\n</parameter>\n")[12:], ["See.", OSLO]),
    "a call inside an argument": (
        "",
        XML % f"<parameter=city>\n{INNER}\n</parameter>\n<parameter=days>\n3\n</parameter>\n",
        [weather(city=INNER, days=3)],
    ),
    "types from the schema": (
        "",
        '<tool_call>{"name": "weather", "arguments": {"city": 7, "days": "3", "wet": "true"}}</tool_call>',
        [weather(city="7", days=3, wet=True)],
    ),
    "half a character": ("", '<tool_call>{"name": "weather", "args": {"city": "\\ud83d"}}', [weather(city="\ufffd")]),
    "glm": ("", "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslø</arg_value>\n</tool_call>", [OSLO]),
    "gemma": (
        "",
        '<|channel>thought\nHm,\n\nso.<channel|><|tool_call>call:weather{city:<|"|>Oslø<|"|>}<tool_call|>',
        [HMM, OSLO],
    ),
    "minimax": (
        "<think>\n",
        'Hm,\n\nso.\n</think>\n\n<minimax:tool_call>\n<invoke name="weather">\n'
        '<parameter name="city">Oslø</parameter>\n'
        '</invoke>\n<invoke name="now">\n</invoke>\n</minimax:tool_call>',
        [HMM, OSLO, NOW],
    ),
    "kimi": (
        "",
        "Wait.<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>"
        '{"city": "Oslø"}<|tool_call_end|><|tool_calls_section_end|>',
        ["Wait.", OSLO],
    ),
    "lfm2": ("", '<|tool_call_start|>[weather(city="Oslø"), now()]<|tool_call_end|>Soon.', [OSLO, NOW, "Soon."]),
    "older mistral": ("", f"[TOOL_CALLS] [{OSLO_JSON}]", [OSLO]),
    "a broken call, then a good one": ("", f"<tool_call>{{x<tool_call>{NOW_JSON}</tool_call>", ["<tool_call>{x", NOW]),
    "gpt-oss cut in a header": ("<|start|>assistant", HARMONY + "fin", [HMM]),
    "gpt-oss with no end": ("<|start|>assistant", HARMONY.replace("<|end|>", "") + "final<|message|>A", [HMM, "A"]),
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


def every_split(text):
    return list(text), *([text[:cut], text[cut:]] for cut in range(len(text)))


@pytest.mark.parametrize("case", CASES)
def test_a_reply_is_split_the_same_wherever_it_is_cut(case):
    prompt, text, expected = CASES[case]
    for parts in every_split(text):
        assert parsed(PROMPTS.parser(prompt, TOOLS), parts) == expected, parts


def test_without_tools_a_call_is_only_text():
    text = f"<tool_call>{NOW_JSON}</tool_call>"
    assert parsed(PROMPTS.parser(""), [text]) == [text]


@pytest.mark.parametrize("syntax", COMMON, ids=lambda syntax: syntax.sign)
def test_arguments_may_hold_any_text(syntax):
    for city in (*AWKWARD, *TAGS, "C:\\new", ""):
        text = syntax.write([{"name": "weather", "arguments": {"city": city, "days": 2}}, json.loads(NOW_JSON)])
        assert parsed(PROMPTS.parser("", TOOLS), list(text)) == [weather(city=city, days=2), NOW], text


def test_damaged_replies_parse_alike_in_any_pieces_and_can_be_sent_back():
    rng, texts, prompts = random.Random(0), list(CASES.values()), Prompts(real_tokenizer("gptoss"))
    for _ in range(150):
        (prompt, first, _), (_, second, _) = rng.sample(texts, 2)
        text = first[: rng.randrange(len(first) + 1)] + second[rng.randrange(len(second)) * rng.randrange(2) :]
        pieces = parsed(PROMPTS.parser(prompt, TOOLS), [text])
        assert parsed(PROMPTS.parser(prompt, TOOLS), list(text)) == pieces, (prompt, text)
        calls = [{"function": vars(piece)} for piece in pieces if isinstance(piece, ToolCall)]
        text = prompts.render([{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": calls}], TOOLS)
        assert text.count("<|call|>") == len(calls)


def test_a_tokenizers_own_response_template_is_honoured():
    tokenizer = byte_tokenizer()
    calls = {"open": "[do]", "close": "[done]", "content": "json", "repeats": True}
    calls["transform"] = {"type": "function", "function": "{content}"}
    fields = {"thinking": {"open": "[hm]", "close": "[/hm]"}, "tool_calls": calls, "content": {}}
    tokenizer.response_template = {"start_anchor": "[bot]", "fields": fields}
    for parts in every_split(f"Hm,\n\nso.[/hm] Yes. [do]{OSLO_JSON}[done][do]{{no[done]"):
        assert parsed(Prompts(tokenizer).parser("[bot][hm]", TOOLS), parts) == [HMM, "Yes.", OSLO, "[do]{no[done]"]
