"""A decoding step, cut at its routing decisions. Each segment only queues work, on tensors that never move."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import triton.language as tl
from torch import Tensor
from triton import cdiv
from triton import next_power_of_2 as pad

from pagemoe.decode.graphs.device import Device
from pagemoe.decode.paths import MOST_SEQUENCES
from pagemoe.experts.layer import ExpertLayer
from pagemoe.experts.module import ExpertsModule
from pagemoe.kernels.triton import layer as kernels
from pagemoe.kernels.triton.products import describe, expert_kernel
from pagemoe.models.layer import router_beside
from pagemoe.models.paged import PagedModel

_TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


class Layer:
    def __init__(self, module: Any) -> None:
        name, self.experts = next((n, m) for n, m in module.named_modules() if isinstance(m, ExpertsModule))
        self.local: ExpertLayer = self.experts.local
        self.router: Any = router_beside(module, name)
        self.renormalise = bool(getattr(self.router, "norm_topk_prob", True))
        self.attention, self.residual = module.self_attn, float(getattr(module, "residual_multiplier", 1.0))
        self.first_norm, self.second_norm = module.input_layernorm, module.post_attention_layernorm
        layout, maths = self.local.cache.weights.layers[self.local.index].layout, self.local.maths
        page = layout.views(torch.empty(layout.nbytes, dtype=torch.uint8, device="meta"))
        self.gate_up, self.down = (describe(maths.matrix(page, name)) for name in maths.projections)

    def scores(self, normed: Tensor) -> Tensor:
        return F.linear(normed, self.router.weight)


class Segments:
    """The buffers have room for the largest batch, and `n` is the number of sequences in this one.

    The trunk's projections are the model's own modules, so they go to cuBLAS, and may have a bias or be int8.
    """

    def __init__(self, model: PagedModel, device: Device) -> None:
        self.device, self.layers = device, [Layer(layer) for layer in model.model.layers]
        self._trunk, self._head = model.model, model.lm_head
        self._logits_scaling = getattr(model, "logits_scaling", 1.0)
        first, most, splits = self.layers[0], MOST_SEQUENCES, device.tiles.splits
        self.top_k, self.size, self.width = first.router.top_k, first.attention.head_dim, first.local.input_size
        self.guessed = max(1, self.top_k // 2)  # a wrong guess holds up a saturated link, and these are 99% right
        self.heads, self.key_heads = model.config.num_attention_heads, model.config.num_key_value_heads
        zeros = partial(torch.zeros, device=model.device)
        wide, narrow = partial(zeros, dtype=torch.float32), partial(zeros, dtype=model.dtype)
        self.ids, self.positions = zeros((most, 1), dtype=torch.int64), zeros((most, 1), dtype=torch.int64)
        self.caches = zeros((most, kernels.CACHE_FIELDS + 2 * len(self.layers)), dtype=torch.int64)
        self.routes = zeros((len(self.layers), 2, most * self.top_k), dtype=torch.int32)  # choices, then guesses
        self.addresses = zeros(most * self.top_k, dtype=torch.int64)  # of each choice's slot
        self.weights, self.rows = wide((most, self.top_k)), wide((most, self.top_k, self.width))
        self.residuals = wide((len(self.layers) + 1, most, self.width))  # entering each layer, then the last norm
        self.logits = narrow((most, self._head.out_features))
        self._hidden, self._cos, self._sin = wide((most, self.width)), wide((most, self.size)), wide((most, self.size))
        self._normed, self._next_normed = narrow((most, self.width)), narrow((most, self.width))
        self._rotated, self._mixed = wide((most, self.heads * self.size)), narrow((most, self.heads * self.size))
        self._splits = wide((most, self.heads, splits, self.size)), *(wide((most, self.heads, splits)) for _ in "bt")
        self._inner = wide((most * self.top_k, max(layer.down["COLUMNS"] for layer in self.layers)))

    def before_experts(self, number: int, n: int, guess: bool) -> None:
        """From the last layer's experts, or the tokens, to this layer's choices. Perhaps guesses the next layer's."""
        layer = self.layers[number]
        if number == 0:
            self._embed(n)
        self._take_in_experts(number, n, layer.first_norm)
        update = self._attend(number, n)
        following = self.layers[number + 1] if guess else None
        other = following.second_norm if following else None
        self._add_norm(
            n, (self.residuals[number], self._hidden, update, None), 1, layer.residual, layer.second_norm, other
        )
        self._route(layer, self._normed[:n], self.routes[number, 0], self.weights, self.top_k)
        if following:
            self._route(following, self._next_normed[:n], self.routes[number, 1], None, self.guessed)

    def experts(self, number: int, n: int) -> None:
        """A row for each choice that has an address. It depends on nothing but that token and that expert."""
        layer, tiles = self.layers[number], self.device.tiles
        projections = (
            (layer.gate_up, self._normed, self._inner, self.top_k, layer.down["COLUMNS"]),
            (layer.down, self._inner, self.rows, 1, self.width),
        )
        for matrix, x, y, sharing, rows in projections:
            shape = {"SHARING": sharing, "GATED": matrix is layer.gate_up, "ROWS": rows}
            tile = {"TILE_ROWS": tiles.rows, "TILE_COLUMNS": min(tiles.columns, pad(matrix["COLUMNS"]))}
            grid = n * self.top_k, cdiv(rows, tiles.rows)
            self.device.launch(expert_kernel, grid, self.addresses, x, y, **shape, **matrix, **tile)

    def finish(self, n: int) -> None:
        self._take_in_experts(len(self.layers), n, self._trunk.norm)
        torch.div(self._head(self._normed[:n]), self._logits_scaling, out=self.logits[:n])

    def _embed(self, n: int) -> None:
        hidden = self._hidden[:n]
        hidden.copy_(self._trunk.embed_tokens(self.ids[:n, 0])).mul_(getattr(self._trunk, "embedding_multiplier", 1.0))
        cos, sin = self._trunk.rotary_emb(hidden, self.positions[:n])
        self._cos[:n].copy_(cos[:, 0])
        self._sin[:n].copy_(sin[:, 0])

    def _take_in_experts(self, number: int, n: int, norm: Any) -> None:
        terms, factor = (self.top_k, self.layers[number - 1].residual) if number else (0, 0.0)
        self._add_norm(n, (self._hidden, self.residuals[number], self.rows, self.weights), terms, factor, norm, None)

    def _add_norm(
        self, n: int, ends: Sequence[Tensor | None], terms: int, factor: float, norm: Any, other: Any
    ) -> None:
        """`ends` are the residual, where its sum goes, the update and the update's weights."""
        gains = norm.weight, self._normed, None if other is None else other.weight, self._next_normed
        shape = {"TERMS": terms, "WIDTH": self.width, "PAD": pad(self.width)}
        numbers = factor, float(norm.variance_epsilon)
        self.device.launch(kernels.add_norm_kernel, (n,), *ends, *gains, *numbers, **shape)

    def _attend(self, number: int, n: int) -> Tensor:
        attention, launch, tiles = self.layers[number].attention, self.device.launch, self.device.tiles
        x, group, dtype = self._normed[:n], self.heads // self.key_heads, self._normed.dtype
        projected = [module(x).contiguous() for module in (attention.q_proj, attention.k_proj, attention.v_proj)]
        normed = hasattr(attention, "q_norm")
        gains = (attention.q_norm.weight, attention.k_norm.weight) if normed else (None, None)
        shared = {"FIELDS": self.caches.shape[1], "KEY_HEADS": self.key_heads, "SIZE": self.size}
        launch(
            kernels.rotate_kernel,
            (n,),
            *(*projected, *gains, self._cos, self._sin, self._rotated, self.caches, number),
            float(attention.q_norm.variance_epsilon) if normed else 0.0,
            HEADS=self.heads,
            HEADS_PAD=pad(self.heads),
            KEY_HEADS_PAD=pad(self.key_heads),
            JOINT=normed and len(attention.q_norm.weight) > self.size,
            **shared,
        )
        launch(
            kernels.attend_kernel,
            (tiles.splits, self.key_heads, n),
            *(self._rotated, self.caches, *self._splits, number, float(attention.scaling)),
            TYPE=_TYPES[dtype],
            PRECISION="ieee" if dtype == torch.float32 else "tf32",  # which holds either half type exactly
            GROUP=group,
            GROUP_PAD=max(16, pad(group)),
            SPLITS=tiles.splits,
            BLOCK=tiles.positions,
            **shared,
        )
        launch(kernels.merge_kernel, (n * self.heads,), *self._splits, self._mixed, SIZE=self.size, SPLITS=tiles.splits)
        return attention.o_proj(self._mixed[:n]).contiguous()

    def _route(self, layer: Layer, normed: Tensor, choices: Tensor, weights: Tensor | None, top_k: int) -> None:
        count = layer.local.count
        self.device.launch(
            kernels.route_kernel,
            (len(normed),),
            *(layer.scores(normed), choices, weights),
            RENORMALISE=layer.renormalise,
            EXPERTS=count,
            EXPERTS_PAD=pad(count),
            TOP_K=top_k,
            TOP_K_PAD=pad(top_k),
            num_warps=1,
        )
