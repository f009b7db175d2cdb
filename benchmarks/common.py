"""What the benchmarks share: running a command for its JSON, a machine with little free RAM, and tables."""

import argparse
import functools
import json
import mmap
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = "Explain how virtual memory paging works, in detail."
# For processes that work in turn. pagemoe would take the other for a busy neighbour, and use fewer threads.
IN_TURN = os.environ | {"NUMBA_NUM_THREADS": str(os.cpu_count()), "GOMP_SPINCOUNT": "300000"}
Result = dict[str, Any]
Case = Callable[[argparse.Namespace], None]


@functools.cache
def granite_folder() -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(GRANITE))


def run_json(*words: object, environment: Mapping[str, str] | None = None) -> Result:
    """The last line of a command's output, and its time on the clock as `wall_s`."""
    start = time.perf_counter()
    done = subprocess.run(list(map(str, words)), env={**os.environ, **(environment or {})}, capture_output=True)
    if done.returncode:
        sys.exit(f"{words[:4]} ended with status {done.returncode}:\n{done.stderr.decode(errors='replace')}")
    return json.loads(done.stdout.splitlines()[-1]) | {"wall_s": time.perf_counter() - start}


def pagemoe(*words: object) -> Result:
    """Each command gets an empty cache folder, so that none starts with experts that an earlier one found hot."""
    with scratch() as cache:
        return run_json(sys.executable, "-m", "pagemoe", *words, "--json", environment={"XDG_CACHE_HOME": str(cache)})


@contextmanager
def scratch() -> Iterator[Path]:
    """A folder in weights/, because the system's temporary folder may be in RAM."""
    with tempfile.TemporaryDirectory(dir=Path(__file__).resolve().parents[1] / "weights") as folder:
        yield Path(folder)


@contextmanager
def free_ram_of(size: int, *, uncached: Iterable[Path]) -> Iterator[None]:
    """Hold all but `size` bytes of the available RAM, so that the page cache cannot hide the disk. Needs no swap."""
    if psutil.swap_memory().total:
        sys.exit("turn swap off first: the memory that this holds would be swapped out")
    for path in uncached:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    held: list[mmap.mmap] = []
    try:
        while (excess := psutil.virtual_memory().available - size) > 0:
            held.append(mmap.mmap(-1, min(excess + (1 << 20), 1 << 30), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))
            held[-1].madvise(mmap.MADV_HUGEPAGE)
            held[-1][:: mmap.PAGESIZE] = bytes(-(-len(held[-1]) // mmap.PAGESIZE))
        yield
    finally:
        for region in held:
            region.close()


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print("| " + " | ".join(header) + " |\n|" + "---|" * len(header), flush=True)
    for row in rows:
        print("| " + " | ".join(f"{v:.3g}" if isinstance(v, float) else str(v) for v in row) + " |", flush=True)


def run_cases(parser: argparse.ArgumentParser, *cases: Case, set_up: Case = lambda _: None) -> None:
    """Run the cases named on the command line, or all of them."""
    by_name = {case.__name__.replace("_", "-"): case for case in cases}
    parser.add_argument("--only", nargs="+", choices=by_name, default=list(by_name))
    options = parser.parse_args()
    print(f"{platform.machine()}, {os.cpu_count()} cores, {psutil.virtual_memory().total >> 30} GiB")
    set_up(options)
    for name in options.only:
        print(f"\n{name}: {by_name[name].__doc__}", flush=True)
        by_name[name](options)
