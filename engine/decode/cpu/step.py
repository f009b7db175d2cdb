"""One token for each of some sequences, through a program, with Python only where compiled code cannot go on."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pagemoe.decode.blocks import Chain, Decoder, Mixer, following_routers, walk
from pagemoe.decode.cpu.lowering import ExpertsSite, Lowering, StockSite
from pagemoe.decode.cpu.paging import Paging
from pagemoe.decode.state import Bindings, Keeps, Sequences
from pagemoe.decode.stock import call_stock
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
        self._dtype, self._mix = dtype, mix
        self.mixers = [block for block in walk(blocks) if isinstance(block, Mixer)]
        self._lowering = lowering = Lowering(dtype, memory_dtype, self.mixers)
        lowering.runs_experts = mix is None
        lowering.following = following_routers(blocks)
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
        self._paging = Paging(self._experts) if mix is None and self._experts else None
        self.bindings = Bindings([Keeps.of(m, dtype, memory_dtype, torch.device("cpu")) for m in self.mixers])
        self._frames = Frames(program, 0)

    def output_of(self, block: Any) -> Tensor:
        """In the last run, for a check."""
        return torch.from_numpy(self._frames.view(self._lowering.outputs[block]))

    def bind(self, batch: Sequence[Sequences], spare: int) -> None:
        """Make room in each cache for the next `run`. It raises `Unfit` without changing what any cache holds."""
        rows = sum(len(sequences.positions) for sequences in batch)
        if self._frames.rows != rows:
            self._frames = Frames(self.program, rows)
            self._choices = [self._frames.view(site.choices) for _, site in self._experts]
        self._frames.view(self._lowering.states)[:] = self.bindings.table(batch, spare)

    def run(self, x: Tensor, batch: Sequence[Sequences], context: StepContext, threads: int, guessing: bool) -> Tensor:
        """The output for `x`, which is `[rows, width]` in fp32. Hold the expert cache."""
        frames, sites = self._frames, self._lowering.sites
        frames.view(self._input)[:] = x.numpy()
        self._set_angles([position for sequences in batch for position in sequences.positions])
        start, noted = self._paging.run(frames, threads, guessing) if self._paging else 0, 0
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
        self.bindings.advance(batch)
        output = torch.from_numpy(frames.view(self._output).copy())
        return output if output.dtype == torch.float32 else output.view(self._dtype)

    def _set_angles(self, positions: list[int]) -> None:
        """One position at a time, since a rotary embedding may follow the longest that it is given."""
        for (angles, pairs), place in self._lowering.angles.items():
            for row, position in zip(self._frames.view(place), positions, strict=True):
                cos, sin = angles.cos_and_sin(torch.tensor([[position]], device="cpu"))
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
            given = x.to(self._dtype, copy=True)[None, None], cache, torch.tensor([[position]], device="cpu")
            y.copy_(call_stock(site.block.module, site.block.angles, *given).view(-1))
