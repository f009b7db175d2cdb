"""Decoding, prefill and training on a GPU, beside transformers and accelerate and against the link and the disk.

It needs an 80 GB card, 64 GiB of RAM and 55 GB of disk. `--tiny` runs the same steps on small models on the CPU,
with the tests' fake GPU for decoding. That checks the script, and its figures mean nothing.
"""

import argparse
import gc
import importlib
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import gpu_work as work
import numpy as np
import shapes
import torch
from common import QUESTION, granite_folder, pagemoe, print_table, run_cases, scratch
from gpu_work import Rate

from pagemoe.checkpoint.presets import PRESET_CONFIGS
from pagemoe.decode.estimate import measure_disk
from pagemoe.decode.paths import path_of
from pagemoe.loader.build import ModelLoader

_SHRUNK = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "num_experts_per_tok": 2}
_SHRUNK |= {"vocab_size": 260, "num_hidden_layers": 2, "intermediate_size": 32}
_QWEN = {"num_experts": 8, "head_dim": 16, "moe_intermediate_size": 32}
_DELTA = {"layer_types": ["linear_attention", "full_attention"], "shared_expert_intermediate_size": 32}
_DELTA |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_MODELS = {  # the config, and what `--tiny` changes in it
    "granite": (PRESET_CONFIGS["granite-1b"], {"num_local_experts": 8}),
    "qwen": (PRESET_CONFIGS["qwen3-30b"] | {"num_hidden_layers": 12}, _QWEN),
    "qwen3.5-35b": (shapes.config_of("qwen3.5-35b", 40), _QWEN | _DELTA | {"head_dim": 256}),
    "gpt-oss-20b": (shapes.config_of("gpt-oss-20b", 24), {"num_local_experts": 8, "head_dim": 16}),
}
_FOUR_BIT = ("qwen3.5-35b", "gpt-oss-20b")
_NEEDED = {"decode": ("granite",), "prefill": ("qwen",), "training": ("qwen",), "int4": _FOUR_BIT}


@dataclass
class Bench:
    folder: Path
    tiny: bool
    routes: Path | None
    link: float = 0.0  # bytes a second
    disk: float = 0.0

    @property
    def device(self) -> str:
        return "cpu" if self.tiny else "cuda"

    def size(self, full: int, tiny: int) -> int:
        return tiny if self.tiny else full

    def set_up(self, cases: list[str]) -> None:
        """Writes the checkpoints and records the trace, all at once, then measures the ceilings."""
        names = sorted({name for case in cases for name in _NEEDED[case]})
        with ThreadPoolExecutor() as pool:
            jobs = [pool.submit(self._create, name) for name in names]
            if "decode" in cases and self.routes is None:
                self.routes = self.folder / "routes.npy"
                source = jobs[names.index("granite")].result() if self.tiny else granite_folder()
                flags = "--max-new-tokens", self.size(257, 5), "--temperature", 0, "--record-routes", self.routes
                pagemoe("generate", source, "--prompt", QUESTION, *flags)
            for job in jobs:
                job.result()
        pager = ModelLoader(self.folder / names[0], "cpu", resident=16).pager
        self.link, self.disk = work.link_speed(self.device, self.size(1 << 30, 1 << 20)), measure_disk(pager)
        pager.close()
        name = "no GPU" if self.tiny else torch.cuda.get_device_name()
        print(f"{name}; link {self.link / 1e9:.1f} GB/s; disk {self.disk / 1e9:.2f} GB/s")

    def paged(self, name: str, *, decoding: bool = False, host_share: float | None = None, **options: Any) -> Any:
        """`host_share` is the part of the experts that host memory has room for."""
        loader = ModelLoader(self.folder / name, self.device, workdir=self.folder, **options)
        frames = None if host_share is None else int(host_share * loader.pager.cache.experts)
        if self.tiny and decoding:
            sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
            gpu = importlib.import_module("fake_gpu").FakeGpu()
            return importlib.import_module("graph_support").build_on(gpu, self.folder / name, frames=frames, **options)
        if frames is not None:
            planner = loader.pager.cache.planner
            others = sum(row.host for row in planner.plan.rows if row.label != "experts")
            planner.budget = replace(
                planner.budget, host_memory=others + frames * loader.pager.cache.weights.slot_bytes
            )
        return loader.build()

    def row(self, label: str, rate: Rate | None, limit: float | None = None, target: float | None = None) -> list[Any]:
        """`limit` is in tokens a second."""
        if rate is None:
            return [label, "failed", *[""] * 5]
        moved = [rate.link_bytes / 1e6, rate.disk_bytes / 1e6, rate.tok_s * rate.link_bytes / self.link]
        shown = moved if rate.link_bytes or rate.disk_bytes else [""] * 3
        return [label, f"{rate.tok_s:,.1f}", *shown, rate.tok_s / limit if limit else "", target or ""]

    def _create(self, name: str) -> Path:
        config, smaller = _MODELS[name]
        config = config | (_SHRUNK | smaller if self.tiny else {})
        shapes.write_checkpoint(config, self.folder / name, four_bit=name in _FOUR_BIT)
        return self.folder / name


def measure(load: Callable[[], Any], run: Callable[[Any], Rate]) -> Rate | None:
    """One failure, such as a peer that does not fit, costs only its row."""
    model: Any = None
    try:
        return run(model := load())
    except Exception as error:
        print(f"failed: {error!r:.500}", flush=True)
        return None
    finally:
        if hasattr(model, "pager"):
            model.pager.close()
        del model
        gc.collect()
        torch.cuda.empty_cache()


def show(*rows: list[Any]) -> None:
    print_table(["Work", "tok/s", "Link MB/token", "Disk MB/token", "Of the link", "Of its limit", "Target"], rows)


def in_graphs(model: Any, rate: Rate) -> Rate:
    if (path := path_of(model)).name == "modules":
        raise RuntimeError(f"decoding ran {path.words}")
    return rate


def decode(options: argparse.Namespace) -> None:
    """Granite's shape, replaying a real trace. The limits are the link, compiled transformers and the disk"""
    bench: Bench = options.bench
    assert bench.routes is not None
    folder, routes, steps = bench.folder / "granite", np.load(bench.routes), bench.size(256, 4)

    def replay(model: Any) -> Rate:
        with work.routed_as(routes, model) as before_step:
            return in_graphs(model, work.decode(model, steps, before_step))

    def ours(resident: str, host_share: float | None = None) -> Rate | None:
        given: dict[str, Any] = {"resident": resident, "host_share": host_share, "max_context": 512}
        return measure(lambda: bench.paged("granite", decoding=True, **given), replay)

    host, whole, disk = ours("25%"), ours("100%"), ours("25%", 0.25)
    compiled = measure(
        lambda: work.stock(folder, bench.device), lambda m: work.decode(m, steps, cache_implementation="static")
    )
    accelerate = measure(lambda: work.offloaded(folder, bench.device), lambda m: work.decode(m, bench.size(8, 4)))
    show(
        bench.row("25% resident, the rest in RAM", host, host and bench.link / max(1, host.link_bytes), 0.75),
        bench.row("100% resident", whole, compiled and compiled.tok_s, 0.95),
        bench.row("25% resident, 25% in RAM", disk, disk and bench.disk / max(1, disk.disk_bytes), 0.8),
        bench.row("transformers, resident, compiled", compiled),
        bench.row("accelerate, experts in RAM", accelerate),
    )


def prefill(options: argparse.Namespace) -> None:
    """12 layers of Qwen3-30B-A3B's shape, 8,192 tokens. The limit is the slower of the link and transformers"""
    bench: Bench = options.bench
    tokens = bench.size(8192, 64)
    ours = measure(lambda: bench.paged("qwen", resident="25%", max_context=tokens), lambda m: work.prefill(m, tokens))
    peer = measure(lambda: work.stock(bench.folder / "qwen", bench.device), lambda m: work.prefill(m, tokens))
    limit = min(peer.tok_s, bench.link / max(1, ours.link_bytes)) if ours and peer else None
    show(bench.row("25% resident", ours, limit, 0.8), bench.row("transformers, resident", peer))


def training(options: argparse.Namespace) -> None:
    """every weight of that model with Adafactor, 32,768 tokens a step. The limit is transformers, on 16,384"""
    bench: Bench = options.bench
    length = bench.size(2048, 16)
    budget: dict[str, Any] = {"resident": "25%"} if bench.tiny else {"device_memory": "24GiB"}
    ours = measure(lambda: bench.paged("qwen", **budget), lambda m: work.train(m, 4, 4, length, "adafactor"))
    peer = measure(lambda: work.stock(bench.folder / "qwen", bench.device), lambda m: work.train_stock(m, 8, length))
    show(bench.row("24 GiB on the device", ours, peer and peer.tok_s, 0.6), bench.row("transformers, resident", peer))


def int4(options: argparse.Namespace) -> None:
    """whole 4-bit models with 11 GiB on the device. The limit is the slower of the link and all resident"""
    bench: Bench = options.bench
    budget: dict[str, Any] = {"resident": "50%"} if bench.tiny else {"device_memory": "11GiB"}

    def sample(model: Any) -> Rate:
        return in_graphs(model, work.decode(model, bench.size(128, 4), do_sample=True, top_k=0))

    rows = []
    for name in _FOUR_BIT:
        paged, whole = (
            measure(partial(bench.paged, name, decoding=True, max_context=512, **given), sample)
            for given in (budget, {"resident": "100%"})
        )
        limit = min(whole.tok_s, bench.link / max(1, paged.link_bytes)) if paged and whole else None
        rows += [bench.row(f"{name}, 11 GiB", paged, limit, 0.6), bench.row(f"{name}, all resident", whole)]
    show(*rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="check the script without a GPU")
    parser.add_argument("--routes", type=Path, help="Granite's `generate --record-routes`; by default it is recorded")
    with scratch() as place:

        def set_up(options: argparse.Namespace) -> None:
            if not options.tiny and not torch.cuda.is_available():
                sys.exit("this needs a GPU; --tiny checks the script without one")
            options.bench = Bench(place, options.tiny, options.routes)
            options.bench.set_up(options.only)

        run_cases(parser, decode, prefill, training, int4, set_up=set_up)
