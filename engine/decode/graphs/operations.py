"""The operations that blocks are made of on a GPU: sums, norms, products and routers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from triton import cdiv
from triton import next_power_of_2 as pad

from pagemoe.decode.blocks import Norm, Router
from pagemoe.decode.graphs.device import Device
from pagemoe.decode.graphs.program import Program, Value
from pagemoe.kernels.projection import Activation, Gating, Projection
from pagemoe.kernels.triton import pointwise, products


@dataclass(eq=False)
class Pending:
    """`base + factor * sum(weights * rows)`, which the norm that follows can compute on its way."""

    base: Value | None
    rows: Value
    weights: Value | None = None
    factor: float = 1.0
    summed: Value | None = None  # once it has been

    @property
    def terms(self) -> int:
        return self.weights.width if self.weights else 1


Flow = Value | Pending


class Operations:
    """Sums between blocks are in fp32. What a product takes and gives has the model's dtype, as in its modules."""

    def __init__(self, device: Device, where: torch.device, dtype: torch.dtype) -> None:
        self.program, self.device, self.dtype = Program(where), device, dtype

    def apply(self, function: Callable[..., object], width: int, *inputs: Value | None, dtype: Any = None) -> Value:
        """`function` is given the output first."""
        self.program.call(function, y := Value(width, dtype or self.dtype), *inputs)
        return y

    def solid(self, x: Flow) -> Value:
        if isinstance(x, Pending) and x.summed is None:
            self._add_norm(x, None, None)
        return x if isinstance(x, Value) else x.summed  # type: ignore[return-value]

    def add(self, x: Flow, y: Flow, factor: float = 1.0) -> Pending:
        if factor == 1 and _is_bare(x):
            x, y = y, x
        if isinstance(y, Pending) and _is_bare(y):
            return Pending(self.solid(x), y.rows, y.weights, y.factor * factor)
        return Pending(self.solid(x), self.solid(y), None, factor)

    def norm(self, norm: Norm, x: Flow) -> Value:
        if isinstance(x, Pending) and (x.summed is not None or x.rows.width != norm.size * x.terms):
            x = self.solid(x)
        y = Value(x.width if isinstance(x, Value) else norm.size, self.dtype)
        gains = norm.size if norm.gain is None else len(norm.gain)
        assert y.width % gains == gains % norm.size == 0, "a block's sizes do not agree"
        self._add_norm(x, norm, y)
        return y

    def project(self, projection: Projection, given: Flow, *, wide: bool = False) -> Value:
        """A `wide` result is in fp32."""
        matrix, bias, x = projection.matrix, projection.bias, self.solid(given)
        assert x.width == projection.inputs, "a block's sizes do not agree"
        by_library = matrix.format is None and not wide and matrix.data.dtype == self.dtype

        def multiply(y: Tensor, x: Tensor) -> None:
            if not by_library:
                products.multiply(matrix, x, y, tile=self.device.tiles.matrix, launch=self.device.launch)
                y = y if bias is None else y.add_(bias)
            elif bias is None:
                torch.mm(x.to(y.dtype), matrix.data.T, out=y)
            else:
                torch.addmm(bias.to(y.dtype), x.to(y.dtype), matrix.data.T, out=y)
            if adapter := projection.adapter:
                y.add_(x.float() @ adapter.down.float().T @ adapter.up.float().T, alpha=adapter.scale)

        return self.apply(multiply, projection.outputs, x, dtype=torch.float32 if wide else None)

    def activate(self, activation: Activation, parts: list[Value]) -> Value:
        """`parts` is the gate and its value, or one row that holds any of both."""
        assert activation.gating != Gating.INTERLEAVED and len({part.width for part in parts}) == 1
        width, step = sum(p.width for p in parts) // (1 + bool(activation.gating)), self.device.tiles.values
        constants = pointwise.activation_constants(activation) | {
            "STRIDE": parts[0].width,
            "WIDTH": width,
            "STEP": step,
        }

        def launch(y: Tensor, *parts: Tensor) -> None:
            ends = parts[0], parts[-1][:, -width:], y
            self.device.launch(pointwise.activate_kernel, (len(y), cdiv(width, step)), *ends, **constants)

        return self.apply(launch, width, *parts)

    def route(self, router: Router, logits: Value, choices: Tensor, weights: Value | None) -> None:
        size = logits.width // router.groups
        constants = {"SIGMOID": router.sigmoid, "RENORMALISE": router.renormalise, "TOP_GROUPS": router.top_groups}
        for name, value in (("GROUPS", router.groups), ("SIZE", size), ("TOP_K", router.top_k)):
            constants |= {name: value, f"{name}_PAD": pad(value)}
        numbers, rank = (float(router.epsilon), float(router.factor)), min(router.group_rank, size)

        def launch(logits: Tensor, weights: Tensor | None) -> None:
            given = logits, router.choice_bias, router.expert_factors, choices, weights, *numbers
            self.device.launch(
                pointwise.route_kernel, (len(logits),), *given, GROUP_RANK=rank, **constants, num_warps=1
            )

        self.program.call(launch, logits, weights)

    def _add_norm(self, x: Flow, norm: Norm | None, y: Value | None) -> None:
        operands: tuple[Value | None, ...]
        if isinstance(x, Pending):
            x.summed = Value(x.rows.width // x.terms, torch.float32)
            assert x.base is None or x.base.width == x.summed.width, "a block's sizes do not agree"
            operands, width, terms, factor = (x.base, x.rows, x.weights, x.summed), x.summed.width, x.terms, x.factor
        else:
            operands, width, terms, factor = (x, None, None, None), x.width, 0, 0.0
        norm = norm or Norm(size=width, epsilon=0.0, gain=None)
        gains, numbers = 1 if norm.gain is None else len(norm.gain) // norm.size, (factor, norm.epsilon, norm.offset)
        launch = partial(self.device.launch, TERMS=terms, WIDTH=norm.size, GAINS=gains, PAD=pad(norm.size))

        def add_norm(*tensors: Tensor | None) -> None:
            *ends, normed = tensors
            rows = len(next(t for t in ends if t is not None)) * (width // norm.size)
            launch(pointwise.add_norm_kernel, (rows,), *ends, norm.gain, normed, *map(float, numbers))

        self.program.call(add_norm, *operands, y)


def _is_bare(x: Flow) -> bool:
    return isinstance(x, Pending) and x.base is None and x.summed is None
