import random
from datetime import datetime

import pytest

from pagemoe.pager.errors import PagemoeError

PROMPT = "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
CALLS = "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
# Only the last turn keeps its reasoning, and gets an empty block if it has none.
THINKING = (
    "{% for m in messages %}<|open|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}" + CALLS + "<|close|>\n{% endfor %}" + PROMPT
)
# No assistant header, and the system prompt moves to the last user message.
BRACKETS = (
    "<s>{% for m in messages %}{% if m.role == 'user' %}[Q]{% if loop.revindex <= 2 %}rules {% endif %}"
    "{{ m.content }}[/Q]{% else %} {{ m.content | trim }} </s>{% endif %}{% endfor %}"
)
# A call ends with its own token, and a result must follow a call.
STRICT_TOOLS = (
    "{% if tools %}{{ tools[0].name }};{% endif %}{% for m in messages %}"
    "{% if m.role == 'tool' and not loop.previtem.tool_calls %}{{ raise_exception('no call') }}{% endif %}"
    "<|open|>{{ m.role }}\n{{ m.content }}" + CALLS + "{{ '<|call|>' if m.tool_calls else '<|close|>' }}"
    "{% endfor %}" + PROMPT
)


def chat(*texts, **fields):
    roles = ["user", "assistant"] * len(texts)
    return {"messages": [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)], **fields}


def each(body, tail=""):
    return "{% for m in messages %}" + body + "{% endfor %}" + tail


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            THINKING,
            "<|open|>user\na<|close|>\n<|open|>assistant\n«b<|close|>»\n"
            "<|open|>user\nc<|close|>\n<|open|>assistant\n«<think></think>d<|close|>»",
        ),
        (BRACKETS, "<s>[Q]a[/Q] «b </s>»[Q]rules c[/Q] «d </s>»"),
        (each("{{ m.role }}: {{ m.content }}\n"), "user: a\nassistant: «b»\nuser: c\nassistant: «d</s>»"),
        (each("{{ m.role[0] }}:{{ m.content }}[end]\n"), "u:a[end]\na:«b[end]»\nu:c[end]\na:«d[end]</s>»"),
        (each("<|open|>{{ m.content }}"), "<|open|>a<|open|>«b<|open|>»c<|open|>«d</s>»"),
        (
            each("{{ m.role[0] }}:{{ m.content }}<|close|>", "{{ 'a:<think>' if add_generation_prompt else '</s>' }}"),
            "u:a<|close|>a:«b<|close|>»u:c<|close|>a:«d<|close|>»",
        ),
        (
            each("{{ m.role[0] }}:{% generation %}{{ m.content }}{% endgeneration %}</s>", "<|open|>a:"),
            "u:a</s>a:«b</s>»u:c</s>a:«d</s>»",
        ),
    ],
    ids=["thinking", "brackets", "no-ending", "text-ending", "next-role-ends", "prompt-differs", "always-prompts"],
)
def test_loss_covers_replies_and_their_endings(load, show, make_tokenizer, template, expected):
    assert show(load([chat("a", "b", "c", "d")], make_tokenizer(template=template))) == [expected]


@pytest.mark.parametrize("kind", ["bytes", "bpe"])
def test_random_chats_match_turn_by_turn_tokens(load, make_tokenizer, kind):
    rng, tokenizer = random.Random(0), make_tokenizer(kind)
    words = ["the", "fox", "語", "🙂", "assistant", "<|open|>assistant\nx", "<|close|>", "Zq7ReplyMarker7qZ", ""]
    records = [
        chat(*(",".join(rng.choices(words, k=rng.randrange(4))) for _ in range(rng.choice([2, 4, 6]))))
        for _ in range(60)
    ]
    dataset = load(records, tokenizer)
    for record, batch in zip(records, dataset.in_order(1), strict=True):
        ids, labels = [], []
        for message in record["messages"]:
            head, body, tail = map(
                tokenizer.encode, (f"<|open|>{message['role']}\n", message["content"] + "<|close|>", "\n")
            )
            ids += head + body + tail
            labels += [-100] * len(head) + (body if message["role"] == "assistant" else [-100] * len(body)) + [-100]
        assert batch["input_ids"][0].tolist() == ids[:-2]
        assert batch["shift_labels"][0].tolist() == labels[1:-1]


def test_reasoning_carries_loss_where_the_template_keeps_it(load, show, make_tokenizer):
    record = chat("a", "b")
    record["messages"][1]["reasoning_content"] = "hm"
    assert show(load([record], make_tokenizer(template=THINKING)))[0].endswith("\n«<think>hm</think>b<|close|>»")


def tool_chat():
    call = {"type": "function", "function": {"name": "add", "arguments": '{"x": 1}'}}
    record = chat("a", "b", tools=[{"name": "add"}])
    record["messages"][1:1] = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "2"},
    ]
    return record


def test_tool_calls_carry_loss_and_results_do_not(load, show, make_tokenizer):
    assert show(load([tool_chat()], make_tokenizer(template=STRICT_TOOLS))) == [
        'add;<|open|>user\na<|close|><|open|>assistant\n«add{"x": 1}<|call|>»'
        "<|open|>tool\n2<|close|><|open|>assistant\n«b<|close|>»"
    ]
    assert '\n«add{"x": 1}<|close|>»\n<|open|>tool' in show(load([tool_chat()], make_tokenizer(template=THINKING)))[0]


def test_calls_are_written_out_for_a_template_that_ignores_them(load, show):
    (row,) = show(load([tool_chat()]))
    assert '«<tool_call>\n{"name": "add", "arguments": {"x": 1}}\n</tool_call><|close|>»\n<|open|>tool\n2' in row


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "q\n\nr", "completion": "a", "messages": None},
        {"prompt": [{"role": "user", "content": "q\n\nr"}], "completion": [{"role": "assistant", "content": "a"}]},
        {"instruction": "q", "input": "r", "output": "a", "text": "ignored"},
        {"conversations": [{"from": "human", "value": "q\n\nr"}, {"from": "gpt", "value": "a"}]},
        chat([{"type": "text", "text": "q\n\n"}, {"type": "text", "text": "r"}], "a"),
    ],
)
def test_every_layout_gives_the_same_row(load, show, record):
    assert show(load([record])) == ["<|open|>user\nq\n\nr<|close|>\n<|open|>assistant\n«a<|close|>»"]


def test_replies_in_a_prompt_or_with_no_weight_carry_no_loss(load, show):
    weighted = chat("a", "b", "c", "d", system="s")
    weighted["messages"][1]["weight"] = 0
    rows = show(load([{"prompt": chat("a", "b", "c")["messages"], "completion": "d", "system": "s"}, weighted]))
    assert rows[0] == rows[1]
    assert rows[0].startswith("<|open|>system\ns")
    assert rows[0].split("«")[1:] == ["d<|close|>»"]


def test_pairs_without_a_template_are_joined(load, show, make_tokenizer):
    records = [
        {"prompt": "q:", "completion": "é"},
        {"prompt": "<s>q:", "completion": "é</s>"},
        {"prompt": "q:", "completion": ""},
        {"instruction": "q", "output": "a"},
    ]
    dataset = load(records, make_tokenizer(template=None, adds_bos=True))
    assert show(dataset) == ["<s>q:«é</s>»", "<s>q:«é</s>»", "<s>q:«</s>»", "<s>q\n\n«a</s>»"]
    assert (dataset.tokens, dataset.text_bytes) == (9, 5)


def test_chats_need_a_template(load, make_tokenizer):
    with pytest.raises(PagemoeError, match="needs a chat template"):
        load([chat("a", "b")], make_tokenizer(template=None))


def test_a_template_error_names_the_record(load, make_tokenizer):
    template = each("{{ raise_exception('bad\nturn') if m.content == 'x' else m.content }}</s>")
    with pytest.raises(PagemoeError, match=r"data.jsonl:2: .*\(bad turn\)"):
        load([chat("a", "b"), chat("x", "b")], make_tokenizer(template=template))


def test_a_template_with_bos_gets_no_second_one(load, show, make_tokenizer):
    assert show(load([chat("a", "b")], make_tokenizer(template=BRACKETS, adds_bos=True)))[0].count("<s>") == 1


def test_the_template_sees_the_given_date(load, show, make_tokenizer):
    tokenizer = make_tokenizer(
        template="  {% if strftime_now is defined %}{{ strftime_now('%Y-%m-%d %-d %b') }}{% endif %}"
        + each(" {{ m.content }}</s>")
    )
    assert show(load([chat("a", "b")], tokenizer, now=datetime(2001, 2, 3))) == ["2001-02-03 3 Feb a</s> «b</s>»"]


def test_long_examples_are_cut_or_dropped(load, show, make_tokenizer):
    tokenizer = make_tokenizer(template=each("{{ m.content }}</s>\n"))
    records = [chat("q", "abcd"), chat("q", "abcde"), chat("q" * 50_000, "a"), chat("q", "a", "q" * 50_000, "b")]
    dataset = load(records, tokenizer, seq_len=7)
    assert show(dataset) == ["q</s>\n«abcd</s>»", "q</s>\n«abcde»", "q</s>\n«a</s>»"]
    assert (dataset.notes.truncated, dataset.notes.dropped) == (2, 1)
    with pytest.raises(PagemoeError, match="raise --seq-len"):
        load(records, tokenizer, seq_len=2)
