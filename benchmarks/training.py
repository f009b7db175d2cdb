"""Training: what it learns, its speed beside stock transformers, and its memory."""

import argparse
import json
import sys
import timeit
from pathlib import Path
from statistics import median

from beside_checkout import piece_of_work
from common import QUESTION, granite_folder, pagemoe, print_table, run_cases, run_json, scratch

from pagemoe.checkpoint.presets import PRESET_CONFIGS

FULL, LORA = ("--trainable", "all", "--optimizer", "adafactor"), ("--trainable", "lora")
STEPS = ("--batch-size", 2, "--seq-len", 512, "--steps", 3, "--resident", "25%")
FLOP_PER_TOKEN = 3.4e9  # of Granite: forward, again for the recompute, and twice for backward


def create(folder: Path, preset: str, **changes: int) -> tuple[Path, int]:
    name = "-".join(["model", *map(str, changes.values())])
    (config := folder / f"{name}.json").write_text(json.dumps(PRESET_CONFIGS[preset] | changes))
    return folder / name, pagemoe("create", folder / name, "--config", config)["bytes_written"]


def demo(_: argparse.Namespace) -> None:
    """`pagemoe demo`, from start to exit"""
    with scratch() as folder:
        found = pagemoe("demo", "--out", folder / "demo")
    print(f"{found['wall_s']:.0f} s; held-out loss {found['initial_val_loss']:.2f} to {found['val_loss']:.2f}")


def characters(options: argparse.Namespace) -> None:
    """the demo preset on the text, with nanoGPT's CPU budget"""
    recipe = ("--steps", 2000, "--batch-size", 12, "--seq-len", 64, "--val-split", 0.1, "--resident", "25%")
    with scratch() as folder:
        pagemoe("create", folder / "model")
        found = pagemoe("train", folder / "model", "--data", options.text, "--out", folder / "run", *recipe)
    print(f"held-out loss {found['val_loss']:.3f}; {found['tok_s']:.0f} tok/s; {found['wall_s']:.0f} s")


def matmul_rate() -> float:
    """FLOP/s of torch's square bf16 products, over about two seconds on a CPU with bf16 instructions."""
    import torch

    square = torch.randn(2048, 2048).bfloat16()
    return 2 * 2048**3 / median(timeit.repeat(lambda: square @ square, number=1, repeat=60))


def granite(options: argparse.Namespace) -> None:
    """every weight of Granite with Adafactor, and LoRA, on 2 x 512 tokens a step, beside stock transformers"""
    with scratch() as folder:
        text, run = options.text.read_bytes(), folder / "run"
        (folder / "train.txt").write_bytes(text[: len(text) * 9 // 10])
        (folder / "held-out.txt").write_bytes(text[len(text) * 9 // 10 :][:6000])
        data = ("--data", folder / "train.txt", "--val-data", folder / "held-out.txt")
        before = matmul_rate()
        ours = pagemoe("train", granite_folder(), *data, "--out", run, *FULL, *STEPS)
        rate = (before + matmul_rate()) / 2
        lora = pagemoe("train", granite_folder(), *data[:2], "--val-split", 0, "--out", folder / "lora", *LORA, *STEPS)
        reply = pagemoe("generate", run, "--resident", "25%", "--prompt", QUESTION, "--max-new-tokens", 16)
        stock = run_json(sys.executable, Path(__file__).with_name("stock_training.py"), options.text, 2)
    runs = {"pagemoe, every weight": ours, "pagemoe, LoRA": lora, "transformers": stock}
    rows = ([name, found["tok_s"], found["peak_rss_mib"]] for name, found in runs.items())
    print_table(["Engine", "tok/s", "Peak RSS, MiB"], rows)
    print(f"every weight: {ours['tok_s'] * FLOP_PER_TOKEN / rate:.2f} of bf16 products' {rate / 1e9:.0f} GFLOP/s")
    print(f"held-out loss {ours['initial_val_loss']:.3f} to {ours['val_loss']:.3f}; the run says {reply['text']!r}")


def in_turn(options: argparse.Namespace) -> None:
    """the same steps and the bf16 products taken in turn, so that drift meets them alike; the median of five rounds"""
    works = [piece_of_work(case, "25%", options.text) for case in ("train", "lora")]
    rows = []
    for _ in range(1 + 5):  # the first warms up
        before, full, rate, lora = (
            matmul_rate(),
            timeit.timeit(works[0], number=1),
            matmul_rate(),
            timeit.timeit(works[1], number=1),
        )
        rate = (before + rate) / 2
        rows.append([1024 / full, rate / 1e9, 1024 / full * FLOP_PER_TOKEN / rate, 1024 / lora, full / lora])
    medians = [f"**{median(column):.3g}**" for column in zip(*rows[1:], strict=True)]
    print_table(["Every weight, tok/s", "GFLOP/s", "Share", "LoRA, tok/s", "Ratio"], [*rows[1:], medians])


def more_experts(options: argparse.Namespace) -> None:
    """peak RSS in MiB with ten times the experts and the same budgets: 4 layers of Granite's shape, AdamW"""
    budget, rows = ("--host-memory", "1700MiB"), []
    for experts in (32, 320):
        with scratch() as folder:
            model, size = create(folder, "granite-1b", num_hidden_layers=4, num_local_experts=experts)
            flags = ("--prompt", QUESTION, "--max-new-tokens", 32, "--temperature", 1, "--seed", 0, "--resident", 64)
            reply = pagemoe("generate", model, *flags, *budget)
            (folder / "text.txt").write_bytes(options.text.read_bytes()[:50_000])
            recipe = ("--steps", 2, "--batch-size", 2, "--seq-len", 128, "--resident", 64, "--workdir", folder)
            run = pagemoe("train", model, "--data", folder / "text.txt", "--out", folder / "run", *recipe, *budget)
        rows.append([4 * experts, size / 1e9, reply["peak_rss_mib"], run["peak_rss_mib"]])
    print_table(["Experts", "Checkpoint, GB", "Generating", "Training"], rows)


def larger_than_ram(options: argparse.Namespace) -> None:
    """one step and one generation on 21 layers of Qwen3-30B-A3B's shape"""
    budget = ("--host-memory", "8GiB")
    with scratch() as folder:
        model, size = create(folder, "qwen3-30b", num_hidden_layers=21)
        (folder / "text.txt").write_bytes(options.text.read_bytes()[:50_000])
        recipe = ("--steps", 1, "--batch-size", 1, "--seq-len", 256, "--workdir", folder, *options.method.split())
        run = pagemoe("train", model, "--data", folder / "text.txt", "--out", folder / "run", *recipe, *budget)
        reply = pagemoe("generate", folder / "run", "--prompt", QUESTION, "--max-new-tokens", 16, *budget)
    print(f"{size / 1e9:.1f} GB. Step: {run['tok_s']:.1f} tok/s, {run['bytes_written'] / 1e9:.1f} GB written,", end=" ")
    print(f"{run['peak_rss_mib']} MiB. Generation: {reply['decode_tok_s']:.1f} tok/s, {reply['peak_rss_mib']} MiB.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="Tiny Shakespeare")
    full = "--trainable all --optimizer adafactor --step-in-backward"
    parser.add_argument("--method", default=full, help="flags for larger-than-ram; the default needs 80 GB of disk")
    run_cases(parser, demo, characters, granite, in_turn, more_experts, larger_than_ram)
