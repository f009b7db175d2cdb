"""What an expert server costs on loopback: the time added to a call, and a model's decode rate."""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import grpc
from common import GRANITE, QUESTION, Result, granite_folder, print_table, run_cases, run_json, scratch

from pagemoe.cli.options import spin_briefly


@contextmanager
def server(model: str, *words: str, environment: Mapping[str, str]) -> Iterator[str]:
    command = [sys.executable, "-m", "pagemoe", "serve-experts", model, "--port", "0", *words]
    with subprocess.Popen(command, env={**os.environ, **environment}, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            yield (process.stdout.readline() or sys.exit("the server did not start")).split()[-1]
        finally:
            process.terminate()


def times_ms(calls: list[Callable[[], object]], seconds: float) -> list[float]:
    """Medians. The calls take turns, so that a change in the machine's speed reaches them all."""
    times: list[list[float]] = [[] for _ in calls]
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or len(times[0]) < 6:
        for call, taken in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            taken.append(time.perf_counter() - start)
    return [1e3 * statistics.median(taken[1:]) for taken in times]


def echo(pipe: Connection) -> None:
    handler = grpc.method_handlers_generic_handler(
        "Echo", {"Echo": grpc.unary_unary_rpc_method_handler(lambda b, _: b)}
    )
    service = grpc.server(ThreadPoolExecutor(1), [handler])
    pipe.send(service.add_insecure_port("127.0.0.1:0"))
    service.start()
    pipe.recv()


@contextmanager
def bare_grpc() -> Iterator[Any]:
    """The floor: a call that another Python process answers with the bytes it was sent."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=echo, args=(theirs,), daemon=True)
    process.start()
    with grpc.insecure_channel(f"127.0.0.1:{ours.recv()}", [("grpc.enable_http_proxy", 0)]) as channel:
        yield channel.unary_unary("/Echo/Echo")
    ours.send(None)
    process.join()


def overhead(options: argparse.Namespace) -> None:
    """Milliseconds for one layer's experts, all resident, in this process and through a server."""
    spin_briefly()  # as the commands do
    import torch

    import pagemoe

    with server(options.model, "--layers", "0", environment={}) as address, bare_grpc() as bare, torch.no_grad():
        models = [pagemoe.build_paged(options.model, "cpu", trainable=None, remote=r) for r in ([], [address])]
        layers, top_k = [model.pager.layers[0] for model in models], models[0].pager.cache.planner.trunk.top_k
        rows = []
        for method, tokens in (("forward", 1), ("backward", 1), ("forward", 32), ("forward", 512)):
            hidden = torch.randn(tokens, layers[0].input_size, dtype=models[0].dtype)
            scores, index = torch.randn(tokens, layers[0].count).topk(top_k)
            inputs = hidden, index, scores.softmax(-1), *((hidden, False) if method == "backward" else ())
            calls = [partial(getattr(m.pager.dispatchers[0], method), m.pager.step, *inputs) for m in models]
            torch.testing.assert_close(calls[1](), calls[0](), rtol=0, atol=0)
            here, there, floor = times_ms([*calls, partial(bare, bytes(hidden.nbytes))], options.seconds)
            rows.append((method, tokens, here, there, there - here, floor))
    print_table(("Call", "Tokens", "Local", "Remote", "Added", "Bare gRPC echo"), rows)


def decode(options: argparse.Namespace) -> None:
    """`generate`, with the experts in its own RAM, on a server, and mostly on its disk."""
    folder = str(granite_folder()) if options.model == GRANITE else options.model  # an empty cache hides the hub's
    with scratch() as cache:
        environment = {"XDG_CACHE_HOME": str(cache)}

        def generate(*words: str) -> Result:
            command = sys.executable, "-m", "pagemoe", "generate", folder, "--prompt", QUESTION, "--json"
            settings = "--temperature", 0, "--max-new-tokens", options.tokens, "--device", "cpu"
            return run_json(*command, *settings, *words, environment=environment)

        results = {"Local, all resident": generate()}
        with server(folder, environment=environment) as address:
            results["Loopback server"] = generate("--remote", address)
        results["Local, 6 resident"] = generate("--resident", "6")
    if len({tuple(result["token_ids"]) for result in results.values()}) > 1:
        sys.exit("the runs gave different tokens")
    rows = [(name, r["decode_tok_s"], r["prefill_tok_s"], r["peak_rss_mib"]) for name, r in results.items()]
    print_table(("Experts", "Decode tok/s", "Prefill tok/s", "Client's peak RSS, MiB"), rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--tokens", type=int, default=48, help="to generate")
    parser.add_argument("--seconds", type=float, default=2.0, help="for each row of the overhead table")
    run_cases(parser, decode, overhead)
