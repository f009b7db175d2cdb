"""Random chats on real templates: training and serving agree, nothing is lost, and a rendered reply parses back."""

import json
import random
import re
from datetime import datetime

import pytest
from chat_support import AWKWARD, TAGS, TEMPLATES, parsed, random_chat, real_tokenizer, summary
from transformers import AutoTokenizer

from pagemoe.chat.prompts import Prompts
from pagemoe.data.encoder import Encoder
from pagemoe.data.examples import ExampleEncoder
from pagemoe.data.notes import DataNotes
from pagemoe.data.records import parse_record
from pagemoe.data.token_file import NO_LOSS

CHATS = 3
# What some templates add to a prompt alone, to open a thought or to forbid one.
THOUGHT_CUE = re.compile(r"(\s|</?think>|<\|channel>thought|<channel\|>)*")


def as_a_client_sends(message):
    message = message | {"content": [{"type": "text", "text": message["content"]}] if message["content"] else None}
    for at, call in enumerate(calls := list(message.get("tool_calls", ()))):
        calls[at] = call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
    return message | {"tool_calls": calls}


def check_template(tokenizer, seed, chats=CHATS):
    prompts, rng = Prompts(tokenizer), random.Random(seed)
    encoder = ExampleEncoder(tokenizer, Encoder(tokenizer), DataNotes(), seq_len=10**6, now=datetime.now())
    many = prompts.format("").many_calls
    for _ in range(chats):
        messages, tools = random_chat(rng, strings=AWKWARD + TAGS, most_calls=1 + many)
        *history, last = messages
        dropped = encoder.notes.dropped_reasoning
        record = {"messages": [*(message | {"weight": 0} for message in history), last], "tools": tools}
        ids, sizes = encoder.encode(parse_record(record)).tokens.T
        start = int((sizes != NO_LOSS).argmax())
        trained, before = (tokenizer.decode(ids[:stop]) for stop in (None, start))
        served = prompts.render([as_a_client_sends(message) for message in history], tools)

        words = re.findall(r"\b(?:said|rule|asked|got|tag|name)\d+x", json.dumps(messages))
        assert [word for word in words if word not in trained] == []
        thoughts = re.findall(r"thought\d+x", json.dumps(messages))
        assert encoder.notes.dropped_reasoning - dropped == sum(word not in trained for word in thoughts)
        assert not tools or all(text in served for text in ("set_lamp", "Sets a lamp.", "Where.", "now"))

        if any(word in served and word not in trained for word in thoughts):  # dropped once an answer follows
            served = prompts.render([as_a_client_sends(m) | {"reasoning_content": None} for m in history], tools)
        if served != before:
            shared = next((n for n, (a, b) in enumerate(zip(served, before, strict=False)) if a != b), None)
            shared = served.rfind("<", 0, shared + 1) if shared is not None else min(len(served), len(before))
            assert THOUGHT_CUE.fullmatch(served[shared:]), (served[shared - 50 :], before[shared - 50 :])
            assert THOUGHT_CUE.fullmatch(before[shared:]), (served[shared - 50 :], before[shared - 50 :])
        assert prompts.encode(before, rendered=True) == ids[:start].tolist()

        ends = {*prompts.end_tokens, tokenizer.eos_token_id}
        reply = ids[start:].tolist()
        reply = reply[: next((at for at, token in enumerate(reply) if token in ends), None)]
        text = tokenizer.decode(reply)
        thought = last.get("reasoning_content", "")
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in last.get("tool_calls", ())]
        expected = (thought if thought in text else "", last["content"], calls)
        cuts = [rng.randrange(len(text) + 1) for _ in range(3)]
        for parts in ([text], list(text), *([text[:cut], text[cut:]] for cut in cuts)):
            assert summary(parsed(prompts.parser(before, tools), parts)) == expected, text


@pytest.mark.parametrize("name", TEMPLATES)
def test_training_and_serving_agree_and_replies_parse_back(name):
    check_template(real_tokenizer(name), name)


@pytest.mark.hub
def test_so_does_granites_template(granite):
    check_template(AutoTokenizer.from_pretrained(granite), 0, chats=40)
