"""Prefill beside llama.cpp and another checkout, and what the kernels' rounding costs. See docs/benchmarks.md.

Each engine runs in a process of its own, through the public API alone. The peer needs `llama-cpp-python`.
"""

import argparse
import json
import os
import random
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

from common import Result, granite_folder, print_table, run_cases, run_json

PROMPT, ROUNDS = 512, 3


def prefill_rate(prefill: Callable[[list[int]], object]) -> Result:
    """The first prompt fills the slots and compiles the kernels."""
    ids, rates = random.Random(0).sample(range(300, 100_000), PROMPT), []
    prefill(ids[:128])
    for _ in range(ROUNDS):
        start = time.perf_counter()
        prefill(ids)
        rates.append(PROMPT / (time.perf_counter() - start))
    return {"tok_s": statistics.median(rates)}


def pagemoe_rate(source: str) -> Result:
    import torch

    import pagemoe

    model = pagemoe.build_paged(source, "cpu", resident="100%", max_context=2 * PROMPT, trainable=None)
    return prefill_rate(lambda ids: model.generate(torch.tensor([ids]), max_new_tokens=1, do_sample=False))


def llama_rate(path: str) -> Result:
    import llama_cpp as cpp

    cpp.llama_backend_init()
    settings = cpp.llama_context_default_params()
    settings.n_ctx, settings.n_threads, settings.n_threads_batch = 2 * PROMPT, os.cpu_count(), os.cpu_count()
    model = cpp.llama_model_load_from_file(os.fsencode(path), cpp.llama_model_default_params())
    context = cpp.llama_init_from_model(model, settings)

    def prefill(ids: list[int]) -> None:
        cpp.llama_memory_clear(cpp.llama_get_memory(context), True)
        tokens = (cpp.llama_token * len(ids))(*ids)
        if cpp.llama_decode(context, cpp.llama_batch_get_one(tokens, len(ids))):
            raise RuntimeError("llama.cpp could not decode")

    return prefill_rate(prefill)


def held_out_losses(source: str, text: str, prefilled: str, decoded: str) -> Result:
    """Over runs of 512 tokens from the text's last tenth: each as one prompt, and then a token at a time."""
    import torch
    from transformers import AutoTokenizer

    import pagemoe

    whole, model = Path(text).read_text(), pagemoe.build_paged(source, "cpu", resident="100%", trainable=None)
    ids = AutoTokenizer.from_pretrained(granite_folder())(whole[len(whole) * 9 // 10 :], return_tensors="pt").input_ids

    def loss(run: torch.Tensor, piece: int) -> float:
        cache, logits = None, []
        for part in run[:, :-1].split(piece, 1):
            output = model(part, past_key_values=cache, use_cache=True)
            cache, logits = output.past_key_values, [*logits, output.logits[0].float()]
        return float(torch.nn.functional.cross_entropy(torch.cat(logits), run[0, 1:]))

    with torch.no_grad():
        runs, ways = ids.split(PROMPT + 1, 1), {"prefill": (PROMPT, prefilled), "decode": (1, decoded)}
        return {way: statistics.mean(loss(r, piece) for r in runs[: int(n)]) for way, (piece, n) in ways.items()}


def worker(python: object, work: Callable[..., Result], *words: object) -> Result:
    return run_json(python, __file__, "--worker", work.__name__, *words)


def real_shapes(options: argparse.Namespace) -> None:
    """tok/s for a prompt of 512 tokens, with every expert in RAM; the median of three"""
    import shapes

    def row(shape: str) -> list[object]:
        folder = options.models / shape
        shapes.make(shape, folder, shapes.LAYERS[shape])
        ours, other = (worker(p, pagemoe_rate, folder / "store")["tok_s"] for p in (sys.executable, options.other))
        peer = worker(sys.executable, llama_rate, folder / "model.gguf")["tok_s"]
        layers = json.loads((folder / "store/config.json").read_text())["num_hidden_layers"]
        return [shape, layers, ours, peer, ours / peer, other, ours / other]

    header = ["Shape", "Layers", "pagemoe", "llama.cpp", "Ratio", "The other checkout", "Ratio"]
    print_table(header, map(row, options.shapes or shapes.ARCHITECTURES))


def losses(options: argparse.Namespace) -> None:
    """Granite's held-out loss here and in the other checkout, from the same files"""
    from cpu_speed import model

    def row(precision: str) -> list[str]:
        words = held_out_losses, model(options, precision), options.text, *options.runs
        ours, other = (worker(python, *words) for python in (sys.executable, options.other))
        return [precision, *(f"{found[way]:.4f}" for way in ("prefill", "decode") for found in (ours, other))]

    print_table(["Weights", "Prefill", "Other", "Decode", "Other"], map(row, options.precisions))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        works: list[Callable[..., Result]] = [pagemoe_rate, llama_rate, held_out_losses]
        print(json.dumps({work.__name__: work for work in works}[sys.argv[2]](*sys.argv[3:])))
        sys.exit()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--other", type=Path, required=True, help="a Python that has the other checkout installed")
    parser.add_argument("--text", type=Path, help="Tiny Shakespeare")
    parser.add_argument("--models", type=Path, default=Path("weights/shapes"))
    parser.add_argument("--work", type=Path, default=Path("weights"), help="where Granite's stores are kept")
    parser.add_argument("--shapes", nargs="+")
    parser.add_argument("--precisions", nargs="+", default=["bf16", "int8", "int4"])
    parser.add_argument("--runs", nargs=2, type=int, default=[8, 2], help="how many to prefill, and to decode")
    run_cases(parser, real_shapes, losses)
