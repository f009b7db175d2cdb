"""What the kernels' rounding costs: Granite's held-out loss here and in another checkout. See docs/benchmarks.md."""

import argparse
import json
import statistics
import sys
from pathlib import Path

from common import Result, granite_folder, print_table, run_cases, run_json

PROMPT = 512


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


def losses(options: argparse.Namespace) -> None:
    """Granite's held-out loss here and in the other checkout, from the same files"""
    from cpu_speed import model

    def row(precision: str) -> list[str]:
        words = __file__, "--worker", model(options, precision), options.text, *options.runs
        ours, other = (run_json(python, *words) for python in (sys.executable, options.other))
        return [precision, *(f"{found[way]:.4f}" for way in ("prefill", "decode") for found in (ours, other))]

    print_table(["Weights", "Prefill", "Other", "Decode", "Other"], map(row, options.precisions))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        print(json.dumps(held_out_losses(*sys.argv[2:])))
        sys.exit()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--other", type=Path, required=True, help="a Python that has the other checkout installed")
    parser.add_argument("--text", type=Path, help="Tiny Shakespeare")
    parser.add_argument("--work", type=Path, default=Path("weights"), help="where Granite's stores are kept")
    parser.add_argument("--precisions", nargs="+", default=["bf16", "int8", "int4"])
    parser.add_argument("--runs", nargs=2, type=int, default=[8, 2], help="how many to prefill, and to decode")
    run_cases(parser, losses)
