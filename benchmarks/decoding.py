"""Decoding with every expert in RAM: beside the RAM's rate, in batches, and from a LoRA run."""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import shapes
import torch
from common import granite_folder, print_table, run_cases
from cpu_kernels import new_pool

import pagemoe
from pagemoe.checkpoint import internals
from pagemoe.decode.warm_start import warm_up
from pagemoe.kernels.matrix import Matrix

PIECE = 128  # tokens that are really computed. A longer context repeats their keys and values.
CONTEXT, ROUNDS = 512, 9
Feed = Callable[[int], object]
RANDOM = np.random.default_rng(0)


def random_ids(count: int) -> list[int]:
    """Greedy decoding of random weights loops over a few experts."""
    return RANDOM.integers(300, 40_000, count).tolist()


def rates(feeds: list[Feed], tokens: int) -> list[float]:
    """For each, the median over rounds of a round's tokens a second. The rounds alternate."""
    found: list[list[float]] = [[] for _ in feeds]
    for _ in range(ROUNDS):
        ids = random_ids(tokens + 2)
        for feed, own in zip(feeds, found, strict=True):
            for token in ids[:2]:
                feed(token)
            start = time.perf_counter()
            for token in ids[2:]:
                feed(token)
            own.append(tokens / (time.perf_counter() - start))
    return list(map(statistics.median, found))


def load(source: Path, context: int, **options: Any) -> Any:
    model = pagemoe.build_paged(
        source, "cpu", resident="100%", max_context=context + 512, **{"trainable": None} | options
    )
    model.fused_decoding.prepare(model)
    warm_up(model)
    return model


def cache_after(model: Any, context: int) -> Any:
    cache = internals.cache_in(model(torch.tensor([random_ids(PIECE)]), use_cache=True, logits_to_keep=1))
    for layer in cache.layers:
        if getattr(layer, "keys", None) is not None:
            piece = (t[:, :, torch.arange(context - PIECE) % t.shape[2]] for t in (layer.keys, layer.values))
            layer.update(*piece)
    return cache


def feed_of(model: Any, cache: Any) -> Feed:
    return lambda token: model(
        torch.tensor([[token]]), use_cache=True, logits_to_keep=1, **internals.cache_keyword(cache)
    )


def bytes_per_token(model: Any, cache: Any) -> int:
    """The trunk but for its embedding, the chosen experts, and the cache, whose recurrent states are also written."""
    modules = (module for module in model.modules() if module is not model.get_input_embeddings())
    trunk = sum(t.nbytes for m in modules for t in (*m.parameters(recurse=False), *m.buffers(recurse=False)))
    pages = sum(spec.nbytes for layer in model.pager.layers.values() for spec in layer.layout.specs.values())
    keys = sum(
        t.nbytes for layer in cache.layers for n in ("keys", "values") if (t := getattr(layer, n, None)) is not None
    )
    states = (getattr(layer, "recurrent_states", {}).get(0) for layer in cache.layers)
    return (
        trunk
        + pages * model.pager.cache.planner.trunk.top_k
        + keys
        + 2 * sum(s.nbytes for s in states if s is not None)
    )


def ram_reader() -> tuple[Feed, int]:
    """The fastest read of RAM that is known here, and its bytes: a plain fp32 product, which beats torch's sum."""
    matrix, x = Matrix(new_pool().view(torch.float32).fill_(1.5).view(-1, 2048)), torch.ones(1, 2048)
    return lambda _: matrix.apply(x), matrix.data.nbytes


def shape_row(options: argparse.Namespace, shape: str) -> list[object]:
    shapes.make(shape, folder := options.models / shape, options.layers or shapes.LAYERS[shape])
    model, (read_ram, ram_bytes) = load(folder / "store", CONTEXT), ram_reader()
    cache = cache_after(model, CONTEXT)
    ours, reads = rates([feed_of(model, cache), read_ram], options.tokens)
    moved, limit = bytes_per_token(model, cache), reads * ram_bytes
    model.pager.close()
    return [shape, model.config.num_hidden_layers, ours, moved / 1e9, limit / 1e9, ours * moved / limit]


def real_shapes(options: argparse.Namespace) -> None:
    """Tokens a second, and the share of the RAM's rate that the bytes of a token then are."""
    header = ["Shape", "Layers", "tok/s", "GB a token", "RAM, GB/s", "Share"]
    print_table(header, (shape_row(options, shape) for shape in options.shapes))


def batch(options: argparse.Namespace) -> None:
    """Tokens a second in all, for several sequences in one pass."""
    model, counts = load(options.models / options.shapes[0] / "store", 8 * PIECE), (1, 2, 4, 8)
    caches = [cache_after(model, PIECE) for _ in range(max(counts))]
    feeds = [lambda _, n=n: model.fused_decoding.forward_many(model, random_ids(n), caches[:n]) for n in counts]
    totals = [n * rate for n, rate in zip(counts, rates(list(feeds), options.tokens // 4), strict=True)]
    print_table(["Shape", *(f"{n} sequences" for n in counts)], [[options.shapes[0], *totals]])


def lora(options: argparse.Namespace) -> None:
    """Granite with unmerged adapters of the default rank on attention and every expert, beside its base."""
    models = [load(granite_folder(), PIECE, trainable=trainable) for trainable in (None, "lora")]
    prompt = torch.tensor([random_ids(512)])
    prefills = [lambda _, model=model: model(prompt, logits_to_keep=1) for model in models]
    for model in models:  # so that every adapter exists
        model(prompt, logits_to_keep=1)
    rows = [["Decode", *rates([feed_of(model, cache_after(model, PIECE)) for model in models], options.tokens)]]
    rows += [["Prefill", *(512 * rate for rate in rates(list(prefills), 1))]] if options.prefill else []
    print_table(["tok/s", "Base", "LoRA", "Ratio"], [[*row, row[2] / row[1]] for row in rows])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, default=Path(__file__).resolve().parents[1] / "weights/shapes")
    parser.add_argument("--shapes", nargs="+", choices=shapes.SHAPES, default=list(shapes.SHAPES))
    parser.add_argument("--layers", type=int, help="of the models that are not in --models yet")
    parser.add_argument("--tokens", type=int, default=16, help="in a round")
    parser.add_argument("--prefill", action=argparse.BooleanOptionalAction, default=True)
    with torch.no_grad():
        run_cases(parser, real_shapes, batch, lora)
