"""Messages and text become the tokens that the model expects."""

import json

import pytest
import tokenizers
from serving_support import TEMPLATE

from pagemoe.chat.prompts import Prompts, TooLong, encode_prompt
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


@pytest.mark.parametrize("raw", [True, False])
def test_a_prompt_has_one_bos(raw):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    bos = tokenizer.bos_token_id
    processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", bos)])
    tokenizer.backend_tokenizer.post_processor, tokenizer.chat_template = processor, "{{ bos_token }}" + TEMPLATE
    for prompt in ("Hi", "", *["<s>Hi"] * raw):
        ids = encode_prompt(tokenizer, prompt, raw=raw)
        assert ids[0] == bos and ids.count(bos) == 1


def test_a_first_message_that_the_template_cannot_take_is_refused():
    tokenizer = byte_tokenizer()
    with pytest.raises(PagemoeError, match="needs the chat template"):
        encode_prompt(tokenizer, "Hi", raw=False, system="Be brief")
    tokenizer.chat_template = TEMPLATE
    with pytest.raises(PagemoeError, match="no such talk; try --raw"):
        encode_prompt(tokenizer, "refuse", raw=False)
