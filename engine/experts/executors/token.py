"""The executor of single tokens on the CPU: all experts that have arrived in one call, while the misses load."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pagemoe.experts.driver import Arrival
from pagemoe.experts.executors.slot_layout import SlotLayout
from pagemoe.experts.maths import ExpertMaths
from pagemoe.experts.routing import Routing
from pagemoe.kernels.matrix import KINDS, cpu_kernels
from pagemoe.pager.layout import PageLayout

if TYPE_CHECKING:  # it imports Numba
    from pagemoe.kernels.cpu.blocks.program import Frames


class Token(NamedTuple):
    x: np.ndarray  # the experts' input, contiguous fp32
    experts: list[int]  # distinct
    guess: Sequence[int] = ()  # of the next layer's


class TokenKernel:
    """One expert as a program, with addresses counted from the start of its slots."""

    def __init__(self, maths: ExpertMaths, layouts: Sequence[PageLayout], dtype: torch.dtype) -> None:
        """`layouts` is that of the weights, then that of any adapters."""
        self.layouts, self.dtype, self.usable = layouts, dtype, False
        self._slots = SlotLayout(maths, layouts)
        projections, activation = self._slots.projections, self._slots.activation
        first, last = projections[0], projections[-1]
        if activation is None or dtype not in KINDS or not cpu_kernels():
            return
        from pagemoe.kernels.cpu.blocks import linear, machine
        from pagemoe.kernels.cpu.blocks.program import Place, Program

        if all(linear.can_multiply(p.matrix) and (p.bias is None or p.bias.dtype in KINDS) for p in projections):
            self.usable, self.output_size, self.program = True, last.outputs, Program(dtype)
            inner = linear.project_all(self.program, [first], Place(machine.SOURCE, 0, first.inputs))
            # So many instructions need only so many of the first bytes of the weights' page.
            self.head_instructions, self.head_bytes = len(self.program), _end_of(layouts[0], maths.projections[0])
            linear.mlp(self.program, inner, activation, last, Place(machine.TARGET, 0, last.outputs))
            self._frames: Frames | None = None

    def run(self, choices: Sequence[tuple[Arrival, int, int]], threads: int) -> None:
        """Each is an expert, and the addresses of an input and an output. Those of one expert should be neighbours."""
        from pagemoe.kernels.cpu.blocks import machine, program

        if self._frames is None:
            self.program.finish()
        if self._frames is None or self._frames.rows < len(choices):
            self._frames = program.Frames(self.program, len(choices))
        bases = [(arrival.address, self._slots.adapters_of(arrival), x, y) for arrival, x, y in choices]
        self._frames.bases[: len(bases), machine.WEIGHTS :] = bases
        self._frames.run(threads, rows=len(bases))


def _end_of(layout: PageLayout, projection: str) -> int:
    return max(layout.offsets[name] + spec.nbytes for name, spec in layout.specs.items() if name.startswith(projection))


class _Pass:
    """Each output row depends only on its token and its expert's bytes."""

    def __init__(self, kernel: TokenKernel, tokens: Sequence[Token], threads: int) -> None:
        self._kernel, self._tokens, self._threads = kernel, tokens, threads
        self._rows = np.empty((len(tokens), len(tokens[0].experts), kernel.output_size), np.float32)
        self._ends: dict[int, list[tuple[int, int]]] = {}  # by expert, the addresses of its inputs and outputs
        output = self._rows.ctypes.data
        for token in tokens:
            x = token.x.ctypes.data
            for expert in token.experts:
                self._ends.setdefault(expert, []).append((x, output))
                output += 4 * kernel.output_size
        self.experts: Sequence[int] = list(self._ends)

    def divide(self, experts: list[int], slots: int) -> None:
        return None

    def add_wave(self, wave: Sequence[Arrival]) -> None:
        self._kernel.run([(arrival, *ends) for arrival in wave for ends in self._ends[arrival.expert]], self._threads)


class TokenExecutor(_Pass):
    def finish(self) -> np.ndarray:
        return self._rows


class LoneToken(_Pass):
    """A forward pass of one token, through the same kernel."""

    def __init__(self, kernel: TokenKernel, routing: Routing, hidden: Tensor, weights: Tensor) -> None:
        token = Token(hidden[0].detach().float().contiguous().numpy(), routing.choices())
        super().__init__(kernel, [token], cpu_kernels().use_threads(torch.get_num_threads()))
        self._routing, self._weights = routing, weights

    def finish(self) -> Tensor:
        return self._routing.combine(torch.from_numpy(self._rows[0]), self._weights)
