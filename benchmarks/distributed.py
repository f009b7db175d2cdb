"""Expert parallelism over two ranks against one process: python benchmarks/distributed.py

Both have the same cores and, in all, the same number of slots. Each rank should move at most 0.6 of the bytes.
"""

import argparse
import json
import os
import socket
import sys
from pathlib import Path

from common import QUESTION, Result, granite_folder, pagemoe, print_table, run_cases, run_json, scratch

from pagemoe.tools.demo_text import python_prose
from pagemoe.units import GIB

RANKS, TARGET = 2, 0.6


def on_ranks(*words: object) -> Result:
    with socket.create_server(("127.0.0.1", 0)) as free:
        launch = ("--nproc-per-node", RANKS, "--master-addr", "127.0.0.1", "--master-port", free.getsockname()[1])
    with scratch() as cache:
        environment = {
            "XDG_CACHE_HOME": str(cache),
            "OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // RANKS)),
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        }
        command = ("-m", "pagemoe", *words, "--expert-parallel", RANKS, "--json")
        return run_json(sys.executable, "-m", "torch.distributed.run", *launch, *command, environment=environment)


def saved_bytes(run: Path, ending: str = "", *, experts: bool) -> int:
    """Of the files whose names end so, those that hold pages or those that hold the trunk."""
    files = json.loads((run / "pagemoe-run.json").read_text())["files"].items()
    return sum(r["size"] for name, r in files if Path(name).stem.endswith(ending) and bool(r["held"]) == experts)


def train(options: argparse.Namespace) -> None:
    """Two steps of full fine-tuning with Adafactor on 2 sequences, with a quarter of the experts resident."""
    with scratch() as folder:
        (folder / "text.txt").write_text(python_prose(), encoding="utf-8")
        words = (
            "train",
            options.source or granite_folder(),
            "--data",
            folder / "text.txt",
            "--device",
            "cpu",
            "--resident",
            "25%",
        )
        recipe = ("--optimizer", "adafactor", "--steps", 2, "--batch-size", 2, "--seq-len", options.seq_len)
        one = pagemoe(*words, *recipe, "--out", folder / "one")
        two = on_ranks(*words, *recipe, "--out", folder / "two")
        one["bytes_written"] -= saved_bytes(folder / "one", experts=False)
        for number, rank in enumerate(two["ranks"]):
            rank["bytes_written"] += saved_bytes(folder / "two", f"-{number}", experts=True)
    compare(one, two, ("bytes_read", "bytes_written"), "tok_s")
    print(f"loss {one['loss']:.4f} in one process and {two['loss']:.4f} on {RANKS} ranks")


def generate(options: argparse.Namespace) -> None:
    """A greedy reply of 48 tokens, with a quarter of the experts resident."""
    source = options.source or granite_folder()
    words = ("generate", source, "--prompt", QUESTION, "--max-new-tokens", 48, "--temperature", 0)
    one, two = (run(*words, "--device", "cpu", "--resident", "25%") for run in (pagemoe, on_ranks))
    compare(one, two, ("bytes_read",), "decode_tok_s")
    print("the same tokens" if one["token_ids"] == two["token_ids"] else "different tokens")


def compare(one: Result, two: Result, counts: tuple[str, ...], speed: str) -> None:
    def row(name: str, pager: Result, whole: Result) -> list[object]:
        moved = [f"{pager[key] / GIB:.2f} GiB ({pager[key] / one[key]:.2f})" for key in counts]
        return [name, pager["slots"], *moved, pager["peak_rss_mib"], whole[speed]]

    ranks = [row(f"rank {number}", rank, two) for number, rank in enumerate(two["ranks"])]
    print_table(["", "slots", *counts, "peak_rss_mib", speed], [row("one process", one, one), *ranks])
    worst = max(rank[key] / one[key] for rank in two["ranks"] for key in counts)
    print(f"largest share {worst:.2f}: {'within' if worst <= TARGET else 'above'} {TARGET}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, help="A checkpoint folder. By default, Granite.")
    parser.add_argument("--seq-len", type=int, default=256)
    run_cases(parser, train, generate)
