"""The speeds that `pagemoe plan` estimates for a model, beside those that it reaches once it is loaded and warm."""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from common import GRANITE, QUESTION, print_table, run_cases
from common import pagemoe as command

import pagemoe

PROMPT, REPLY, STEP = 512, 32, 256  # tokens
PROSE = (Path(__file__).resolve().parents[1] / "docs/fine-tuning.md").read_text(encoding="utf-8")


def seconds(work: Callable[[], object], rounds: int) -> float:
    """The median, after a call that fills the slots and compiles the kernels."""
    times = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def generating(source: str, resident: str, question: torch.Tensor, text: torch.Tensor) -> dict[str, float]:
    model = pagemoe.build_paged(source, "cpu", resident=resident, trainable=None)

    def reply(prompt: torch.Tensor, tokens: int) -> None:
        model.generate(prompt, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False)

    prefill = seconds(lambda: reply(text[:, :PROMPT], 1), 2)
    decoding = seconds(lambda: reply(question, 1 + REPLY), 1) - seconds(lambda: reply(question, 1), 1)
    model.pager.close()
    return {"decode_tok_s": REPLY / decoding, "prefill_tok_s": PROMPT / prefill}


def training(source: str, resident: str, trainable: str, text: torch.Tensor) -> dict[str, float]:
    model = pagemoe.build_paged(source, "cpu", resident=resident, trainable=trainable)
    trainer, batch = pagemoe.Trainer(model), {"input_ids": text[:, :STEP], "labels": text[:, :STEP]}
    step = seconds(lambda: trainer.train_step([batch]), 1)
    model.pager.close()
    return {"train_step_seconds": step}


def compare(options: argparse.Namespace, resident: str) -> None:
    source, tokenizer = options.source, pagemoe.load_tokenizer(GRANITE)
    question, text = (tokenizer(words, return_tensors="pt").input_ids for words in (QUESTION, PROSE))
    recipe = "--trainable", options.trainable, "--batch-size", 1, "--seq-len", STEP
    rounds = []
    for _ in range(options.repeats):
        estimated = command("plan", source, "--device", "cpu", "--resident", resident, *recipe)["speeds"]
        measured = generating(source, resident, question, text) | training(source, resident, options.trainable, text)
        rounds.append({name: (estimated[name], value, estimated[name] / value) for name, value in measured.items()})

    def row(name: str) -> list[object]:
        columns = list(zip(*(found[name] for found in rounds), strict=True))
        return [name, *map(statistics.median, columns), f"{min(columns[2]):.2f} to {max(columns[2]):.2f}"]

    print_table(("Figure", "Estimated", "Measured", "Ratio", "Range"), map(row, rounds[0]))


def resident(options: argparse.Namespace) -> None:
    """Every expert in memory."""
    compare(options, "100%")


def paged(options: argparse.Namespace) -> None:
    """A quarter of the experts in memory."""
    compare(options, "25%")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", default=GRANITE, help="any model whose vocabulary is no smaller than Granite's")
    parser.add_argument("--trainable", default="lora")
    parser.add_argument("--repeats", type=int, default=3)
    run_cases(parser, resident, paged)
