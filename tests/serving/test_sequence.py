"""What a sequence emits for the tokens that its model writes, and why it ends."""

import pytest
import torch

from pagemoe.chat.prompts import Prompts
from pagemoe.chat.replies import Reasoning
from pagemoe.chat.tool_calls import ToolCall
from pagemoe.checkpoint.byte_tokenizer import END_ID, byte_tokenizer
from pagemoe.options import SamplingParams
from pagemoe.serving.sequence import Sequence
from support import load_stock

TOOLS = [{"type": "function", "function": {"name": "weather"}}]
OSLO, NOW = ToolCall("weather", '{"city": "Oslø"}'), ToolCall("now", "{}")
CALLS = '[{"name": "weather", "arguments": {"city": "Oslø"}}, {"name": "now", "arguments": {}}]'


def parser(prompt):
    return Prompts(byte_tokenizer()).parser(prompt, TOOLS)


@pytest.fixture
def model(tiny):
    return load_stock(tiny)


@pytest.fixture
def scripted(model):
    def scripted(text, *, limit=999, stop=(), **options):
        """The content, the other pieces and the end of a sequence whose model writes `text`, then its end token."""
        tokenizer, pieces = byte_tokenizer(), []
        tokenizer.add_tokens(["<|tool_call|>", "<|channel|>", "<|message|>", "<|other|>"], special_tokens=True)
        params = SamplingParams(max_new_tokens=limit, stop=stop)
        sequence = Sequence([0], params, model, tokenizer, pieces.append, **options)
        ends = (sequence.advance(torch.eye(len(tokenizer))[token]) for token in [*tokenizer.encode(text), END_ID])
        reason = next(filter(None, ends)).reason
        return "".join(p for p in pieces if isinstance(p, str)), [p for p in pieces if not isinstance(p, str)], reason

    return scripted


def test_markers_that_are_special_tokens_reach_the_parser_and_others_are_hidden(scripted):
    text = f"ø<|other|><|tool_call|>{CALLS}"
    assert scripted(text, parser=parser("")) == ("ø", [OSLO, NOW], "tool_calls")
    assert scripted(text, parser=parser(""), single_call=True) == ("ø", [OSLO], "tool_calls")
    assert scripted(text, parser=parser(""), limit=6) == ("ø<|tool_call|>[{", [], "length")
    text = (
        "<|channel|>analysis<|message|>H<|end|><|start|>assistant"
        '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city":"Oslø"}'
    )
    assert scripted(text, parser=parser("<|start|>assistant")) == ("", [Reasoning("H"), OSLO], "tool_calls")


def test_a_stop_string_ends_the_reply_and_is_never_shown(scripted):
    assert scripted("aab🙂aab!c", stop=("zz", "ab!")) == ("aab🙂a", [], "stop")
    assert scripted("aab", stop=("ab!",)) == ("aab", [], "stop")
    assert scripted("aab!", stop=("ab!",), limit=3) == ("aab", [], "length")
    assert scripted("aab!", stop=("ab!",), limit=4) == ("a", [], "stop")


def test_a_stop_string_may_hold_a_special_token_that_is_otherwise_hidden(scripted):
    assert scripted("Green.<|other|>And more.", stop=("<|other|>",)) == ("Green.", [], "stop")
    assert scripted("a<|other|>b<|other|>!c", stop=("<|other|>!",)) == ("ab", [], "stop")


@pytest.mark.parametrize("stops", ["b!", ["zz", "b!"]])
def test_the_generation_configs_stop_strings_count_too(stops, model, scripted):
    model.generation_config.stop_strings = stops
    assert scripted("abab!c") == ("aba", [], "stop")


def test_the_generation_configs_time_limit_cuts_the_reply(model, scripted):
    model.generation_config.max_time = 1e-9
    assert scripted("abc") == ("a", [], "length")
