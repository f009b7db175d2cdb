"""Every spelling of a chat gives the same text, and each known way of losing part of one is closed."""

import json

import pytest
from chat_support import TOOLS, call, real_tokenizer, tokenizer_with

from pagemoe.chat.dialect import Dialects
from pagemoe.chat.prompts import Prompts
from pagemoe.chat.transcript import Transcript
from pagemoe.data.records import parse_record

LAMP = TOOLS[0]["function"]
ARGUMENTS = {"room": "hall"}
USER, ANSWER = {"role": "user", "content": "Lamp?"}, {"role": "assistant", "content": "Green."}
RESULT = {"role": "tool", "tool_call_id": "c1", "content": '{"ok": true}'}
ASKS = {"role": "assistant", "content": "Checking.", "reasoning_content": "Hm."}
ASKS["tool_calls"] = [call("set_lamp", ARGUMENTS)]
PLAIN = {"messages": [{"role": "system", "content": "Be brief."}, USER, ASKS, RESULT, ANSWER], "tools": TOOLS[:1]}
SPELLINGS = {
    "older openai": {
        "functions": [LAMP],
        "messages": [
            {"role": "developer", "content": "Be brief."},
            {"role": "user", "content": [{"type": "text", "value": "Lamp?"}]},
            {
                "role": "assistant",
                "content": "Checking.",
                "reasoning": "Hm.",
                "function_call": {"name": "set_lamp", "arguments": json.dumps(ARGUMENTS)},
            },
            {"role": "function", "name": "set_lamp", "content": {"ok": True}},
            ANSWER,
        ],
    },
    "responses": {
        "system": "Be brief.",
        "tools": [{"type": "function", **LAMP}],
        "messages": [
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Lamp?"}]},
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Checking."}]},
            {"type": "function_call", "call_id": "c1", "name": "set_lamp", "arguments": json.dumps(ARGUMENTS)},
            {"type": "function_call_output", "call_id": "c1", "output": RESULT["content"]},
            ANSWER,
        ],
    },
    "anthropic": {
        "system": [{"type": "text", "text": "Be brief."}],
        "tools": [{"name": "set_lamp", "description": LAMP["description"], "input_schema": LAMP["parameters"]}],
        "messages": [
            USER,
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm.", "signature": ""},
                    {"type": "text", "text": "Checking."},
                    {"type": "tool_use", "id": "c1", "name": "set_lamp", "input": ARGUMENTS},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": RESULT["content"]}]},
            ANSWER,
        ],
    },
    "gemini": {
        "system": "Be brief.",
        "tools": json.dumps([{"functionDeclarations": [LAMP]}]),
        "messages": [
            {"role": "user", "parts": [{"text": "Lamp?"}]},
            {
                "role": "model",
                "parts": [
                    {"text": "Hm.", "thought": True},
                    {"text": "Checking."},
                    {"functionCall": {"name": "set_lamp", "args": ARGUMENTS}},
                ],
            },
            {"role": "user", "parts": [{"functionResponse": {"name": "set_lamp", "response": {"ok": True}}}]},
            {"from": "gpt", "value": "Green."},
        ],
    },
}


def transcript(record, tokenizer):
    return Transcript(Dialects(tokenizer).choose(), parse_record(record))


def learnt(record, name):
    made = transcript(record, real_tokenizer(name))
    return [made.text[start:end] for start, end in made.replies()]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_spelling_gives_what_transformers_makes_of_the_plain_chat(spelling):
    tokenizer = real_tokenizer("qwen3")
    expected = tokenizer.apply_chat_template(PLAIN["messages"], tools=PLAIN["tools"], tokenize=False)
    assert transcript(SPELLINGS[spelling], tokenizer).text == expected


def test_the_nulls_that_arrow_adds_go_but_a_declared_one_stays():
    import pyarrow

    def record(name, properties, arguments):
        tools = [{"type": "function", "function": {"name": name, "parameters": {"properties": properties}}}]
        return {"messages": [USER, {"role": "assistant", "tool_calls": [call(name, arguments)]}], "tools": tools}

    records = [
        record("tide", {"port": {"type": "string"}, "days": {"type": "integer"}}, {"port": "Oban"}),
        record("lamp", {"hue": {"type": "string", "nullable": True}}, {"hue": None}),
        record("wait", {"days": {"type": "integer"}}, {"days": 2}),
    ]
    padded, tokenizer = pyarrow.Table.from_pylist(records).to_pylist(), real_tokenizer("qwen3")
    assert json.dumps(padded).count("null") > 10
    for clean, row in zip(records, padded, strict=True):
        messages = [message | {"content": message.get("content", "")} for message in clean["messages"]]
        expected = tokenizer.apply_chat_template(messages, tools=clean["tools"], tokenize=False)
        assert transcript(row, tokenizer).text == expected


@pytest.mark.parametrize("name", ["gptoss", "qwen3_5_think", "gemma3"])
def test_a_second_system_message_is_merged(name):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "developer", "content": "It is green."}, USER]
    assert "Be brief.\n\nIt is green." in Prompts(real_tokenizer(name)).render(messages)


def test_parts_get_a_newline_where_nothing_separates_them():
    parts = {"role": "user", "content": [{"type": "text", "text": text} for text in ("Read this", "Lamp? ", "Now.")]}
    assert "Read this\nLamp? Now." in transcript({"messages": [parts, ANSWER]}, real_tokenizer("qwen3")).text
    assert "Read this\nLamp? Now." in Prompts(real_tokenizer("qwen3")).render([parts])


def test_a_reply_with_no_loss_weight_is_not_learnt():
    assert learnt({"messages": [USER, ANSWER | {"loss_weight": 0.0}, USER, ANSWER]}, "qwen2") == ["Green.<|im_end|>"]


def test_arguments_are_a_string_for_a_template_that_wants_one():
    tokenizer = real_tokenizer("deepseekv3_v5")
    asks = {"role": "assistant", "content": "", "tool_calls": [call("tide", '{"port": "Oban"}')]}
    messages = [USER, asks, RESULT, ANSWER]
    assert transcript({"messages": messages}, tokenizer).text == tokenizer.apply_chat_template(messages, tokenize=False)


def test_a_calls_id_holds_its_name_where_the_template_prints_only_that():
    calls = "{% for c in m.tool_calls or [] %}[{{ c.id }} {{ c.function.arguments | tojson }}]{% endfor %}"
    tokenizer = tokenizer_with("{% for m in messages %}{{ m.tool_call_id }}{{ m.content }}" + calls + ";{% endfor %}")
    text = Prompts(tokenizer).render([USER, ASKS, RESULT])
    assert text == 'Lamp?;Checking.[functions.set_lamp:0 {"room": "hall"}];functions.set_lamp:0{"ok": true};'


def test_gpt_oss_takes_back_a_reply_with_a_thought_a_preamble_and_a_call():
    text = Prompts(real_tokenizer("gptoss")).render([USER, ASKS, RESULT], TOOLS)
    assert (
        "<|start|>assistant<|channel|>analysis<|message|>Hm.<|end|>"
        "<|start|>assistant<|channel|>commentary<|message|>Checking.<|end|>"
        '<|start|>assistant to=functions.set_lamp<|channel|>commentary json<|message|>{"room": "hall"}<|call|>'
    ) in text


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v10"])
def test_a_result_inside_gemmas_turn_carries_no_loss(name):
    asked, answered = learnt(PLAIN, name)
    assert asked.endswith('Checking.<|tool_call>call:set_lamp{room:<|"|>hall<|"|>}<tool_call|><|tool_response>')
    assert answered == "Green.<turn|>"


def test_reasoning_that_the_template_drops_is_counted():
    replies = [ANSWER | {"thinking": "One."}, ANSWER | {"content": "<think>Two.</think>Red."}, ASKS]
    messages = [message for reply in replies for message in (USER, reply)]
    assert transcript({"messages": messages}, real_tokenizer("qwen3")).dropped_reasoning == 2
