"""A few experts with random weights, in a pager of their own, to time in place of a layer that is not loaded."""

import math
from functools import partial

import torch
from torch import Tensor, nn

from pagemoe.experts.cache import ExpertCache
from pagemoe.experts.layer import ExpertLayer
from pagemoe.experts.module import ExpertsModule
from pagemoe.experts.pager import ExpertPager
from pagemoe.memory.needs import Budget
from pagemoe.options import TrainConfig
from pagemoe.pager.disk_tier import LayerPages
from pagemoe.pager.layout import PageLayout, Tensors
from pagemoe.pager.origins import ComputedPage
from pagemoe.tools import rates
from pagemoe.training.configured import optimizer_for
from pagemoe.units import MIB

_SAMPLE_BYTES = 64 * MIB  # with their activations, more than a processor's caches hold
_MOST_TOKENS = 2048  # more run no faster


class SampleExperts:
    """Each figure is in seconds, for the whole of a layer whose pages are all in their slots."""

    def __init__(self, layer: ExpertLayer, top_k: int, like: Tensor) -> None:
        self._layer, self._top_k, self._like = layer, min(top_k, layer.count), like
        self._count = min(layer.count, math.ceil(_SAMPLE_BYTES / layer.layout.nbytes))
        trains_adapters = layer.cache.trained is layer.cache.adapters
        cache = ExpertCache(Budget(), like.device, layer.cache.workdir(), "lora" if trains_adapters else "all")
        weights, *adapters = (
            self._pages(pool.layers[layer.index].layout) for pool in layer.cache.inputs_of(layer.index)
        )
        self._pager, anchor = ExpertPager(cache), nn.Parameter(like.new_zeros(1))
        self._pager.add(0, weights, layer.maths, "grouped", *adapters)
        self._module = ExpertsModule(self._pager, 0, anchor, anchor)

    def forward(self, tokens: int) -> float:
        inputs, scale = self._inputs(tokens)
        with torch.no_grad():
            return scale * rates.seconds_of(lambda: self._module(*inputs), self._like.device)

    def backward(self, tokens: int, trained_share: float) -> float:
        """`trained_share` of the experts get gradients of their own."""
        inputs, scale = self._inputs(tokens)
        self._pager.cache.train_only(0, range(math.ceil(trained_share * self._count)))
        output = self._module(*inputs)
        return scale * rates.seconds_of(lambda: output.backward(inputs[0], retain_graph=True), self._like.device)

    def update_rate(self, config: TrainConfig) -> float:
        """Bytes of trained weights a second, through the optimiser."""
        optimizer = optimizer_for(self._module, config)
        inputs, _ = self._inputs(self._layer.count)
        self._module(*inputs).backward(inputs[0])
        nbytes = len(self._pager.cache.gradients.squares) * self._pager.cache.trained.slot_bytes
        return nbytes / rates.seconds_of(optimizer.step, self._like.device)

    def close(self) -> None:
        self._pager.close()

    def _inputs(self, tokens: int) -> tuple[tuple[Tensor, Tensor, Tensor], float]:
        """They give each expert its share of `tokens`. And how many times more work the whole layer is."""
        top_k = min(self._top_k, self._count)
        rows = min(_MOST_TOKENS, max(2, round(tokens * self._top_k / top_k * self._count / self._layer.count)))
        scores = torch.rand(rows, self._count, generator=torch.Generator().manual_seed(0))
        weights, index = scores.to(self._like.device).topk(top_k)
        hidden = rates.random_matrix(None, rows, self._layer.input_size, self._like).data.requires_grad_()
        return (hidden, index, weights.to(self._like)), tokens * self._top_k / (rows * top_k)

    def _pages(self, layout: PageLayout) -> LayerPages:
        maths, values = self._layer.maths, Tensors()
        for name in maths.projections:
            if name in layout.specs and (format := maths.format_of(name)):
                matrix = rates.random_matrix(format, *maths.shape(layout.specs, name), self._like.cpu())
                values |= {name + suffix: t for suffix, t in zip(format.suffixes, matrix.tensors, strict=True)}
        values = {name: rates.random_row(spec.shape) for name, spec in layout.specs.items()} | values
        return LayerPages(layout, self._count, lambda _: ComputedPage(partial(_fill, values)))


def _fill(values: Tensors, page: Tensors) -> None:
    for name, tensor in page.items():
        tensor.copy_(values[name])
