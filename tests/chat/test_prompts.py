"""Messages and text become the tokens that the model expects."""

import json

import pytest
import tokenizers
from chat_support import real_tokenizer
from serving_support import TEMPLATE

from pagemoe.chat.prompts import Prompts, TooLong
from pagemoe.checkpoint.byte_tokenizer import byte_tokenizer
from pagemoe.pager.errors import PagemoeError

TOOLS = [{"type": "function", "function": {"name": "weather"}}]
OSLO_JSON = '{"name": "weather", "arguments": {"city": "Oslø"}}'


def prompts_with(template, context=64):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    return Prompts(tokenizer, context)


def test_earlier_calls_are_written_out_for_a_template_that_ignores_them():
    calls = [{"role": "assistant", "content": "", "tool_calls": [{"function": json.loads(OSLO_JSON)}]}]
    each = "{% for m in messages %}{{ m.content }}{% endfor %}"
    assert prompts_with("{# <|tool_call|> #}" + each).render(calls) == f"<|tool_call|>[{OSLO_JSON}]"
    assert prompts_with(each).render(calls) == f"<tool_call>\n{OSLO_JSON}\n</tool_call>"


@pytest.mark.parametrize(
    ("body", "lost"),
    [
        ("{{ messages[-1].content }}", "the user message 'first'"),
        ("{% for m in messages[:2] %}{{ m.content }}{% endfor %}", "the user message 'last'"),
    ],
)
def test_a_message_that_cannot_reach_the_text_is_refused_by_name(body, lost):
    messages = [{"role": r, "content": t} for r, t in (("user", "first"), ("assistant", "a"), ("user", "last"))]
    with pytest.raises(PagemoeError, match=f"leaves out {lost}"):
        prompts_with(body).render(messages)


@pytest.mark.parametrize(
    ("name", "effort", "variables"),
    [
        ("qwen3", "none", {"enable_thinking": False}),
        ("qwen3", "high", {"enable_thinking": True}),
        ("deepseekv3_v5", "low", {"thinking": True}),
        ("gptoss", "high", {"reasoning_effort": "high"}),
        ("gptoss", "none", {"reasoning_effort": "low"}),
        ("qwen3_8", "high", {"enable_thinking": True, "reasoning_effort": "xhigh"}),
        ("qwen3_coder", "high", {}),
    ],
)
def test_an_effort_becomes_the_templates_own_switch_and_level(name, effort, variables):
    assert Prompts(real_tokenizer(name)).thinking(effort) == variables


def test_a_last_message_can_be_continued():
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "It is"}]
    text = Prompts(real_tokenizer("gptoss")).render(messages, continues=True)
    assert text.endswith("a<|end|><|start|>assistant<|channel|>final<|message|>It is")


def test_a_reply_is_clamped_to_the_context():
    prompts = prompts_with(None, 10)
    assert [prompts.reply_limit([0] * 7, wanted) for wanted in (None, 0, 2, 99)] == [3, 0, 2, 3]
    assert prompts.reply_limit([0] * 10, 0) == 0
    with pytest.raises(TooLong):
        prompts.reply_limit([0] * 10, 1)


def test_a_model_with_no_template_continues_the_messages_and_takes_no_tools():
    messages = [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}]
    assert prompts_with(None).render(messages) == "a\nb"
    with pytest.raises(PagemoeError, match="no place for tools"):
        prompts_with(None).render(messages, TOOLS)


def test_a_huge_prompt_is_refused_from_its_start():
    with pytest.raises(TooLong, match="far longer"):
        prompts_with(None).encode("word " * 10**6, rendered=False)


@pytest.mark.parametrize("raw", [True, False])
def test_a_prompt_has_one_bos(raw):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    bos = tokenizer.bos_token_id
    processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", bos)])
    tokenizer.backend_tokenizer.post_processor, tokenizer.chat_template = processor, "{{ bos_token }}" + TEMPLATE
    prompts = Prompts(tokenizer)
    for prompt in ("Hi", "", *["<s>Hi"] * raw):
        ids = prompts.encode(prompt if raw else prompts.first_turn(prompt, None, {}), rendered=not raw)
        assert ids[0] == bos and ids.count(bos) == 1


def test_a_first_message_that_the_template_cannot_take_is_refused():
    with pytest.raises(PagemoeError, match=r"no such talk\); try --raw"):
        prompts_with(TEMPLATE).first_turn("refuse", None, {})
