"""Whatever a random model samples under a constraint fits its schema, as jsonschema judges it."""

import json
import random

import jsonschema
import pytest
import torch
from chat_support import real_tokenizer, summary, tokenizer_with
from serving_support import drain, user

from pagemoe.chat.grammar import Demands
from pagemoe.chat.prompts import Prompts
from pagemoe.options import SamplingParams
from pagemoe.pager.errors import PagemoeError
from pagemoe.serving.constraints import Vocabulary
from pagemoe.serving.sequence import Sequence
from support import load_stock

LEAVES = [
    {"type": "boolean"},
    {"type": "integer", "minimum": -3, "maximum": 400},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
    {"type": "string", "maxLength": 4},
    {"type": "string", "pattern": "^[a-c]{2}-[0-9]$"},
    {"type": "string", "enum": ["7", "two words", "é"]},
    {"enum": [1, None, "x"]},
    {"anyOf": [{"type": "null"}, {"$ref": "#/$defs/small"}]},
]
TEXTS = [{"type": "string"}, {"type": ["string", "null"], "description": "Any."}]


def random_node(rng, leaves, depth):
    kind = rng.choice(["leaf", "leaf", "array", "object"]) if depth else "leaf"
    if kind == "array":
        return {"type": "array", "items": random_node(rng, leaves, depth - 1), "minItems": 1, "maxItems": 2}
    return random_object(rng, leaves, depth - 1) if kind == "object" else rng.choice(leaves)


def random_object(rng, leaves, depth):
    properties = {key: random_node(rng, leaves, depth) for key in rng.sample(["a", "ab", "c", "d"], rng.randint(1, 3))}
    required = [key for key in properties if rng.random() < 0.7]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def random_schema(rng, leaves=LEAVES):
    return random_object(rng, leaves, 2) | {"$defs": {"small": {"type": "integer", "minimum": 0, "maximum": 9}}}


def test_200_sampled_replies_in_batches_fit_their_schemas_or_are_cut(tiny, open_service):
    service, rng, asked = open_service(tiny, resident=16, max_batch=20, max_queue=200), random.Random(0), []
    for seed in range(200):
        schema = random_schema(rng)
        constraint = service.tokens.constrain(Demands(schema=schema), service.prompts.format(""), "", "")
        params = SamplingParams(max_new_tokens=48, temperature=1, top_k=40, seed=seed)
        asked.append((schema, service.new_sequence([seed], params, lambda _: None, constraint=constraint)))
    service.scheduler.submit([sequence for _, sequence in asked])
    drain(service)
    reasons = [sequence.ended.reason for _, sequence in asked]
    assert set(reasons) == {"stop", "length"} and reasons.count("stop") > 100
    for schema, sequence in asked:
        if sequence.ended.reason == "stop":
            jsonschema.validate(json.loads(sequence.text), schema)


@pytest.fixture(scope="module")
def model(tiny):
    return load_stock(tiny)


def sample(model, tokenizer, demands, rng, wishes=""):
    """The reply of a model that writes the tokens of `wishes` where it may, and otherwise noise that tends to end."""
    prompts, pieces = Prompts(tokenizer), []
    prompt = prompts.render(user("a"), demands.tools)
    ends = {tokenizer.eos_token_id, *prompts.end_tokens}
    form = prompts.format(prompt)
    constraint = Vocabulary(tokenizer, len(tokenizer), ends).constrain(demands, form, prompt, prompts.source())
    options = {"parser": prompts.parser(prompt, demands.tools, constrained=True), "constraint": constraint}
    sequence = Sequence(
        [0], SamplingParams(max_new_tokens=900), model, tokenizer, pieces.append, end_tokens=ends, **options
    )
    closers = [
        form.syntax.value_end,
        '<|"|>',
        form.syntax.opens + form.syntax.call[:12],
        *(t.closes for t in form.thoughts),
    ]
    generator, wanted = torch.Generator().manual_seed(rng.randrange(2**31)), tokenizer.encode(wishes)
    while True:
        logits = torch.rand(len(tokenizer), generator=generator)
        logits[[*ends, ord('"')]] += 0.02
        if not wanted and rng.random() < 0.3:
            wanted = tokenizer.encode(rng.choice(closers))
        logits[wanted[:1]] += 2
        del wanted[:1]
        if end := sequence.advance(logits):
            return end.reason, *summary(pieces)


FAMILIES = "qwen3 qwen3_6 glm4moe glm4_7 gemma4 gptoss deepseekv3 deepseekv3_v5 deepseekv4_1_flash lfm2_2_5_v3"
FAMILIES += " mistral_large_4 olmo3_instruct llama3_1 muse_glimmer inkling"
MARKERS = {"granite": "<|tool_call|>", "minimax": "<minimax:tool_call>", "kimi": "<|tool_call_begin|>"}


def tokenizer_for(name):
    each = "{% for m in messages %}{{ m.content }}{% endfor %}"
    return tokenizer_with(f"{{# {MARKERS[name]} #}}{each}") if name in MARKERS else real_tokenizer(name)


@pytest.mark.parametrize("name", [*FAMILIES.split(), *MARKERS])
def test_forced_and_strict_calls_fit_their_schemas_in_every_syntax(model, name):
    rng, tokenizer, made = random.Random(name), tokenizer_for(name), 0
    for must_call in (True, True, True, False):
        schemas = {name: random_schema(rng, LEAVES + TEXTS * 2) for name in ("get", "get_more")}
        tools = [
            {"type": "function", "function": {"name": n, "parameters": s, "strict": True}} for n, s in schemas.items()
        ]
        reason, _, content, calls = sample(model, tokenizer, Demands(tools=tools, must_call=must_call), rng)
        assert reason == "length" or not must_call or (reason, content) == ("tool_calls", "")
        for called, arguments in calls:
            jsonschema.validate(arguments, schemas[called])
        made += len(calls)
    assert made


@pytest.mark.parametrize(
    ("name", "wishes"),
    [
        ("qwen3", '<think>Not {"JSON.</think>\n\n{"a": 5}'),
        ("qwen3_6", 'Not {"JSON.\n</think>\n\n{"a": 5}'),
        ("gemma4", '<|channel>thought\nNot {"JSON.<channel|>{"a": 5}'),
        (
            "gptoss",
            '<|channel|>analysis<|message|>Not {"JSON.<|end|><|start|>assistant<|channel|>final<|message|>{"a": 5}',
        ),
    ],
)
def test_a_schema_binds_the_answer_and_not_the_reasoning(model, name, wishes):
    schema = {"type": "object", "properties": {"a": {"const": 3}}, "required": ["a"], "additionalProperties": False}
    reply = sample(model, real_tokenizer(name), Demands(schema=schema), random.Random(0), wishes)
    assert reply == ("stop", 'Not {"JSON.', '{"a": 3}', [])


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "gemma4"])
def test_a_strict_tool_leaves_text_free_and_binds_a_call(model, name):
    tokenizer, rng = real_tokenizer(name), random.Random(0)
    schema = {"properties": {"a": {"const": 3}}, "required": ["a"], "additionalProperties": False}
    demands = Demands(tools=[{"type": "function", "function": {"name": "f", "parameters": schema}}], many_calls=False)
    assert sample(model, tokenizer, demands, rng, "No <b> {" + tokenizer.eos_token) == ("stop", "", "No <b> {", [])
    wrong = Prompts(tokenizer).format("").syntax.write([{"name": "g", "arguments": {"a": 5}}])
    assert sample(model, tokenizer, demands, rng, "Wait." + wrong) == ("tool_calls", "", "Wait.", [("f", {"a": 3})])


def test_a_schema_that_cannot_be_enforced_is_refused_only_for_a_strict_tool(model):
    schema = {"properties": {"a": {"type": "boolean", "not": {"const": True}}}, "required": ["a"]}
    function, tokenizer = {"name": "f", "parameters": schema}, real_tokenizer("qwen3_coder")

    def forced(function):
        demands = Demands(tools=[{"type": "function", "function": function}], must_call=True, many_calls=False)
        return sample(model, tokenizer, demands, random.Random(0))

    assert isinstance(forced(function)[3][0][1]["a"], bool)
    with pytest.raises(PagemoeError, match=r"'f' is strict, but .*not"):
        forced(function | {"strict": True})
