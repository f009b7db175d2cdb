"""Granite's speed in this checkout and in another: does a change cost any?

A shared machine's speed drifts within seconds, so both hold their model and take short pieces of work in turn.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from common import IN_TURN, granite_folder, print_table

DECODED, PROMPT, BATCH = 8, 512, (2, 512)
CASES = {  # the tokens in a piece of work, and how many pieces are timed
    "decode": (DECODED, 15),
    "prefill": (PROMPT, 3),
    "train": (BATCH[0] * BATCH[1], 2),
    "lora": (BATCH[0] * BATCH[1], 2),
}


def piece_of_work(case: str, resident: str, text: Path) -> Callable[[], object]:
    """Through the public API alone, which every checkout has."""
    import torch
    from transformers import AutoTokenizer

    import pagemoe

    ids = AutoTokenizer.from_pretrained(granite_folder())(text.read_text()[:8000], return_tensors="pt").input_ids
    model = pagemoe.build_paged(
        granite_folder(), "cpu", resident=resident, trainable="lora" if case == "lora" else "all"
    )
    if case in ("train", "lora"):
        config = pagemoe.TrainConfig() if case == "lora" else pagemoe.TrainConfig(optimizer="adafactor")
        trainer, rows = pagemoe.Trainer(model, config), ids[0, :1024].view(BATCH)
        return lambda: trainer.train_step([{"input_ids": rows, "labels": rows}])
    if case == "prefill":
        return lambda: model.generate(ids[:, :PROMPT], max_new_tokens=1)
    cache = model.generate(ids[:, :16], max_new_tokens=1, return_dict_in_generate=True).past_key_values
    tokens = iter(ids[:, 16:].split(1, dim=1))
    return torch.no_grad()(lambda: [model(next(tokens), past_key_values=cache) for _ in range(DECODED)])


def serve(work: Callable[[], object]) -> None:
    for _ in sys.stdin:
        start = time.perf_counter()
        work()
        print(time.perf_counter() - start, flush=True)


def compare(options: argparse.Namespace, name: str) -> list[object]:
    tokens, pieces = CASES[name.partition(":")[0]]
    with ExitStack() as stack:
        words = __file__, "--text", options.text, "--worker", name
        workers = [
            stack.enter_context(
                subprocess.Popen([python, *words], stdin=-1, stdout=-1, text=True, bufsize=1, env=IN_TURN)
            )
            for python in (sys.executable, options.other)
        ]

        def rate(worker: subprocess.Popen[str]) -> float:
            assert worker.stdin and worker.stdout
            worker.stdin.write("\n")
            return tokens / float(worker.stdout.readline())

        _, *pairs = [[rate(worker) for worker in workers] for _ in range(1 + pieces)]  # the first warms up
    return [name, *map(median, zip(*pairs, strict=True)), median(ours / theirs for ours, theirs in pairs)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--other", type=Path, help="a Python that has the other checkout installed")
    parser.add_argument("--text", type=Path, required=True, help="Tiny Shakespeare")
    parser.add_argument("--only", nargs="+", default=["decode:100%", "decode:25%", "prefill:25%", "train:25%"])
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        serve(piece_of_work(*options.worker.split(":"), options.text))
    else:
        print_table(["Work:resident", "This, tok/s", "Other", "Ratio"], (compare(options, n) for n in options.only))
