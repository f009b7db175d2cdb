"""Trunk modules whose weights stay quantised. They are frozen, and gradients pass through them to any adapters.

A module's `weight` is left with no rows, so that using it directly fails loudly.
"""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pagemoe.checkpoint.stored import StoredMatrix, blank
from pagemoe.kernels.matrix import Matrix
from pagemoe.kernels.precision import needs_widening
from pagemoe.quant.formats import Format

_BUFFERS = ("weight_data", "weight_scales", "weight_extra")


class QuantisedWeight(nn.Module):
    """The format's tensors are buffers of bytes, which a change of the model's dtype leaves alone."""

    format: Format
    dtypes: list[torch.dtype]

    @property
    def matrix(self) -> Matrix:
        parts = zip(_BUFFERS, self.dtypes, strict=False)
        return Matrix.of(self.format, [getattr(self, name).view(dtype) for name, dtype in parts])


class QuantisedLinear(QuantisedWeight, nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, self.in_features)
        y = _Product.apply(rows, self.matrix) if rows.requires_grad else self.matrix.apply(rows)
        y = y.to(input.dtype).view(*input.shape[:-1], self.out_features)
        return y if self.bias is None else y + self.bias


class QuantisedEmbedding(QuantisedWeight, nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        rows = Matrix.of(self.format, [part.index_select(0, input.flatten()) for part in self.matrix.tensors])
        return rows.dense(self.weight.dtype).view(*input.shape, self.embedding_dim)


class _Product(torch.autograd.Function):
    """Backward dequantises again, so autograd holds no dense weights."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, matrix: Matrix) -> Tensor:
        return matrix.apply(x.detach())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Matrix], output: Tensor) -> None:
        ctx.matrix = inputs[1]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        wide = dy.float() if needs_widening(dy.dtype, dy.device) else dy
        return ctx.matrix.pull(wide).to(dy.dtype), None


@functools.cache
def quantised_class(own: type) -> type:
    """A subclass keeps its own forward, such as an embedding's scaling or an adapter, around the quantised one."""
    base = QuantisedEmbedding if issubclass(own, nn.Embedding) else QuantisedLinear
    return base if issubclass(base, own) else type(f"Quantised{own.__name__}", (own, base), {})


def convert_modules(model: nn.Module, matrices: Mapping[str, StoredMatrix]) -> None:
    """Read these modules' weights. Tied modules go on sharing theirs."""
    loaded: dict[StoredMatrix, tuple[list[Tensor], list[torch.dtype], nn.Parameter]] = {}
    for name, matrix in matrices.items():
        module: Any = model.get_submodule(name)
        if matrix not in loaded:
            parts = list(matrix.read())
            empty = torch.empty((0, matrix.shape[1]), dtype=module.weight.dtype, device=parts[0].device)
            loaded[matrix] = [p.view(torch.uint8) for p in parts], [p.dtype for p in parts], nn.Parameter(empty, False)
        module.__class__, module.format = quantised_class(module.__class__), matrix.format
        buffers, module.dtypes, module.weight = loaded[matrix]
        for buffer, part in zip(_BUFFERS, buffers, strict=False):
            module.register_buffer(buffer, part)


def with_blanks(model: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A state dict as the stock model's, in which a blank stands for each quantised weight."""
    found = {}
    for key, tensor in state.items():
        owner, _, name = key.rpartition(".")
        module = model.get_submodule(owner)
        if not isinstance(module, QuantisedWeight) or name not in ("weight", *_BUFFERS):
            found[key] = tensor
        elif name == "weight":
            found[key] = blank(module.matrix.shape, tensor.dtype)
    return found
