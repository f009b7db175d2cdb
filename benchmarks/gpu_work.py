"""The pieces of work that gpu.py times, on pagemoe and on its peers."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

import pagemoe
from pagemoe.decode.graphs.lowering import Lowering
from pagemoe.experts.module import pagers_of

PROMPT_TOKENS = 16


@dataclass(frozen=True)
class Rate:
    """Bytes are for each token. The link's count only the expert weights that were then used, and no wrong guess."""

    tok_s: float
    link_bytes: float = 0.0
    disk_bytes: float = 0.0


class Meter:
    """Measures from when it is made."""

    def __init__(self, model: Any) -> None:
        self._pagers = pagers_of(model)
        self._start = self._now()

    def rate(self, tokens: int) -> Rate:
        seconds, link, disk = (self._now() - self._start).tolist()
        return Rate(tokens / seconds, link / tokens, disk / tokens)

    def _now(self) -> np.ndarray:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        stats = [(pager.stats(), pager.cache.weights.slot_bytes) for pager in self._pagers]
        link = sum(s.misses * size for s, size in stats)
        return np.array([time.perf_counter(), link, sum(s.bytes_read for s, _ in stats)])


def link_speed(device: str, size: int) -> float:
    """Bytes a second from pinned memory to the device, at best."""
    source = torch.ones(size, dtype=torch.uint8, pin_memory=device == "cuda")
    target, speeds = torch.empty_like(source, device=device), []
    for _ in range(4):
        meter = Meter(torch.nn.Module())
        target.copy_(source, non_blocking=True)
        speeds.append(meter.rate(size).tok_s)
    return max(speeds)


def stock(folder: Path, device: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(folder, device_map=device)


def offloaded(folder: Path, device: str) -> Any:
    """accelerate, with the experts in RAM."""
    from accelerate import cpu_offload

    model = stock(folder, device)
    for name, module in list(model.named_modules()):
        if name.endswith(".experts"):
            cpu_offload(module, torch.device(device))
    return model


def random_ids(model: Any, *shape: int) -> Tensor:
    return torch.randint(model.config.vocab_size, shape, generator=torch.Generator().manual_seed(0)).to(model.device)


class _Clock:
    """transformers' streamer protocol. It is told of the prompt, and then of each new token."""

    def __init__(self, model: Any, untimed: int, before_step: Callable[[int], object]) -> None:
        self._model, self._untimed, self._before_step, self._steps = model, untimed, before_step, -1

    def put(self, _: Tensor) -> None:
        if self._steps >= 0:
            self._before_step(self._steps)
        if self._steps == self._untimed:
            self._meter = Meter(self._model)
        self._steps += 1

    def end(self) -> None:
        self.rate = self._meter.rate(self._steps - 1 - self._untimed)


def decode(model: Any, steps: int, before_step: Callable[[int], object] = lambda _: None, **options: Any) -> Rate:
    """Through `generate`. The first quarter of the steps warm up."""
    clock, prompt = _Clock(model, steps // 4, before_step), random_ids(model, 1, PROMPT_TOKENS)
    lengths = {"min_new_tokens": steps + 1, "max_new_tokens": steps + 1}
    torch.manual_seed(0)
    model.generate(prompt, attention_mask=torch.ones_like(prompt), streamer=clock, pad_token_id=0, **lengths, **options)
    return clock.rate


@contextmanager
def routed_as(routes: np.ndarray, model: Any) -> Iterator[Callable[[int], object]]:
    """Yields what makes a step of the graphs choose the experts of one token of `[token, layer, k]`.

    Random weights route unlike real ones. The bias reaches the guesses too, which makes them always right.
    """
    experts, top_k = model.pager.layers[0].count, routes.shape[2]
    biases = torch.zeros(*routes.shape[:2], experts).scatter_(
        2, torch.from_numpy(routes).long(), (20 + 4 * torch.arange(top_k, 0.0, -1)).expand(routes.shape)
    )
    biases, own = biases.to(model.device), Lowering.scores
    bias = torch.zeros_like(biases[0])

    def scores(lowering: Lowering, block: Any, x: Any) -> Any:
        lowering.program.call(lambda y: y.add_(bias[block.paged.local.index]), logits := own(lowering, block, x))
        return logits

    model.graph_decoding.decoder_of(model)  # its check of each block comes first
    with mock.patch.object(Lowering, "scores", scores):
        model.graph_decoding.prepare(model)  # while there is no bias, since it checks itself against the modules
        yield lambda step: bias.copy_(biases[step % len(biases)])


def best_of(model: Any, tokens: int, work: Callable[[], object], repeats: int = 2) -> Rate:
    """After one run that compiles, and fills the host's memory."""
    work()
    rates = []
    for _ in range(repeats):
        meter = Meter(model)
        work()
        rates.append(meter.rate(tokens))
    return max(rates, key=lambda rate: rate.tok_s)


@torch.no_grad()
def prefill(model: Any, tokens: int) -> Rate:
    ids = random_ids(model, 1, tokens)
    return best_of(model, tokens, lambda: model(ids, logits_to_keep=1))


def train(model: Any, micro_batches: int, sequences: int, length: int, optimizer: str) -> Rate:
    batches = [{"input_ids": ids, "labels": ids} for ids in random_ids(model, micro_batches, sequences, length)]
    trainer = pagemoe.Trainer(model.train(), pagemoe.TrainConfig(optimizer=optimizer, grad_accum=micro_batches))
    return best_of(model, micro_batches * sequences * length, lambda: trainer.train_step(batches), repeats=1)


def train_stock(model: Any, sequences: int, length: int) -> Rate:
    model.train().gradient_checkpointing_enable()
    optimizer, ids = torch.optim.Adafactor(model.parameters(), lr=1e-4), random_ids(model, sequences, length)

    def step() -> None:
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return best_of(model, sequences * length, step, repeats=1)
