"""Turning blocks into a program for the CPU."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pagemoe.decode import blocks
from pagemoe.decode.blocks import Angles, Block, Chain, Experts, Norm, Pairing, Router, Stock
from pagemoe.decode.route_predictor import guessed
from pagemoe.decode.state import STATE_FIELDS
from pagemoe.experts.layer import TokenDispatcher
from pagemoe.kernels.cpu.blocks import attention, linear, machine, pointwise, recurrent, routing
from pagemoe.kernels.cpu.blocks.program import NAMES, Place, Program
from pagemoe.kernels.projection import Projection


@dataclass(frozen=True)
class ExpertsSite:
    """Where the program leaves off at a miss, and what Python then reads and writes."""

    block: Experts
    x: Place
    choices: Place
    guesses: Place | None
    rows: Place
    resume: int


@dataclass(frozen=True)
class StockSite:
    block: Stock
    x: Place
    y: Place


def accepts(block: Block) -> bool:
    """Whether the CPU has a fast form of this block, those inside it aside."""
    if isinstance(block, Experts):
        # The kernel would go round an exchange between ranks.
        return isinstance(block.paged.dispatcher, TokenDispatcher) and block.paged.local.token_kernel() is not None
    members = [m for value in vars(block).values() for m in (value if isinstance(value, tuple) else (value,))]
    if isinstance(block, blocks.LatentAttention):  # it takes `expand` a head at a time
        matrix = block.expand.matrix
        if any(len(tensor) != len(matrix.data) for tensor in matrix.tensors):
            return False
    inner = all(accepts(member) for member in members if isinstance(member, blocks.Linear))
    return inner and all(linear.can_multiply(member.matrix) for member in members if isinstance(member, Projection))


class Lowering:
    """A program in the writing, and the places at which Python meets it. No block overwrites another's output."""

    def __init__(self, dtype: torch.dtype, memory_dtype: torch.dtype, mixers: Sequence[blocks.Mixer]) -> None:
        self.program, self._dtype, self._memory_dtype = Program(dtype), NAMES[dtype], NAMES[memory_dtype]
        self.states = self.program.kept(len(mixers) * STATE_FIELDS, "i64")
        self._state_of = dict(zip(mixers, self.states.split([STATE_FIELDS] * len(mixers)), strict=True))
        self.angles: dict[tuple[Angles, int], Place] = {}  # by their number of pairs too
        self.sites: dict[int, ExpertsSite | StockSite] = {}  # by instruction
        self.outputs: dict[Block, Place] = {}
        self.following: dict[Experts, tuple[Chain, Experts]] = {}  # the next experts, and the norms before their router
        self.runs_experts = True  # else it leaves at every layer's
        self._stream: Place | None = None  # the residual stream, where the present branch left it

    def chain(self, chain: Chain, x: Place) -> Place:
        for block in chain:
            self.outputs[block] = x = self._block(block, x)
        return x

    def _block(self, block: Block, x: Place) -> Place:
        match block:
            case blocks.Layer():
                return self.chain(block.blocks, x)
            case blocks.Residual():
                self._stream = x
                return self._apply(pointwise.add, x, self.chain(block.branch, x), factor=block.factor)
            case blocks.Sum():
                total, *rest = (self.chain(branch, x) for branch in block.branches)
                for other in rest:
                    total = self._apply(pointwise.add, total, other)
                return total
            case blocks.Scale():
                return self._apply(pointwise.multiply, x, block.weight, factor=block.factor)
            case blocks.Linear():
                return self._project(x, block.projection)
            case blocks.Norm():
                return self._norm(block, x)
            case blocks.Attention():
                return self._attention(block, x)
            case blocks.LatentAttention():
                return self._latent_attention(block, x)
            case blocks.DeltaNet():
                return self._delta_net(block, x)
            case blocks.Mamba2():
                return self._mamba2(block, x)
            case blocks.ShortConvolution():
                return self._short_convolution(block, x)
            case blocks.Mlp():
                return self._mlp(block, x)
            case blocks.Experts():
                return self._experts(block, x)
        assert isinstance(block, Stock)
        y = self.program.scratch(x.size)
        self.sites[self.program.add(machine.LEAVE)] = StockSite(block, x, y)
        return y

    def _apply(self, kernel: Callable[..., None], x: Place, *others: Place | Tensor | None, **constants: Any) -> Place:
        y = self.program.scratch(x.size)
        self.program.call(kernel, y, x, *others, **constants)
        return y

    def _project(self, x: Place, *projections: Projection) -> Place:
        return linear.project_all(self.program, projections, x)

    def _norm(self, norm: Norm | None, x: Place) -> Place:
        if norm is None:
            return x
        gains = norm.size if norm.gain is None else len(norm.gain)
        assert x.size % gains == gains % norm.size == 0, "a block's sizes do not agree"
        numbers = {"size": norm.size, "epsilon": norm.epsilon, "offset": norm.offset}
        return self._apply(pointwise.rms_norm, x, norm.gain, tasks=x.size // norm.size, **numbers)

    def _gather(self, x: Place, order: Tensor) -> Place:
        """`x[order]`, copied in the longest runs that all are whole."""
        breaks = (order[1:] != order[:-1] + 1).nonzero()[:, 0] + 1
        run, y = math.gcd(len(order), *breaks.tolist()), self.program.scratch(len(order))
        self.program.call(pointwise.gather, y, x, order[::run].contiguous(), run=run)
        return y

    def _rotate(self, rotary: blocks.Rotary, y: Place, x: Place, heads: int, start: int = 0) -> None:
        if (key := (rotary.angles, rotary.pairs)) not in self.angles:
            self.angles[key] = self.program.kept(2 * rotary.pairs)
        halves = {"from_halves": rotary.pairing == Pairing.HALVES, "to_halves": rotary.pairing != Pairing.ADJACENT}
        self.program.call(
            pointwise.rotate, y, x, self.angles[key], tasks=heads, start=start, size=x.size // heads, **halves
        )

    def _attention(self, block: blocks.Attention, x: Place) -> Place:
        projections = [p for p in (block.query, block.key, block.value) if p]
        queries, keys, *rest = self._project(x, *projections).split([p.outputs for p in projections])
        gates, values = None, rest[0] if rest else keys
        if block.gated:
            order = torch.arange(queries.size, device="cpu").view(block.heads, 2, -1).transpose(0, 1).flatten()
            queries, gates = self._gather(queries, order).split([queries.size // 2] * 2)
        parts = [
            self._norm(*pair)
            for pair in ((block.query_norm, queries), (block.key_norm, keys), (block.value_norm, values))
        ]
        queries, keys, values = (
            (self._apply(pointwise.copy, p, limit=block.clip) for p in parts) if block.clip else parts
        )
        if block.rotary:
            turned = [self._apply(pointwise.copy, part) for part in (queries, keys)]
            for y, part in zip(turned, (queries, keys), strict=True):
                self._rotate(block.rotary, y, part, part.size // block.key_size)
            queries, keys = turned
        sizes = {"key_heads": block.key_heads, "key_size": block.key_size, "value_size": block.value_size}
        shape = attention.Shape(heads=block.heads, **sizes, dtype=self._dtype, latent=False)
        mixed = self._attend(block, shape, (queries, None), keys, values, block.sinks)
        return self._project(
            mixed if gates is None else self._apply(pointwise.sigmoid_gate, mixed, gates), block.output
        )

    def _latent_attention(self, block: blocks.LatentAttention, x: Place) -> Place:
        """`expand` is folded into the queries and the outputs, so that the cache is never expanded."""
        program, heads, size, turning = self.program, block.heads, block.latent_size, 2 * block.rotary.pairs
        first, *later = block.query
        assert isinstance(first, blocks.Linear)
        sizes = first.projection.outputs, size, turning
        queries, latent, shared = self._project(x, first.projection, block.compress).split(sizes)
        queries = self.chain(tuple(later), queries)
        folded, rotated, key = program.scratch(heads * size), program.scratch(heads * turning), program.scratch(turning)
        self._rotate(block.rotary, rotated, queries, heads, start=block.plain_size)
        self._rotate(block.rotary, key, shared, 1)
        starts = range(0, block.expand.outputs, block.plain_size + block.value_size)
        to_keys = [block.expand.rows(start, block.plain_size) for start in starts]
        to_values = [block.expand.rows(start + block.plain_size, block.value_size) for start in starts]
        plain = queries.split([block.plain_size, turning] * heads)[::2]
        linear.pull(program, list(zip(to_keys, plain, folded.split([size] * heads), strict=True)))
        shape = attention.Shape(
            heads=heads, key_heads=1, key_size=size, value_size=turning, dtype=self._dtype, latent=True
        )
        mixed = self._attend(block, shape, (folded, rotated), self._norm(block.latent_norm, latent), key, None)
        values = program.scratch(block.output.inputs)
        parts = to_values, mixed.split([size] * heads), values.split([block.value_size] * heads)
        linear.project(program, list(zip(*parts, strict=True)))
        return self._project(values, block.output)

    def _attend(
        self,
        block: blocks.Attention | blocks.LatentAttention,
        shape: attention.Shape,
        queries: tuple[Place, Place | None],
        keys: Place,
        values: Place,
        sinks: Tensor | None,
    ) -> Place:
        assert sinks is None or sinks.numel() == shape.heads, "a block's sizes do not agree"
        call, state = partial(self.program.call, shape=shape), self._state_of[block]
        partials, mixed = (
            self.program.scratch(shape.tasks * shape.task_floats),
            self.program.scratch(shape.heads * shape.output_size),
        )
        call(attention.append, state, keys, values, tasks=shape.key_heads)
        call(attention.attend, partials, state, *queries, tasks=shape.tasks, spread=True, scale=block.scale)
        call(attention.merge, mixed, partials, state, sinks, tasks=shape.heads)
        return mixed

    def _convolve(self, block: blocks.DeltaNet | blocks.Mamba2 | blocks.ShortConvolution, x: Place) -> Place:
        y, convolution = self.program.scratch(x.size), block.convolution
        operands = self._state_of[block], convolution.weight, convolution.bias
        activate = not isinstance(block, blocks.ShortConvolution)
        self.program.call(recurrent.convolve, y, x, *operands, dtype=self._dtype, activate=activate)
        return y

    def _delta_net(self, block: blocks.DeltaNet, x: Place) -> Place:
        projected, y = self._project(x, *block.inputs), self.program.scratch(block.heads * block.value_size)
        projected = projected if block.order is None else self._gather(projected, block.order)
        mixed, gate, controls = projected.split([len(block.convolution.weight), y.size, 2 * block.heads])
        operands = self._convolve(block, mixed), controls, self._state_of[block], block.log_rate, block.step_bias
        call = partial(self.program.call, tasks=recurrent.tasks_for(block.heads), spread=True)
        call(recurrent.delta_rule, y, *operands, key_heads=block.key_heads, dtype=self._memory_dtype)
        return self._project(self._apply(pointwise.silu_gate, self._norm(block.norm, y), gate), block.output)

    def _mamba2(self, block: blocks.Mamba2, x: Place) -> Place:
        y = self.program.scratch(block.heads * block.head_size)
        gate, mixed, steps = self._project(x, block.input).split([y.size, len(block.convolution.weight), block.heads])
        operands = (
            self._convolve(block, mixed),
            steps,
            self._state_of[block],
            block.log_rate,
            block.step_bias,
            block.skip,
        )
        call = partial(self.program.call, tasks=recurrent.tasks_for(block.heads), spread=True)
        call(recurrent.selective_scan, y, *operands, groups=block.groups, dtype=self._memory_dtype)
        return self._project(self._norm(block.norm, self._apply(pointwise.silu_gate, y, gate)), block.output)

    def _short_convolution(self, block: blocks.ShortConvolution, x: Place) -> Place:
        before, after, values = self._project(x, block.input).split([block.output.inputs] * 3)
        mixed = self._convolve(block, self._apply(pointwise.multiply, before, values))
        return self._project(self._apply(pointwise.multiply, after, mixed), block.output)

    def _mlp(self, block: blocks.Mlp, x: Place) -> Place:
        gates, y = (block.output_gate,) if block.output_gate else (), self.program.scratch(block.output.outputs)
        projected = self._project(x, *block.inputs, *gates)
        inner, gate = projected.split([projected.size - len(gates), len(gates)])
        linear.mlp(self.program, inner, block.activation, block.output, y)
        return self._apply(pointwise.sigmoid_gate, y, gate) if gates else y

    def _route(self, router: Router, x: Place) -> tuple[Place, Place]:
        program, logits = self.program, self.chain(router.logits, x)
        choices, weights = program.kept(router.top_k, "i64"), program.scratch(router.top_k)
        names = "groups", "top_groups", "group_rank", "renormalise", "epsilon", "factor"
        operands = logits, router.choice_bias, router.expert_factors, program.scratch(4 * logits.size)
        constants = {name: getattr(router, name) for name in names}
        program.call(routing.route, choices, weights, *operands, is_sigmoid=router.sigmoid, **constants)
        return choices, weights

    def _experts(self, block: Experts, x: Place) -> Place:
        program, layer, top_k = self.program, block.paged.local, block.router.top_k
        (choices, weights), x = self._route(block.router, x), self.chain(block.before, x)
        assert x.size == layer.input_size, "a block's sizes do not agree"
        rows, guesses = program.scratch(top_k * layer.output_size), None
        guessing: list[int | Place] = []
        if block in self.following and self._stream is not None:
            norms, following = self.following[block]
            with program.group():
                program.add(machine.GUESS)
                router = replace(following.router, top_k=guessed(following.router.top_k))
                guesses = self._route(router, self.chain(norms, self._stream))[0]
            guessing = [following.paged.local.addresses()[0].ctypes.data, guesses, guesses.size]
        kernel, here = layer.token_kernel(), self.runs_experts and block.paged.dispatcher is layer
        tables = [table.ctypes.data for table in layer.addresses()] if here else []
        weights_table, adapters_table = [*tables, 0, 0][:2]  # with none for the weights, every choice is a miss
        with program.group():
            fields = weights_table, adapters_table, choices, top_k, x, rows, 4 * layer.output_size
            number = program.add(machine.EXPERTS, [*fields, *guessing])
            if here and kernel is not None:
                program.include(kernel.program, top_k)
        self.sites[number] = ExpertsSite(block, x, choices, guesses, rows, len(program))
        y = program.scratch(layer.output_size)
        program.call(pointwise.weighted_sum, y, rows, weights)
        return y
