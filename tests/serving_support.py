"""Models to talk to, and stock `generate` as the oracle for their replies."""

import collections
import functools
import json
import os
import shutil
import sys

import torch
from safetensors.torch import load_file, save_file

from pagemoe.checkpoint.folder import load_tokenizer
from pagemoe.options import SamplingParams
from pagemoe.serving.sampler import Sampler
from pagemoe.serving.sequence import End
from support import load_stock

TEMPLATE = (
    "{% if tools %}<tools>{{ tools | map(attribute='function.name') | join(',') }}{% endif %}{{ mood }}"
    "{% for m in messages %}{% if m.content == 'refuse' %}{{ raise_exception('no such talk') }}{% endif %}"
    "<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
COMMAND = (sys.executable, "-m", "pagemoe")


def environment(cache):
    inherited = {name: value for name, value in os.environ.items() if name != "PAGEMOE_API_KEY"}
    return inherited | {"OMP_NUM_THREADS": "1", "XDG_CACHE_HOME": str(cache), "HF_HUB_OFFLINE": "1", "TERM": "dumb"}


def with_template(source, folder):
    """A copy that writes only lower-case letters, so that its replies spell themselves when they are sent back."""
    shutil.copytree(source, folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    weights = load_file(folder / "model.safetensors")
    head = weights["lm_head.weight"]
    head[: ord("a")] = head[ord("z") + 1 :] = 0
    head *= 8
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 1 << 16}))
    return folder


@functools.cache
def stock(folder):
    return load_stock(folder), load_tokenizer(folder)


def stock_tokens(folder, prompt, count, seed=None, **options):
    if seed is not None:
        torch.manual_seed(seed)
    ids = torch.tensor([prompt])
    options = {"do_sample": seed is not None, "max_new_tokens": count, "pad_token_id": 256} | options
    return stock(folder)[0].generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()


def stock_text(folder, prompt, count, template={}, **options):  # noqa: B006
    """The reply to a text or to messages."""
    tokenizer = stock(folder)[1]
    if not isinstance(prompt, str):
        prompt = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False, **template)
    return tokenizer.decode(stock_tokens(folder, tokenizer.encode(prompt), count, **options), skip_special_tokens=True)


def user(text):
    return [{"role": "user", "content": text}]


def random_prompt(length, seed):
    return torch.randint(0, 256, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def submit(service, prompt, count, **params):
    """A queued sequence, greedy unless told otherwise, with its `events`."""
    events = []
    sequence = service.new_sequence(
        prompt, SamplingParams(max_new_tokens=count, **{"temperature": 0} | params), events.append
    )
    sequence.events = events
    service.scheduler.submit([sequence])
    return sequence


def drain(service):
    while service.scheduler.sequences:
        service.scheduler.step()


def reply_of(sequence):
    assert [event.error for event in sequence.events if isinstance(event, End)] == [None]
    return sequence.tokens[sequence.prompt_length :]


def script_replies(monkeypatch, text):
    """Make every reply this text, whatever the model computes."""
    tokens = [*text.encode(), 256]
    left = collections.defaultdict(lambda: iter(tokens))
    monkeypatch.setattr(Sampler, "choose", lambda sampler, logits: next(left[sampler]))
