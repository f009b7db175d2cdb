"""Projections and activations as every back end reads them: the two parts of an MLP, and so of an expert."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from pagemoe.kernels.matrix import Matrix


@dataclass(frozen=True, eq=False)
class Adapter:
    """Adds `scale * x @ down.T @ up.T`."""

    down: Tensor  # [rank, in]
    up: Tensor  # [out, rank]
    scale: float


@dataclass(frozen=True, eq=False)
class Projection:
    """`x @ matrix.T + bias`, with any adapter left unmerged."""

    matrix: Matrix
    bias: Tensor | None = None
    adapter: Adapter | None = None

    @property
    def outputs(self) -> int:
        return self.matrix.shape[0]

    @property
    def inputs(self) -> int:
        return self.matrix.shape[1]

    def rows(self, start: int, count: int) -> "Projection":
        """The projection onto some of the outputs. Each row of the matrix must have scales of its own."""
        part, format = slice(start, start + count), self.matrix.format
        tensors = [tensor[part] for tensor in self.matrix.tensors]
        matrix = Matrix(tensors[0]) if format is None else Matrix.of(format, tensors)
        adapter = self.adapter and replace(self.adapter, up=self.adapter.up[part])
        return Projection(matrix, None if self.bias is None else self.bias[part], adapter)


class Curve(IntEnum):
    SWISH, GELU, GELU_TANH, RELU, RELU_SQUARED = range(5)


class Gating(IntEnum):
    """Where the gate and the value that it multiplies lie in the first projection's output."""

    NONE, HALVES, INTERLEAVED = range(3)


@dataclass(frozen=True, kw_only=True)
class Activation:
    """`curve(min(gate, limit)) * (clamp(up, -limit, limit) + shift)`, or without a gate just the curve."""

    curve: Curve = Curve.SWISH
    gating: Gating = Gating.NONE
    slope: float = 1.0  # of the swish's sigmoid
    limit: float = float("inf")
    shift: float = 0.0

    def __call__(self, x: Tensor) -> Tensor:
        curves: dict[Curve, Callable[[Tensor], Tensor]] = {
            Curve.SWISH: lambda gate: gate * torch.sigmoid(self.slope * gate),
            Curve.GELU: F.gelu,
            Curve.GELU_TANH: partial(F.gelu, approximate="tanh"),
            Curve.RELU: F.relu,
            Curve.RELU_SQUARED: lambda gate: F.relu(gate).square(),
        }
        if self.gating == Gating.NONE:
            return curves[self.curve](x)
        gate, up = x.chunk(2, -1) if self.gating == Gating.HALVES else (x[..., ::2], x[..., 1::2])
        return curves[self.curve](gate.clamp(max=self.limit)) * (up.clamp(-self.limit, self.limit) + self.shift)


def activation_like(function: Callable[[Tensor], Tensor], width: int) -> Activation | None:
    """The activation that computes what `function` does on rows of this width, if there is one.

    It is found by trial, on values of every size, so that no clamp goes unseen.
    """
    noise = torch.randn(4, width, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    x = noise * torch.tensor([[1.0], [3.0], [30.0], [1e5]], dtype=torch.float32, device="cpu")
    try:
        expected = function(x.clone())
    except Exception:  # a family's own code may need more than its input
        return None
    for candidate in _candidates(getattr(function, "__self__", function), gated=expected.shape != x.shape):
        found = candidate(x)
        if found.shape == expected.shape and torch.allclose(found, expected.float(), rtol=1e-5, atol=1e-5):
            return candidate
    return None


def _candidates(owner: object, *, gated: bool) -> Iterator[Activation]:
    numbers = {
        name: float(value) for name, value in getattr(owner, "__dict__", {}).items() if type(value) in (int, float)
    }
    slopes = [1.0, *(value for name, value in numbers.items() if name.endswith("alpha"))]
    limits = [float("inf"), *(value for name, value in numbers.items() if name.endswith("limit"))]
    gatings, shifts = ((Gating.HALVES, Gating.INTERLEAVED), (0.0, 1.0)) if gated else ((Gating.NONE,), (0.0,))
    for curve, gating, slope, limit, shift in product(Curve, gatings, slopes, limits, shifts):
        if slope == 1 or curve == Curve.SWISH:
            yield Activation(curve=curve, gating=gating, slope=slope, limit=limit, shift=shift)
