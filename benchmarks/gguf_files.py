"""pagemoe beside llama.cpp, on the same GGUF file. It needs llama-cpp-python. See docs/benchmarks.md."""

import argparse
import sys
from pathlib import Path

import shapes
from common import Result, free_ram_of, print_table, run_cases, run_json, scratch

HERE = Path(__file__).parent
ENGINES = ("pagemoe", "llama")
LARGEST, LAYERS, FREE_RAM = "qwen3.5-35b", 40, 8 << 30


def measure(*words: object) -> Result:
    with scratch() as cache:
        return run_json(sys.executable, HERE / "engines.py", *words, environment={"XDG_CACHE_HOME": str(cache)})


def losses(options: argparse.Namespace) -> None:
    """Granite, quantised by llama.cpp, on 12,000 bytes from the last tenth of the text"""
    if not (options.text and options.granite):
        sys.exit("losses needs --text and --granite")
    text, rows = options.text.read_bytes(), []
    with scratch() as work:
        (held_out := work / "held-out.txt").write_bytes(text[len(text) * 9 // 10 :][:12_000])
        for kind in ("Q8_0", "Q4_K_M", "IQ4_XS"):
            run_json(sys.executable, HERE / "llama_peer.py", "quantise", options.granite, work / "model.gguf", kind)
            own, peer = (measure("loss", engine, work / "model.gguf", held_out) for engine in ENGINES)
            rows.append([kind, *(f"{run['loss']:.4f} on {run['tokens']} tokens" for run in (own, peer))])
    print_table(["File", "pagemoe", "llama.cpp"], rows)


def larger_than_ram(_: argparse.Namespace) -> None:
    """the whole of Qwen3.5-35B-A3B's shape with 8 GiB of RAM free: tok/s, and one QLoRA step of 128 tokens"""
    with scratch() as work:
        path, rows = work / "model.gguf", []
        shapes.write_gguf(shapes.ARCHITECTURES[LARGEST], shapes.config_of(LARGEST, LAYERS), path)
        for engine in ENGINES:
            with free_ram_of(FREE_RAM, uncached=[path]):
                found = measure("speed", engine, path, 32, 32)
            rows.append([engine, found["decode_tok_s"], found["prefill_tok_s"], found["peak_rss_mib"]])
        print_table(["Engine", "Decode", "Prefill", "Peak RSS, MiB"], rows)
        with free_ram_of(FREE_RAM, uncached=[path]):
            print(measure("step", "pagemoe", path, 128))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="Tiny Shakespeare")
    parser.add_argument("--granite", type=Path, help="Granite in BF16, from llama.cpp's convert_hf_to_gguf.py")
    run_cases(parser, losses, larger_than_ram)
