"""The speeds that `pagemoe plan` estimates for Granite, beside those of the commands themselves."""

import argparse
import json
import statistics
from pathlib import Path

from common import GRANITE, QUESTION, pagemoe, print_table, run_cases, scratch

TRAINING = ("--trainable", "lora", "--batch-size", 1, "--seq-len", 256)
PROSE = (Path(__file__).resolve().parents[1] / "docs/fine-tuning.md").read_text(encoding="utf-8")


def compare(options: argparse.Namespace, resident: str) -> None:
    model = (options.source, "--device", "cpu", "--resident", resident)
    estimated = pagemoe("plan", *model, *TRAINING)["speeds"]
    reply = pagemoe("generate", *model, "--prompt", QUESTION, "--max-new-tokens", 64, "--temperature", 0)
    prompt = pagemoe("generate", *model, "--prompt", PROSE[:1700], "--raw", "--max-new-tokens", 1)
    with scratch() as folder:
        (folder / "text.txt").write_text(PROSE, encoding="utf-8")
        pagemoe("train", *model, *TRAINING, "--data", folder / "text.txt", "--out", folder / "run", "--steps", 2)
        log = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
        step = statistics.median([line["seconds"] for line in log if "seconds" in line][1:])
    measured = {
        "decode_tok_s": reply["decode_tok_s"],
        "prefill_tok_s": prompt["prefill_tok_s"],
        "train_step_seconds": step,
    }
    print(f"The prompt had {prompt['prompt_tokens']} tokens, and decoding had {reply['hit_rate']:.0%} hits.")
    rows = ((name, estimated[name], value, estimated[name] / value) for name, value in measured.items())
    print_table(("Figure", "Estimated", "Measured", "Ratio"), rows)


def resident(options: argparse.Namespace) -> None:
    """Every expert in memory."""
    compare(options, "100%")


def paged(options: argparse.Namespace) -> None:
    """A quarter of the experts in memory."""
    compare(options, "25%")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", default=GRANITE)
    run_cases(parser, resident, paged)
