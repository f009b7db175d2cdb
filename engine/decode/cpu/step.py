"""One token for each of some sequences, through a program, with Python only at a miss or a stock block."""

import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pagemoe.checkpoint import internals
from pagemoe.decode.blocks import Chain, Decoder, Mixer, Stock, routers_in, walk
from pagemoe.decode.cpu.lowering import ExpertsSite, Lowering, StockSite
from pagemoe.decode.cpu.state import KeyValues, Recurrent, Sequences, Unfit, state_for
from pagemoe.experts.executors.token import Token
from pagemoe.experts.layer import TokenDispatcher
from pagemoe.experts.step import StepContext
from pagemoe.kernels.cpu.blocks import pointwise
from pagemoe.kernels.cpu.blocks.program import NAMES, Frames

Mix = Callable[[np.ndarray, np.ndarray], np.ndarray]  # inputs and choices to `[rows, top_k, width]`


class Step:
    """`blocks` is a decoder's layers and head, or for a check some of them. A check's `mix` replaces the experts."""

    def __init__(
        self, decoder: Decoder, blocks: Chain, dtype: torch.dtype, memory_dtype: torch.dtype, mix: Mix | None = None
    ) -> None:
        self._dtype, self._memory_dtype, self._mix = dtype, memory_dtype, mix
        self.mixers = [block for block in walk(blocks) if isinstance(block, Mixer)]
        self._lowering = lowering = Lowering(dtype, memory_dtype, self.mixers)
        lowering.runs_experts = mix is None
        routers = pairwise(routers_in(blocks))
        lowering.following = {a: (norms, b) for (_, a), (norms, b) in routers if a.paged.local.next is b.paged.local}
        self.program = program = lowering.program
        self._input = x = program.kept(decoder.width)
        for number, block in enumerate(blocks, 1):
            self._output = y = lowering.chain((block,), x)
            if number < len(blocks) and mix is None:
                program.call(pointwise.copy, x, y)
                program.reuse_scratch()
            else:
                x = y
        if blocks[-1] is decoder.head[-1]:
            self._output = program.scratch(y.size, NAMES[dtype])
            program.call(
                pointwise.finish_logits, self._output, y, divisor=decoder.logits_divisor, cap=decoder.logits_cap
            )
        program.finish()
        self._experts = [(n, site) for n, site in lowering.sites.items() if isinstance(site, ExpertsSite)]
        self._states: weakref.WeakKeyDictionary[Any, list[KeyValues | Recurrent]] = weakref.WeakKeyDictionary()
        self._frames = Frames(program, 0)

    def release(self, cache: Any) -> None:
        self._states.pop(cache, None)

    def output_of(self, block: Any) -> Tensor:
        """In the last run, for a check."""
        return torch.from_numpy(self._frames.view(self._lowering.outputs[block]))

    def bind(self, batch: Sequence[Sequences], spare: int) -> None:
        """Make room in each cache for the next `run`. It raises `Unfit` without changing what any cache holds."""
        rows = sum(len(sequences.positions) for sequences in batch)
        if self._frames.rows != rows:
            self._frames = Frames(self.program, rows)
            self._choices = [self._frames.view(site.choices) for _, site in self._experts]
        table, row = self._frames.view(self._lowering.states), 0
        for cache, _, padding in batch if self.mixers else ():
            if cache not in self._states:
                self._states[cache] = [state_for(mixer, self._dtype, self._memory_dtype) for mixer in self.mixers]
            if len(layers := cache.layers) <= self.mixers[-1].index:
                raise Unfit(self.mixers[-1])
            fields = [state.fields(layers[state.mixer.index], padding, spare) for state in self._states[cache]]
            table[row : row + len(padding)] = np.array(fields).swapaxes(0, 1).reshape(len(padding), -1)
            row += len(padding)

    def run(self, x: Tensor, batch: Sequence[Sequences], context: StepContext, threads: int, guessing: bool) -> Tensor:
        """The output for `x`, which is `[rows, width]` in fp32. Hold the expert cache."""
        frames, sites = self._frames, self._lowering.sites
        frames.view(self._input)[:] = x.numpy()
        self._set_angles([position for sequences in batch for position in sequences.positions])
        start = noted = 0
        while True:
            stop = frames.run(threads, start, guessing=guessing)
            while noted < len(self._experts) and self._experts[noted][0] <= stop:
                if self._experts[noted][0] < stop:
                    self._experts[noted][1].block.paged.local.note_hits(context, self._choices[noted])
                noted += 1
            if stop == len(self.program):
                break
            if isinstance(site := sites[stop], ExpertsSite):
                self._run_experts(site, context, threads, guessing)
                start = site.resume
            else:
                self._run_stock(site, batch)
                start = stop + 1
        for cache, _, _ in batch if self.mixers else ():
            for state in self._states[cache]:
                state.advance(cache.layers[state.mixer.index])
        output = torch.from_numpy(frames.view(self._output).copy())
        return output if output.dtype == torch.float32 else output.view(self._dtype)

    def _set_angles(self, positions: list[int]) -> None:
        """One position at a time, since a rotary embedding may follow the longest that it is given."""
        for (angles, pairs), place in self._lowering.angles.items():
            for row, position in zip(self._frames.view(place), positions, strict=True):
                found = angles(torch.tensor([[position]], device="cpu"), torch.float32)
                cos, sin = (found.real, found.imag) if isinstance(found, Tensor) else found
                row[:pairs], row[pairs:] = cos.numpy()[0, 0, :pairs], sin.numpy()[0, 0, :pairs]

    def _run_experts(self, site: ExpertsSite, context: StepContext, threads: int, guessing: bool) -> None:
        view, paged = self._frames.view, site.block.paged
        if self._mix is not None:
            rows = self._mix(view(site.x), view(site.choices))
        else:
            guesses = view(site.guesses).tolist() if guessing and site.guesses else [()] * self._frames.rows
            tokens = list(map(Token, view(site.x), view(site.choices).tolist(), guesses))
            assert isinstance(paged.dispatcher, TokenDispatcher)
            rows = paged.dispatcher.decode(context, tokens, threads)
            paged.local.publish(tokens)
        view(site.rows)[:] = rows.reshape(len(rows), -1)

    def _run_stock(self, site: StockSite, batch: Sequence[Sequences]) -> None:
        """One sequence at a time, so that each gets the bits that it gets alone."""
        rows = (torch.from_numpy(self._frames.view(place)) for place in (site.x, site.y))
        owners = ((cache, position) for cache, positions, _ in batch for position in positions)
        for x, y, (cache, position) in zip(*rows, owners, strict=True):
            y.copy_(_call(site.block, x.to(self._dtype, copy=True)[None, None], cache, position).view(-1))


def _call(block: Stock, x: Tensor, cache: Any, position: int) -> Tensor:
    assert block.module is not None
    names, positions = _parameters(type(block.module).forward), torch.tensor([[position]], device="cpu")
    offered: dict[str, Any] = {
        "attention_mask": None,
        "position_ids": positions,
        "use_cache": True,
        "shared_kv_states": {},
    }
    offered[internals.cache_argument(names)] = cache
    if "position_embeddings" in names:
        offered["position_embeddings"] = block.angles and block.angles(positions, x.dtype)
    output = block.module(x, **{name: value for name, value in offered.items() if name in names})
    return (output[0] if isinstance(output, tuple) else output).contiguous()


@functools.cache
def _parameters(forward: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)
