"""Decoding and prefill on popular shapes with everything in RAM, beside llama.cpp. It needs llama-cpp-python.

A shared machine's speed drifts within seconds, so two processes hold their models and work in short turns.
"""

import argparse
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import shapes
from common import IN_TURN, print_table, run_cases

Ask = Callable[[str, int, int], float]  # `prefill` or `decode`, tokens and a seed, to tok/s
PROMPT, LONG_PROMPT, FEW_LAYERS, DECODED = 512, 8192, 4, 8
PREFILLS, DECODES = 3, 15
HEADER = ["Decode", "Peer's", "Ratio", "Prefill", "Peer's", "Ratio"]


@contextmanager
def engine(name: str, model: Path, prompt: int, python: object = sys.executable) -> Iterator[Ask]:
    words = [python, Path(__file__).with_name("engines.py"), "turns", name, model, prompt + 256]
    with subprocess.Popen(list(map(str, words)), stdin=-1, stdout=-1, text=True, bufsize=1, env=IN_TURN) as process:

        def ask(*work: object) -> float:
            assert process.stdin and process.stdout
            print(*work, file=process.stdin)
            return float(process.stdout.readline())

        ask("prefill", 128, 0)  # which waits for the model, and compiles any kernels
        yield ask
        process.communicate()


def race(ours: Ask, theirs: Ask, prompt: int, prefills: int = PREFILLS) -> list[float]:
    """The medians of each one's rates and of the ratios, as in HEADER."""

    def medians(work: str, tokens: int, rounds: int) -> list[float]:
        pairs = [(ours(work, tokens, seed), theirs(work, tokens, seed)) for seed in range(rounds)]
        return [*map(median, zip(*pairs, strict=True)), median(own / other for own, other in pairs)]

    prefill = medians("prefill", prompt, prefills)
    return medians("decode", DECODED, DECODES) + prefill


def files_of(shape: str, folder: Path, layers: int) -> tuple[Path, Path]:
    shapes.make(shape, folder, layers)
    if not (folder / "model.gguf").exists():
        shapes.write_gguf(shapes.ARCHITECTURES[shape], shapes.config_of(shape, layers), folder / "model.gguf")
    return folder / "store", folder / "model.gguf"


def real_shapes(options: argparse.Namespace) -> None:
    """tok/s of llama.cpp on a GGUF, and of pagemoe on its own store and on that file"""

    def rows(shape: str) -> Iterator[list[object]]:
        store, gguf = files_of(shape, options.models / shape, shapes.LAYERS[shape])
        with engine("llama", gguf, PROMPT) as theirs:
            for source in (store, gguf):
                with engine("pagemoe", source, PROMPT) as ours:
                    yield [shape, source.name, *race(ours, theirs, PROMPT)]

    print_table(["Shape", "pagemoe reads", *HEADER], (row for shape in options.shapes for row in rows(shape)))


def long_context(options: argparse.Namespace) -> None:
    """the same on 4 layers of Qwen3-30B-A3B's shape, with one prompt of 8,192 tokens"""
    store, gguf = files_of("qwen3-30b", options.models / "long", FEW_LAYERS)
    with engine("llama", gguf, LONG_PROMPT) as theirs, engine("pagemoe", store, LONG_PROMPT) as ours:
        print_table(HEADER, [race(ours, theirs, LONG_PROMPT, prefills=1)])


def other_checkout(options: argparse.Namespace) -> None:
    """the same with another checkout as the peer, on 4 layers in a store that it has built"""

    def row(shape: str) -> list[object]:
        store = options.models / f"other-{shape}" / "store"
        subprocess.run([options.other, shapes.__file__, shape, store.parent, str(FEW_LAYERS)], check=True)
        with engine("pagemoe", store, PROMPT) as ours, engine("pagemoe", store, PROMPT, options.other) as theirs:
            return [shape, *race(ours, theirs, PROMPT)]

    if options.other:
        print_table(["Shape", *HEADER], map(row, options.shapes))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, default=Path(__file__).resolve().parents[1] / "weights/shapes")
    parser.add_argument("--shapes", nargs="+", choices=shapes.ARCHITECTURES, default=list(shapes.ARCHITECTURES))
    parser.add_argument("--other", type=Path, help="a Python that has another checkout installed")
    run_cases(parser, real_shapes, long_context, other_checkout)
