"""Turning blocks into a program for a GPU. Each layer's experts are a segment of their own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from triton import cdiv

from pagemoe.decode import blocks
from pagemoe.decode.blocks import Block, Chain, Decoder, Experts, Router, Stock
from pagemoe.decode.graphs.attention import Attending, CacheLayer
from pagemoe.decode.graphs.device import Device
from pagemoe.decode.graphs.operations import Flow, Operations, Pending
from pagemoe.decode.graphs.program import Value
from pagemoe.decode.graphs.stock import CapturedModule
from pagemoe.decode.state import STATE_FIELDS, Keeps, Sequences
from pagemoe.decode.stock import takes_cache
from pagemoe.experts.executors.slot_layout import SlotLayout
from pagemoe.experts.module import ExpertsModule
from pagemoe.kernels.matrix import Matrix
from pagemoe.kernels.projection import Activation, Projection
from pagemoe.kernels.triton.products import expert_constants, expert_kernel
from pagemoe.memory.needs import GRAPH_SEQUENCES

Mix = Callable[[Tensor, Tensor], Tensor]  # inputs and choices to `[rows, top_k, width]`


def accepts(block: Block) -> bool:
    """Whether the block has kernels. Any other is captured as its stock module."""
    return not isinstance(block, blocks.DeltaNet | blocks.Mamba2 | blocks.ShortConvolution)


@dataclass(frozen=True)
class Site:
    """One layer's experts."""

    paged: ExpertsModule
    slots: SlotLayout
    segment: int  # the one before it ends with the routing
    weights: Value
    guessed: int  # how many of the next layer's choices a step that reads ahead predicts


class Lowering(Operations):
    """`sample` is a cache that the model has used. With a check's `mix` for experts, every output is kept."""

    def __init__(
        self,
        decoder: Decoder,
        device: Device,
        like: Tensor,
        top_k: int,
        sample: Any,
        mix: Mix | None = None,
    ) -> None:
        super().__init__(device, like.device, like.dtype)
        self._decoder, self._sample, self._mix, self.top_k = decoder, sample, mix, top_k
        self.positions = self.program.kept(1, torch.int64)
        self.table = self.program.kept(len(decoder.layers) * STATE_FIELDS, torch.int64)
        self.keeps: list[Keeps] = []  # in the table's order
        self.sites: list[Site] = []
        self.outputs: dict[Block, Tensor] = {}
        self.following: dict[Experts, tuple[Chain, Experts]] = {}
        zeros = partial(torch.zeros, device=like.device)
        self.routes = zeros((len(decoder.layers), 2, GRAPH_SEQUENCES * top_k), dtype=torch.int32)  # choices, guesses
        self.addresses = zeros((2, GRAPH_SEQUENCES * top_k), dtype=torch.int64)  # of each choice's weights, adapters
        self._attending, self._rows = Attending(self, self.table, self.positions), dict[int, Value]()
        self._index = 0  # of the layer in hand
        self._stream: Flow | None = None  # the residual stream, where the present branch left it

    def chain(self, chain: Chain, x: Flow) -> Flow:
        for block in chain:
            x = self._block(block, x)
            if self._mix is not None and block.module is not None:
                self.outputs[block] = self.program.keep(self.solid(x))
        return x

    def finish(self, x: Flow) -> Tensor:
        """The logits, from the output of the head."""
        divisor, cap, logits = self._decoder.logits_divisor, self._decoder.logits_cap, self.solid(x)
        if divisor != 1:
            self.program.call(lambda y: y.div_(divisor), logits)
        if cap:
            self.program.call(lambda y: y.div_(cap).tanh_().mul_(cap), logits)
        return self.program.keep(logits)

    def load(self, fields: np.ndarray, batch: Sequence[Sequences]) -> None:
        """Say where the next step's sequences are, and where their states are."""
        table = np.zeros((len(fields), self.table.width), np.int64)
        table[:, : fields.shape[1]] = fields
        positions = np.array([[position] for sequences in batch for position in sequences.positions], np.int64)
        for value, rows in ((self.table, table), (self.positions, positions)):
            self.device.write(self.program.keep(value)[: len(rows)], rows)

    def scores(self, block: Experts, x: Flow) -> Value:
        """The router's logits, in fp32, since a rounded pair may tie."""
        *before, last = block.router.logits
        assert isinstance(last, blocks.Linear)
        return self.project(last.projection, self.chain(tuple(before), x), wide=True)

    def _block(self, block: Block, x: Flow) -> Flow:
        match block:
            case blocks.Layer():
                self._index = self._decoder.layers.index(block)
                return self.chain(block.blocks, x)
            case blocks.Residual():
                self._stream = x
                branch = self.chain(block.branch, x)
                return self.add(self.solid(x), branch, block.factor)
            case blocks.Sum():
                total, *rest = (self.chain(branch, x) for branch in block.branches)
                for other in rest:
                    total = self.add(total, other)
                return total
            case blocks.Scale():
                x = self.solid(x)
                return self.apply(partial(_scale, block), x.width, x, dtype=x.dtype)
            case blocks.Linear():
                return self.project(block.projection, x)
            case blocks.Norm():
                return self.norm(block, x)
            case blocks.Attention():
                return self._attending.attention(block, self._own_layer(block), self.solid(x))
            case blocks.LatentAttention():
                queries = self.solid(self.chain(block.query, x))
                return self._attending.latent(block, self._own_layer(block), self.solid(x), queries)
            case blocks.Mlp():
                return self._mlp(block, self.solid(x))
            case blocks.Experts():
                return self._routed(block, x)
        assert isinstance(block, Stock)
        return self._stock(block, self.solid(x))

    def _own_layer(self, mixer: blocks.Mixer) -> CacheLayer:
        return self._layer(Keeps.of(mixer, self.dtype, self.dtype, self.routes.device))

    def _layer(self, keeps: Keeps) -> CacheLayer:
        self.keeps.append(keeps)
        return CacheLayer(self.device, keeps, len(self.keeps) - 1)

    def _mlp(self, block: blocks.Mlp, x: Value) -> Value:
        inner = self.activate(block.activation, [self.project(projection, x) for projection in block.inputs])
        y = self.project(block.output, inner)
        if block.output_gate:
            self.program.call(lambda y, gate: y.mul_(gate.sigmoid()), y, self.project(block.output_gate, x))
        return y

    def _stock(self, block: Stock, x: Value) -> Value:
        keeps = Keeps.like(block, self._index, self._sample.layers[self._index]) if takes_cache(block.module) else None
        module, mixed = CapturedModule(block, self._layer(keeps) if keeps else None, self._sample), None
        if module.paged is not None:
            choices, weights = self.routes[len(self.sites), 0], self.program.kept(self.top_k, torch.float32)

            def route(hidden: Tensor, weights: Tensor, *given: Tensor) -> None:
                module.route(hidden, choices[: weights.numel()], weights, *given)

            hidden = self.apply(route, module.paged.local.input_size, weights, x, self.table, self.positions)
            mixed = self.solid(self._experts(module.paged, hidden, weights, 0))
        return self.apply(module.run, x.width, x, self.table, self.positions, mixed)

    def _routed(self, block: Experts, x: Flow) -> Pending:
        assert block.router.top_k == self.top_k, "a block's sizes do not agree"
        (choices, guesses), weights = self.routes[len(self.sites)], self.program.kept(self.top_k, torch.float32)
        self.route(block.router, self.scores(block, x), choices, weights)
        hidden, guessed = self.solid(self.chain(block.before, x)), 0
        if block in self.following and self._stream is not None:
            norms, following = self.following[block]
            stream, guessed = self.solid(self._stream), max(1, self.top_k // 2)  # a wrong guess holds up the link
            with self.program.guessing():
                router: Router = replace(following.router, top_k=guessed)
                self.route(router, self.scores(following, self.chain(norms, stream)), guesses, None)
        return self._experts(block.paged, hidden, weights, guessed)

    def _experts(self, paged: ExpertsModule, x: Value, weights: Value, guessed: int) -> Pending:
        """A row for each choice that has an address. It depends on nothing but that token and that expert."""
        layer, choices = paged.local, self.routes[len(self.sites), 0]
        slots, width = SlotLayout.of(layer.cache, layer.index, layer.maths), self.top_k * layer.output_size
        assert x.width == layer.input_size, "a block's sizes do not agree"
        if width not in self._rows:  # the next layer has summed them before its own experts run
            self._rows[width] = self.program.kept(width, torch.float32)
        self.sites.append(Site(paged, slots, self.program.cut(), weights, guessed))
        if (mix := self._mix) is not None:

            def stand_in(rows: Tensor, x: Tensor) -> None:
                rows.copy_(mix(x, choices[: len(x) * self.top_k].view(len(x), -1)).flatten(1))

            self.program.call(stand_in, self._rows[width], x)
        else:
            first, last = slots.projections
            inner = Value(self.top_k * last.inputs, torch.float32)
            self._in_slots(first, slots.activation, x, inner)
            self._in_slots(last, None, inner, self._rows[width])
        self.program.cut()
        return Pending(None, self._rows[width], weights)

    def _in_slots(
        self, projection: Projection, activation: Activation | None, x: Value, y: Value, pool: int = 0
    ) -> None:
        low, tile = None, self.device.tiles.matrix
        if adapter := projection.adapter:
            low = Value(self.top_k * len(adapter.down), torch.float32)
            self._in_slots(Projection(Matrix(adapter.down)), None, x, low, pool=1)
        constants = expert_constants(projection, activation, tile)
        constants["SHARING"] = self.top_k * projection.inputs // x.width

        def launch(x: Tensor, low: Tensor | None, y: Tensor) -> None:
            grid = len(x) * self.top_k, cdiv(constants["ROWS"], tile[0])
            self.device.launch(expert_kernel, grid, self.addresses[pool], self.addresses[1], x, low, y, **constants)

        self.program.call(launch, x, low, y)


def _scale(block: blocks.Scale, y: Tensor, x: Tensor) -> None:
    y.copy_(x * block.weight * block.factor)
