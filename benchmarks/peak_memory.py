"""Peak RSS at the budget that pagemoe suggests, for each command and each kind of attention and recurrence.

The models have 2 to 4 layers of width 256, with their families' real vocabularies and head sizes.
"""

import argparse
import contextlib
import io
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

MIB = 1 << 20
_BASE = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 131072,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": 256,
}
_EXPERTS = {"num_experts": 8, "moe_intermediate_size": 128}
_GROUPED = {"n_routed_experts": 8, "moe_intermediate_size": 128, "n_group": 1, "topk_group": 1}
KINDS: dict[str, dict[str, Any]] = {
    "qwen3_moe": _EXPERTS | {"vocab_size": 151936, "head_dim": 64},
    "gpt_oss": {"vocab_size": 201088, "num_local_experts": 8, "head_dim": 64},
    "deepseek_v3": _GROUPED
    | {"vocab_size": 129280, "first_k_dense_replace": 1, "num_key_value_heads": 8, "q_lora_rank": 128},
    "gemma4_text": _EXPERTS
    | {
        "vocab_size": 262144,
        "enable_moe_block": True,
        "top_k_experts": 2,
        "num_attention_heads": 4,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 30.0,
    },
    "qwen3_5_moe_text": _EXPERTS
    | {
        "vocab_size": 248320,
        "num_attention_heads": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 8,
    },
    "nemotron_h": _GROUPED
    | {
        "vocab_size": 131072,
        "num_hidden_layers": 4,
        "layers_block_type": ["mamba", "moe", "attention", "moe"],
        "head_dim": 64,
        "mamba_num_heads": 8,
        "n_groups": 2,
        "moe_shared_expert_intermediate_size": 256,
    },
    "lfm2_moe": _EXPERTS | {"vocab_size": 65536, "num_dense_layers": 0, "layer_types": ["conv", "full_attention"]},
}
TOKENS = {"generate": 14000, "serve": 14000, "eval": 4096, "lora": 2048, "train": 1024}


def write_model(kind: str, folder: Path) -> Path:
    import torch
    import transformers

    from pagemoe.checkpoint.byte_tokenizer import byte_tokenizer

    config = transformers.AutoConfig.for_model(kind, **_BASE | KINDS[kind])
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def _text(tokens: int) -> str:
    return "".join(f"{n * n % 9973} " for n in range(tokens))[:tokens]


def _words(work: str, model: Path, tokens: int, folder: Path) -> list[object]:
    if work == "generate":
        return [work, model, "--raw", "--prompt", _text(tokens), "--max-new-tokens", 2, "--temperature", 0]
    if work == "serve":
        return [work, model, "--port", 0, "--max-context", tokens + 64]
    (data := folder / "text.txt").write_text(_text(tokens + 1))
    sizes = ["--data", data, "--seq-len", tokens, "--batch-size", 1]
    if work == "eval":
        return [work, model, *sizes]
    method = ["--trainable", "lora" if work == "lora" else "all", "--val-split", 0, "--steps", 2]
    return ["train", model, *sizes, *method, "--out", folder / f"run-{time.time_ns()}"]


def measure(
    work: str, model: Path, folder: Path, tokens: int | None = None, *flags: str, cold: bool = False
) -> dict[str, float]:
    """In MiB: the `budget` that a refusal suggests, the plan's `estimate`, the `cache` in it, and the `peak`.

    A `cold` command compiles its kernels, as it does after an install.
    """
    tokens = tokens or TOKENS[work]
    words = [sys.executable, __file__, "--child", *_words(work, model, tokens, folder), "--device", "cpu", *flags]
    environment = os.environ | {"XDG_CACHE_HOME": str(folder), "PAGEMOE_API_KEY": ""}
    environment |= {"NUMBA_CACHE_DIR": str(folder / f"kernels-{time.time_ns()}")} if cold else {}
    with subprocess.Popen(list(map(str, words)), env=environment, stdout=subprocess.PIPE, text=True) as child:
        assert child.stdout is not None
        try:
            waits = _ask(child.stdout.readline().split()[-1], tokens) if work == "serve" else {}
        finally:
            if work == "serve":
                child.send_signal(signal.SIGTERM)
        return json.loads(child.stdout.read().splitlines()[-1]) | waits


def _ask(url: str, tokens: int) -> dict[str, float]:
    """Seconds for a short request alone, for a long one, and for a short one that is sent just after it."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def seconds(prompt: str, delay: float = 0.0) -> float:
        time.sleep(delay)
        body, start = json.dumps({"prompt": prompt, "max_tokens": 2, "temperature": 0}).encode(), time.perf_counter()
        opener.open(urllib.request.Request(f"{url}/completions", body, {"Content-Type": "application/json"})).close()
        return time.perf_counter() - start

    alone = min(seconds("one"), seconds("two"))
    with ThreadPoolExecutor() as pool:
        long, behind = pool.map(seconds, (_text(tokens), "three"), (0.0, 0.2))
    return {"alone_s": alone, "long_s": long, "behind_s": behind}


def _child(words: list[str]) -> None:
    """Is refused for its budget, and runs the command that the refusal gives."""
    from pagemoe.cli.main import main

    with contextlib.redirect_stderr(io.StringIO()) as refusal, contextlib.suppress(SystemExit):
        main([*words, "--host-memory", "1MiB"])
    fitting = shlex.split(refusal.getvalue().partition("this fits: ")[2] or sys.exit(refusal.getvalue()))[1:]

    from pagemoe.experts.pager import ExpertPager
    from pagemoe.memory.machine import peak_rss

    found, stats = {}, ExpertPager.stats

    def noting(pager: ExpertPager) -> Any:  # every command asks for these as it ends
        plan, result = pager.cache.planner.plan, stats(pager)
        found.update(estimate=(plan.total("device") + plan.total("host")) / MIB, cache=plan.cache_bytes / MIB)
        found.update(reads=result.bytes_read / pager.cache.weights.slot_bytes / pager.cache.experts)
        return result

    ExpertPager.stats = noting  # type: ignore[method-assign, assignment]
    try:
        main(fitting)
    except SystemExit as stop:
        if stop.code not in (0, 128 + signal.SIGTERM):
            raise
    budget = int(re.sub(r"\D", "", fitting[fitting.index("--host-memory") + 1]))
    print("\n" + json.dumps(found | {"budget": budget, "peak": peak_rss() / MIB}))


def _models(options: argparse.Namespace) -> Iterator[tuple[str, Path, Path]]:
    from common import scratch

    for kind in options.kinds:
        with scratch() as folder:
            yield kind, write_model(kind, folder / "model"), folder


def matrix(options: argparse.Namespace) -> None:
    """Peak and budget in MiB, and the plan's estimate over the peak. Every command compiles its kernels."""
    from common import print_table

    def cell(work: str, model: Path, folder: Path) -> str:
        found = measure(work, model, folder, cold=True)
        return f"{found['peak']:.0f} of {found['budget']}, {found['estimate'] / found['peak']:.2f}"

    rows = ([kind, *(cell(work, *places) for work in options.works)] for kind, *places in _models(options))
    print_table(["Model", *options.works], rows)


def growth(options: argparse.Namespace) -> None:
    """Peak MiB beyond the KV cache and beyond a 16-token prompt's peak; and reads of each expert, with one slot."""
    from common import print_table

    def row(kind: str, model: Path, folder: Path) -> list[object]:
        flags = ("--resident", "1", "--max-new-tokens", "1")
        least, short, long = (measure("generate", model, folder, tokens, *flags) for tokens in (16, 3000, 30000))
        return [kind, *(round(each["peak"] - each["cache"] - least["peak"]) for each in (short, long)), long["reads"]]

    print_table(["Model", "3,000 tokens", "30,000 tokens", "Reads"], (row(*each) for each in _models(options)))


def waiting(options: argparse.Namespace) -> None:
    """Seconds for a short request alone, and behind a 12,000-token prompt; and for that prompt."""
    from common import print_table

    found = ((kind, measure("serve", model, folder, 12000)) for kind, model, folder in _models(options))
    rows = ([kind, each["alone_s"], each["behind_s"], each["long_s"]] for kind, each in found)
    print_table(["Model", "Alone", "Behind", "Long prompt"], rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        _child(sys.argv[2:])
        sys.exit()
    from common import run_cases

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--works", nargs="+", choices=TOKENS, default=list(TOKENS))
    run_cases(parser, matrix, growth, waiting)
