"""A real server under load: what batching and prefix reuse gain, and whether memory stays flat."""

import argparse
import os
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pydoc_data.topics import topics
from statistics import median
from typing import Any, NamedTuple

import httpx
import openai
from common import QUESTION, granite_folder, pagemoe, print_table, run_cases, scratch
from prometheus_client.parser import text_string_to_metric_families

QUESTIONS = (
    QUESTION,
    "Write a Python function that merges two sorted lists, and explain it.",
    "Give me a recipe for a vegetable soup.",
    "What were the causes of the French Revolution?",
    "Write a short story about a lighthouse keeper.",
    "Solve 3x + 7 = 25 step by step, and check the result.",
    "Plan a three-day trip to Kyoto.",
    "How do vaccines train the immune system?",
)
MIB = 1 << 20


class Reply(NamedTuple):
    text: str
    first_token_s: float
    usage: Any


class Client:
    def __init__(self, url: str) -> None:
        self._url, self._api = url, openai.OpenAI(base_url=url, api_key="none", max_retries=0)

    def ask(self, texts: list[str], tokens: int, **options: Any) -> Reply:
        """The greedy reply to a chat in which the user and the assistant take turns."""
        messages: Any = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
        options |= {"temperature": 0, "max_tokens": tokens, "stream_options": {"include_usage": True}}
        start, first, text = time.perf_counter(), 0.0, ""
        for chunk in self._api.chat.completions.create(model="model", messages=messages, stream=True, **options):
            text += "".join(choice.delta.content or "" for choice in chunk.choices)
            first = first or bool(text) * (time.perf_counter() - start)
        return Reply(text, first, chunk.usage)

    def metric(self, name: str) -> float:
        families = text_string_to_metric_families(httpx.get(self._url.removesuffix("v1") + "metrics").text)
        return sum(sample.value for family in families for sample in family.samples if sample.name == name)


@contextmanager
def serving(source: object, resident: str) -> Iterator[Client]:
    words = ["serve", str(source or granite_folder()), "--port", "0", "--name", "model", "--resident", resident]
    with scratch() as cache:
        environment = {**os.environ, "XDG_CACHE_HOME": str(cache)}
        environment.pop("PAGEMOE_API_KEY", None)
        with subprocess.Popen([sys.executable, "-m", "pagemoe", *words], env=environment, stdout=subprocess.PIPE) as p:
            try:
                assert p.stdout is not None
                yield Client((p.stdout.readline().decode() or sys.exit("the server did not start")).split()[-1])
            finally:
                p.terminate()


def clients(options: argparse.Namespace) -> None:
    """The same eight questions, from one client and from several. Time includes the prompts."""
    rows: list[tuple[int, float, float, int]] = []
    for count in options.clients:
        with serving(options.model, options.resident) as client, ThreadPoolExecutor(count) as pool:
            client.ask(["Hello"], 2)  # fills the slots, and leaves the system prompt's cache
            read, start = client.metric("pagemoe_pager_bytes_read_total"), time.perf_counter()
            replies = pool.map(lambda question: client.ask([question], options.tokens), QUESTIONS)
            tokens = sum(reply.usage.completion_tokens for reply in replies)
            speed, read = tokens / (time.perf_counter() - start), client.metric("pagemoe_pager_bytes_read_total") - read
        rows.append((count, speed, speed / rows[0][1] if rows else 1.0, round(read / tokens / MIB)))
    print_table(("Clients", "Total tok/s", "Gain", "MiB read a token"), rows)


def turns(options: argparse.Namespace) -> None:
    """The second turn after a first of about 500 tokens, and the same chat on a server that has not seen it."""
    chat = ["Summarise this.\n\n" + " ".join(topics["execmodel"].split()[: options.words])]
    rows = []
    for label in ("With reuse", "Without"):
        with serving(options.model, options.resident) as client:
            if len(chat) == 1:
                first = client.ask(chat, 16)
                chat += [first.text, "Now say it in one sentence."]
                print(f"The first turn has {first.usage.prompt_tokens} tokens")
            else:
                client.ask(["Hello"], 2)
            _, seconds, usage = client.ask(chat, 4)
        rows.append((label, usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, seconds))
    print_table(("Second turn", "Prompt tokens", "Reused", "First token, s"), rows)


def constrained(options: argparse.Namespace) -> None:
    """Decoding with and without a JSON schema, with every expert in RAM; the median of five pairs."""
    step = {"type": "object", "properties": {"title": {"type": "string"}, "minutes": {"type": "integer"}}}
    steps = {"type": "array", "items": step | {"required": ["title", "minutes"]}, "minItems": 20}
    schema = {"type": "json_schema", "json_schema": {"name": "steps", "schema": steps}}
    with serving(options.model, "100%") as client:

        def rate(**format: Any) -> float:
            start = time.perf_counter()
            reply = client.ask([f"{QUESTIONS[2]} List twenty steps as JSON."], 64, **format)
            return (reply.usage.completion_tokens - 1) / (time.perf_counter() - start - reply.first_token_s)

        _, *pairs = [(rate(), rate(response_format=schema)) for _ in range(6)]
    row = *map(median, zip(*pairs, strict=True)), median(held / free for free, held in pairs)
    print_table(("Free, tok/s", "Constrained", "Ratio"), [row])


def soak(options: argparse.Namespace) -> None:
    """500 requests of random lengths from 8 clients, on the demo model."""
    choose, words = random.Random(0), topics["execmodel"].split()
    with scratch() as folder:
        pagemoe("create", folder / "model")
        with serving(folder / "model", "25%") as client, ThreadPoolExecutor(8) as pool:
            rows, answered, tokens = [], 0, 0
            for sent in range(100, 501, 100):
                asked = [(choose.sample(words, choose.randint(1, 20)), choose.randint(1, 24)) for _ in range(100)]
                for reply in pool.map(lambda pair: client.ask([" ".join(pair[0])], pair[1]), asked):
                    answered, tokens = answered + (reply.usage is not None), tokens + reply.usage.completion_tokens
                assert tokens == client.metric("pagemoe_generated_tokens_total")
                rows.append((sent, answered, round(client.metric("process_resident_memory_bytes") / MIB)))
    print_table(("Requests", "Answered", "RSS, MiB"), rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a folder; by default Granite")
    parser.add_argument("--resident", default="25%")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--tokens", type=int, default=32, help="in each reply to the clients")
    parser.add_argument("--words", type=int, default=338, help="in the first turn")
    run_cases(parser, clients, turns, constrained, soak)
