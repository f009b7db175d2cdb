"""Granite on a machine that is in the way: a busy disk, a cold start, and a busy neighbour."""

import argparse
import itertools
import os
import pty
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from statistics import median
from unittest import mock

from common import QUESTION, Result, granite_folder, pagemoe, print_table, run_cases, run_json, scratch
from cpu_speed import EXPERT_BYTES, as_chat, disk_limit


def busy_disk(options: argparse.Namespace) -> None:
    """decoding with 25% resident, as a share of the disk's rate. A guess that was not used does not count"""
    import torch
    from transformers import AutoTokenizer

    from pagemoe import build_paged

    model, rows = build_paged(granite_folder(), "cpu", resident="25%", trainable=None), []
    ids = AutoTokenizer.from_pretrained(granite_folder())(as_chat(QUESTION), return_tensors="pt").input_ids
    marks: list[tuple[float, Result]] = []

    def mark(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        marks.append((time.perf_counter(), dict(model.pager.stats())))
        return scores

    model.generate(ids, max_new_tokens=3, do_sample=False)
    limit = disk_limit(granite_folder() / "model.safetensors")
    for _ in range(options.repeats):
        marks.clear()
        model.generate(ids, max_new_tokens=options.tokens + 1, do_sample=False, logits_processor=[mark])
        before, limit = limit, disk_limit(granite_folder() / "model.safetensors")
        (start, first), (end, last), tokens = marks[0], marks[-1], len(marks) - 1
        used, read = (last["misses"] - first["misses"]) * EXPERT_BYTES, last["bytes_read"] - first["bytes_read"]
        rate, seconds = (before + limit) / 2, end - start
        waiting = (last["stall_seconds"] - first["stall_seconds"]) / seconds
        rows.append([tokens / seconds, used / tokens / 1e6, used / read, waiting, rate / 1e9, used / seconds / rate])
    header = ["tok/s", "MB used a token", "Share of reads used", "Time waiting", "Disk, GB/s", "Share of the disk"]
    print_table(header, [*rows, [f"**{median(column):.3g}**" for column in zip(*rows, strict=True)]])


def start_up(options: argparse.Namespace) -> None:
    """seconds for `generate` to give two tokens, the first time and later, and to its first progress on a terminal"""
    rows = []
    for resident in options.resident:
        with scratch() as cache:
            words = [sys.executable, "-m", "pagemoe", "generate", granite_folder(), "--prompt", "Hi", "--json"]
            words += ["--max-new-tokens", 2, "--resident", resident]
            runs = [run_json(*words, environment={"XDG_CACHE_HOME": str(cache)}) for _ in range(1 + options.repeats)]
        later = median(run["wall_s"] for run in runs[1:]), max(run["peak_rss_mib"] for run in runs[1:])
        rows.append([resident, runs[0]["wall_s"], runs[0]["peak_rss_mib"], *later, _first_output(words)])
    print_table(["Resident", "First", "Peak RSS, MiB", "Later", "Peak RSS, MiB", "First progress"], rows)


def _first_output(words: list[object]) -> float:
    (ours, theirs), start = pty.openpty(), time.perf_counter()
    with subprocess.Popen(list(map(str, words)), stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as p:
        while b" " not in os.read(ours, 4096):  # control codes have no spaces
            pass
        seconds = time.perf_counter() - start
        p.kill()
    for end in (ours, theirs):
        os.close(end)
    return seconds


@contextmanager
def _busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def neighbour(options: argparse.Namespace) -> None:
    """tok/s alone and beside one process that never rests; and the same with OpenMP's defaults fixed"""
    prompt = as_chat(" ".join([QUESTION] * 45))

    def demo() -> list[float]:
        with scratch() as folder:
            return [pagemoe("demo", "--out", folder / "demo", "--steps", options.steps)["tok_s"]]

    def granite() -> list[float]:
        words = ["--raw", "--prompt", prompt, "--max-new-tokens", options.tokens, "--resident", "100%"]
        found = pagemoe("generate", granite_folder(), *words)
        return [found["prefill_tok_s"], found["decode_tok_s"]]

    rows = []
    fixed = {"GOMP_SPINCOUNT": "300000", "NUMBA_NUM_THREADS": str(len(os.sched_getaffinity(0)))}
    works = {"demo": (["The demo"], demo), "granite": (["Granite's prefill", "Granite's decoding"], granite)}
    for names, work in map(works.__getitem__, options.work):
        speeds = []
        for company, environment in itertools.product((nullcontext, _busy_process), ({}, fixed)):
            with company(), mock.patch.dict(os.environ, environment):
                speeds.append(work())
        for name, alone, alone_fixed, beside, beside_fixed in zip(names, *speeds, strict=True):
            rows.append([name, round(alone), alone / beside, round(alone_fixed), alone_fixed / beside_fixed])
    print_table(["Work", "Alone", "Times slower beside it", "Alone, fixed", "Times slower, fixed"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=48, help="to decode")
    parser.add_argument("--steps", type=int, default=30, help="of the demo")
    parser.add_argument("--resident", nargs="+", default=["25%", "100%"], help="for the start-up")
    parser.add_argument("--work", nargs="+", default=["demo", "granite"], help="beside the neighbour")
    run_cases(parser, busy_disk, start_up, neighbour)
