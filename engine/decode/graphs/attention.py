"""Attention and latent attention on a GPU, over caches that a table of addresses names."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from triton import cdiv
from triton import next_power_of_2 as pad

from pagemoe.decode.blocks import Angles, Attention, LatentAttention, Norm, Rotary
from pagemoe.decode.graphs.device import Device
from pagemoe.decode.graphs.operations import Operations
from pagemoe.decode.graphs.program import Value
from pagemoe.decode.state import STATE_FIELDS, Keeps
from pagemoe.kernels.triton import formats, mixers, products

_LEAST_DOT = 16  # of each side of a product on tensor cores
_MOST_PARTIALS = 1 << 18  # values of one sequence, over all heads and splits
_MOST_TILE_BYTES = 16 << 10  # of a block of keys, in shared memory


@dataclass(frozen=True)
class CacheLayer:
    """One layer's state as kernels reach it. Each method only queues work, and takes the table of the whole batch."""

    device: Device
    keeps: Keeps
    number: int  # among the table's layers

    def fields(self, table: Tensor, part: int = 0) -> Tensor:
        return table[:, self.number * STATE_FIELDS + part :]

    def heads(
        self,
        x: Tensor,
        target: Tensor,
        count: int,
        size: int,
        *,
        part: int | None = None,
        start: int = 0,
        stride: int | None = None,
        norm: Norm | None = None,
        clip: float | None = None,
        rotary: Rotary | None = None,
        angles: Tensor | None = None,
    ) -> None:
        """Prepare heads of `x` into `target`; or with a `part`, append them to the cache that that table names."""
        self.device.launch(
            mixers.heads_kernel,
            (len(x), count),
            *(x, target if part is None else self.fields(target), norm and norm.gain, angles),
            *((float(norm.epsilon), float(norm.offset)) if norm else (0.0, 0.0)),
            WIDTH=x.shape[1],
            START=start,
            STRIDE=stride or size,
            SIZE=size,
            PAD=pad(size),
            NORMED=norm is not None,
            CLIP=float(clip) if clip else None,
            PAIRS=rotary.pairs if rotary else 0,
            PAIRING=rotary.pairing.name if rotary else "",
            PART=part,
            TYPE=formats.TYPES[self.keeps.specs[0].dtype],
            FIELDS=0 if part is None else target.stride(0),
            num_warps=1,
        )

    def append(self, x: Tensor, table: Tensor, part: int, **options: Any) -> None:
        self.heads(x, table, *self.keeps.specs[part].shape, part=part, **options)

    def attend(
        self,
        mixed: Tensor,
        queries: Tensor,
        table: Tensor,
        scale: float,
        *,
        rotated: Tensor | None = None,
        sinks: Tensor | None = None,
        gates: Tensor | None = None,
        cap: float | None = None,
    ) -> None:
        (key_heads, key_size), (_, value_size) = (spec.shape for spec in self.keeps.specs)
        n, heads, tiles = len(queries), queries.shape[1] // key_size, self.device.tiles
        size, pads = mixed.shape[1] // heads, [max(_LEAST_DOT, pad(each)) for each in (key_size, value_size)]
        splits = max(1, min(tiles.splits, _MOST_PARTIALS // pad(heads * size)))
        block = max(_LEAST_DOT, min(tiles.positions, _MOST_TILE_BYTES // (max(pads) * queries.itemsize)))
        sums = [queries.new_empty((n, heads, splits, width), dtype=torch.float32) for width in (size, 1, 1)]
        self.device.launch(
            mixers.attend_kernel,
            (splits, key_heads * cdiv(heads // key_heads, mixers.GROUP_TILE.value), n),
            *(queries, rotated, self.fields(table), *sums, float(scale)),
            CAP=float(cap) if cap else None,
            FIELDS=table.stride(0),
            KEY_HEADS=key_heads,
            GROUP=heads // key_heads,
            KEY_SIZE=key_size,
            KEY_PAD=pads[0],
            VALUE_SIZE=value_size,
            VALUE_PAD=pads[1],
            SPLITS=splits,
            BLOCK=block,
            num_warps=4 if max(pads) <= 128 else 8,
        )
        shape = {"SIZE": size, "PAD": pad(size), "SPLITS": splits}
        self.device.launch(mixers.merge_kernel, (n, heads), *sums, sinks, gates, mixed, **shape)

    def move(self, states: Tensor, table: Tensor, part: int, *, back: bool) -> None:
        """Gather one of each sequence's recurrent states, or put them back."""
        size, step = states[0].numel(), self.device.tiles.values
        constants = {"BACK": back, "FIELDS": table.stride(0), "SIZE": size, "STEP": step}
        grid = len(states), cdiv(size, step)
        self.device.launch(mixers.move_kernel, grid, states, self.fields(table, part), **constants)


class Attending:
    """`table` and `positions` have a row for each sequence."""

    def __init__(self, operations: Operations, table: Value, positions: Value) -> None:
        self._do, self._table, self._positions = operations, table, positions
        self._angles: dict[tuple[Angles, int], Value] = {}

    def attention(self, block: Attention, layer: CacheLayer, x: Value) -> Value:
        do, sizes = self._do, (block.key_size, block.key_size, block.value_size)
        parts = [do.project(projection, x) for projection in (block.query, block.key, block.value) if projection]
        parts, norms = [*parts, parts[1]][:3], [block.query_norm, block.key_norm, block.value_norm]
        gates = parts[0] if block.gated else None
        assert block.sinks is None or block.sinks.numel() == block.heads, "a block's sizes do not agree"
        for n, (norm, size) in enumerate(zip(norms, sizes, strict=True)):
            if norm is not None and (norm.size, size if norm.gain is None else len(norm.gain)) != (size, size):
                assert n or not block.gated, "a block's sizes do not agree"
                parts[n], norms[n] = do.norm(norm, parts[n]), None  # it is not of each head alone

        def attend(mixed: Tensor, table: Tensor, angles: Any, gates: Any, *parts: Tensor) -> None:
            queries, turning = mixed.new_empty((len(mixed), block.heads * sizes[0])), {"rotary": block.rotary}
            common: dict[str, Any] = {"clip": block.clip, "angles": angles} | turning
            stride = sizes[0] * (1 + block.gated)
            layer.heads(parts[0], queries, block.heads, sizes[0], stride=stride, norm=norms[0], **common)
            layer.append(parts[1], table, mixers.KEYS.value, norm=norms[1], **common)
            layer.append(parts[2], table, mixers.VALUES.value, norm=norms[2], clip=block.clip)
            layer.attend(mixed, queries, table, block.scale, sinks=block.sinks, gates=gates)

        mixed = do.apply(attend, block.output.inputs, self._table, self._angles_of(block.rotary), gates, *parts)
        return do.project(block.output, mixed)

    def latent(self, block: LatentAttention, layer: CacheLayer, x: Value, queries: Value) -> Value:
        """`expand` is folded into the queries and the outputs, so that the cache is never expanded."""
        do, heads, size, plain = self._do, block.heads, block.latent_size, block.plain_size
        matrix, adapter, turning = block.expand.matrix, block.expand.adapter, 2 * block.rotary.pairs
        assert queries.width == heads * (plain + turning) and block.latent_norm.size == size, "sizes do not agree"
        tile, launch = do.device.tiles.matrix, do.device.launch
        folding = products.tiling(matrix, tile) | {"ROWS": plain, "X_STRIDE": plain + turning}

        def attend(values: Tensor, table: Tensor, angles: Tensor, queries: Tensor, compressed: Tensor) -> None:
            n, rotary = len(values), {"rotary": block.rotary, "angles": angles}
            folded, mixed, rotated = (values.new_empty((n, heads * width)) for width in (size, size, turning))
            layer.heads(queries, rotated, heads, turning, start=plain, stride=plain + turning, **rotary)  # type: ignore[arg-type]
            layer.append(compressed, table, mixers.KEYS.value, norm=block.latent_norm)
            layer.append(compressed, table, mixers.VALUES.value, start=size, **rotary)
            grid, given = (
                (n, cdiv(size, folding["TILE_COLUMNS"]), heads),
                (queries, *formats.tensors_of(matrix), folded),
            )
            launch(products.fold_kernel, grid, *given, STRIDE=plain + block.value_size, **folding)
            if adapter:
                down, up = adapter.down.float(), adapter.up.float().view(heads, -1, len(adapter.down))
                low = (queries.view(n, heads, -1, 1)[:, :, :plain] * up[:, :plain]).sum(2)
                folded.add_((low @ down).view(n, -1), alpha=adapter.scale)
            layer.attend(mixed, folded, table, block.scale, rotated=rotated)
            products.multiply(matrix, mixed, values, heads=heads, start=plain, tile=tile, launch=launch)
            if adapter:
                low = mixed.view(n, heads, 1, size).float() @ down.T
                values.add_((low * up[:, plain:]).sum(3).view(n, -1), alpha=adapter.scale)

        given = self._table, self._angles_of(block.rotary), queries, do.project(block.compress, x)
        return do.project(block.output, do.apply(attend, block.output.inputs, *given))

    def _angles_of(self, rotary: Rotary | None) -> Value | None:
        """Cosines, then sines. The first layer that needs them computes them."""
        if rotary is None:
            return None

        def compute(y: Tensor, positions: Tensor) -> None:
            for half, values in zip(y.chunk(2, 1), rotary.angles.cos_and_sin(positions), strict=True):
                half.copy_(values[:, 0, : rotary.pairs])

        if (key := (rotary.angles, rotary.pairs)) not in self._angles:
            self._angles[key] = self._do.apply(compute, 2 * rotary.pairs, self._positions, dtype=torch.float32)
        return self._angles[key]
