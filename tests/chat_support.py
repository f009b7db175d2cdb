"""Real chat templates, read from the installed TRL, and random chats to try on them."""

import functools
import json
import re
from importlib.util import find_spec
from itertools import count, groupby
from pathlib import Path

from pagemoe.chat.replies import Reasoning
from pagemoe.chat.tool_calls import ToolCall
from pagemoe.checkpoint.byte_tokenizer import byte_tokenizer

_FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = sorted(path.stem for path in _FOLDER.glob("*.jinja") if "training" not in path.stem)
_SPECIAL = re.compile(r"<[|\uff5c][^<>\s{}]+>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</s>|</assistant>")

PARAMETERS = {
    "type": "object",
    "properties": {
        "room": {"type": "string", "description": "Where."},
        "on": {"type": "boolean"},
        "level": {"type": "integer"},
        "tags": {"type": "array", "items": {"type": "string"}},
        "colour": {"type": "object", "properties": {"hue": {"type": "number"}, "name": {"type": "string"}}},
    },
    "required": ["room"],
}
TOOLS = [
    {"type": "function", "function": {"name": "set_lamp", "description": "Sets a lamp.", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "now"}},
]
AWKWARD = ["7", "true", "é 🙂 語", 'say "hi", it\'s ok', "two\n  lines", "a, b: {c}", "<b>x</b> & y", " padded "]
TAGS = ["</tool_call> x", "a </parameter> b", "a </arg_value> b", "<tool_call|> x", "</think> x", "f(x)] y", "```"]


def source_of(name):
    return (_FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def tokenizer_with(source, extra=()):
    """A token for each byte, and a special one for each marker that the template spells."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.add_tokens(sorted({*_SPECIAL.findall(source or ""), *extra}), special_tokens=True)
    tokenizer.chat_template = source
    return tokenizer


@functools.cache
def real_tokenizer(name):
    return tokenizer_with(source_of(name))


def call(name, arguments, identity="c1"):
    return {"id": identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def random_chat(rng, *, strings=AWKWARD + TAGS, most_calls=2):
    """Messages that end with a reply, in which every text is a word of its own; and the tools."""
    numbers = count()

    def word(kind):
        return f"{kind}{next(numbers)}x"

    def reply(calls):
        message = {"role": "assistant", "content": word("said") if not calls or rng.random() < 0.5 else ""}
        message |= {"reasoning_content": word("thought")} if rng.random() < 0.6 else {}
        made = [
            call(*rng.choices([("set_lamp", arguments()), ("now", {})], [4, 1])[0], word("id")) for _ in range(calls)
        ]
        return message | ({"tool_calls": made} if made else {})

    def arguments():
        values = {"on": rng.random() < 0.5, "level": rng.randrange(-9, 99), "tags": [word("tag"), "b c"]}
        values["colour"] = {"hue": 0.5, "name": word("name")}
        return {"room": rng.choice(strings)} | dict(rng.sample(list(values.items()), rng.randrange(5)))

    tools = TOOLS if rng.random() < 0.8 else []
    messages = [{"role": role, "content": word("rule")} for role in ("system", "developer")[: rng.randrange(3)]]
    for _ in range(rng.randint(1, 3)):
        roles = rng.choices([["user"], ["user", "user"], ["user", "system"]], [6, 1, 1])[0]
        messages += [{"role": role, "content": word("asked")} for role in roles]
        for _ in range(rng.randrange(3) if tools else 0):
            messages.append(asked := reply(rng.randint(1, 2)))
            messages += [{"role": "tool", "tool_call_id": c["id"], "content": word("got")} for c in asked["tool_calls"]]
        messages.append(reply(0))
    if tools and rng.random() < 0.7:
        messages[-1] = reply(rng.randint(1, most_calls))
    return messages, tools


def merged(pieces):
    """Runs of text as one piece."""
    runs = []
    for kind, group in groupby(pieces, type):
        run = list(group)
        runs += run if kind is ToolCall else [kind("".join(p if kind is str else p.text for p in run))]
    return runs


def parsed(parser, parts):
    return merged([*(piece for part in parts for piece in parser.feed(part)), *parser.feed("", final=True)])


def summary(pieces):
    """The reasoning, the content and the calls."""
    return (
        "".join(piece.text for piece in pieces if isinstance(piece, Reasoning)),
        "".join(piece for piece in pieces if isinstance(piece, str)).strip(),
        [(piece.name, json.loads(piece.arguments)) for piece in pieces if isinstance(piece, ToolCall)],
    )
