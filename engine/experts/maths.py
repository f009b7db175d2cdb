"""What one expert computes, forward and backward, on the tensors of its page."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pagemoe.kernels.adapters import add_update
from pagemoe.kernels.matrix import Matrix
from pagemoe.kernels.precision import add_into, add_product, at_least_fp32, product
from pagemoe.pager.header import Spec
from pagemoe.pager.layout import Tensors
from pagemoe.pager.pool import Page
from pagemoe.quant.formats import Format, LayerFormat, format_for

Activation = Callable[[Tensor], Tensor]
# A projection's other tensors are named by a suffix. A is [rank, in] and B is [out, rank], as in PEFT.
BIAS, LORA_A, LORA_B = "_bias", "_lora_A", "_lora_B"


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up


class RowGradients(NamedTuple):
    inputs: Tensor  # [rows, hidden]
    scales: Tensor  # [rows]


@dataclass(frozen=True, kw_only=True)
class ExpertMaths:
    """`last(activation(first(x)))`, or `last(x)` alone for a linear expert.

    Backward is written out, so that autograd never holds a view of a slot.
    """

    first: str | None
    last: str
    activation: Activation = swiglu
    transposed: bool = False  # weights are stored [in, out]
    lora_scale: float = 0.0
    formats: tuple[Format | None, ...] = ()  # of each projection's weights, if any is quantised

    @property
    def projections(self) -> tuple[str, ...]:
        return (self.first, self.last) if self.first else (self.last,)

    @property
    def quantised(self) -> Format | None:
        """The first format, if there is any."""
        return next(filter(None, self.formats), None)

    def format_of(self, name: str) -> Format | None:
        return self.formats[self.projections.index(name)] if self.formats else None

    def with_format(self, format: LayerFormat) -> "ExpertMaths":
        formats = tuple(format_for(format, name) for name in self.projections)
        return replace(self, formats=formats if any(formats) else ())

    def quantised_tensors(self) -> list[str]:
        """The names of those of a page's tensors that belong to a format."""
        formats = zip(self.projections, self.formats, strict=False)
        return [name + suffix for name, format in formats if format for suffix in format.suffixes]

    def shape(self, specs: Mapping[str, Spec], name: str) -> tuple[int, int]:
        """A projection's outputs and inputs."""
        if format := self.format_of(name):
            return format.shape(specs[name])
        rows, columns = specs[name].shape
        return (columns, rows) if self.transposed else (rows, columns)

    def matrix(self, page: Tensors, name: str) -> Matrix:
        if format := self.format_of(name):
            return Matrix.of(format, [page[name + suffix] for suffix in format.suffixes])
        return Matrix(page[name].T if self.transposed else page[name])

    def forward(self, page: Tensors, x: Tensor) -> Tensor:
        if self.first:
            x = self.activation(self._project(page, self.first, x))
        return self._project(page, self.last, x)

    def backward(self, page: Tensors, x: Tensor, dy: Tensor, scales: Tensor, gradient: Page | None) -> RowGradients:
        """Gradients of `sum(dy * scales[:, None] * forward(x))`. Those of the page are added to `gradient`."""
        low: Any = self._lowered(page, self.first, x) if self.first else None
        inner, pull_back = self.activate(self._project(page, self.first, x, low)) if self.first else (x, None)
        d_inner, d_low = self._pull(page, self.last, dy)
        # <dy, y> = <dy @ W, inner> + <dy, bias>, which saves computing y again.
        wide = at_least_fp32(x.dtype)
        d_scales = torch.linalg.vecdot(d_inner.to(wide), inner.to(wide))
        if self.last + BIAS in page:
            d_scales += dy.to(wide) @ page[self.last + BIAS].to(wide)
        scales = scales.to(x.dtype).unsqueeze(1)
        d_inner *= scales
        adapts = gradient is not None and self.last + LORA_A in gradient.tensors
        if gradient is not None and adapts:  # the scales go on the thin side
            scaled = self._lowered(page, self.last, inner) * scales, d_low * scales
            self._add_to_adapter(self.last, inner, dy, *scaled, gradient)
        elif gradient is not None:
            self._accumulate(self.last, inner, dy * scales, gradient)
        if self.first is None or pull_back is None:
            return RowGradients(d_inner, d_scales)
        dx, d_low = self._pull(page, self.first, d_first := pull_back(d_inner))
        if gradient is not None and adapts:
            self._add_to_adapter(self.first, x, d_first, low, d_low, gradient)
        elif gradient is not None:
            self._accumulate(self.first, x, d_first, gradient)
        return RowGradients(dx, d_scales)

    def merged(self, page: Tensors, dtype: torch.dtype) -> Tensors:
        """The page as the stock model holds it: dequantised, and with any adapters folded in."""
        scales = set(self.quantised_tensors()) - set(self.projections)
        weights = {name: t for name, t in page.items() if name not in scales and not name.endswith((LORA_A, LORA_B))}
        for name in self.projections if self.lora_scale or self.quantised else ():
            matrix = self.matrix(page, name)
            weight = matrix.dense(at_least_fp32(dtype)) if matrix.format else matrix.data
            if self.lora_scale:
                weight = weight + self.lora_scale * (page[name + LORA_B] @ page[name + LORA_A])
            weights[name] = (weight.T if self.transposed else weight).to(dtype)
        return weights

    def activate(self, h: Tensor) -> tuple[Tensor, Activation]:
        """The activation, and the function that takes its gradient back to `h`."""
        if self.activation is swiglu:
            gate, up = h.chunk(2, dim=-1)
            soft = F.silu(gate)
            return soft * up, lambda d: torch.cat([torch.ops.aten.silu_backward(d * up, gate), d * soft], dim=-1)
        with torch.enable_grad():
            inner = self.activation(h.requires_grad_())
        return inner.detach(), lambda d: torch.autograd.grad(inner, h, d)[0]

    def _lowered(self, page: Tensors, name: str, x: Tensor) -> Any:
        """`x` through the first half of the projection's adapter, if it has one."""
        return product(x, page[name + LORA_A].T) if self.lora_scale else None

    def _project(self, page: Tensors, name: str, x: Tensor, low: Tensor | None = None) -> Tensor:
        y = self.matrix(page, name).apply(x)
        if name + BIAS in page:
            y += page[name + BIAS]
        if self.lora_scale:
            down, up = page[name + LORA_A], page[name + LORA_B]
            if low is not None or not add_update(y, x, down, up, self.lora_scale):
                y.addmm_(product(x, down.T) if low is None else low, up.T.to(x.dtype), alpha=self.lora_scale)
        return y

    def _pull(self, page: Tensors, name: str, dy: Tensor) -> tuple[Tensor, Any]:
        """The gradient of the input, and before its scale that of the middle of any adapter."""
        dx = self.matrix(page, name).pull(dy)
        if not self.lora_scale:
            return dx, None
        d_low = product(dy, page[name + LORA_B])
        return dx.addmm_(d_low, page[name + LORA_A].to(dy.dtype), alpha=self.lora_scale), d_low

    def _accumulate(self, name: str, x: Tensor, dy: Tensor, gradient: Page) -> None:
        into, fresh = gradient.tensors, gradient.fresh
        if name in into:
            add_product(into[name], *((x.T, dy) if self.transposed else (dy.T, x)), fresh=fresh)
        if name + BIAS in into:
            add_into(into[name + BIAS], dy.sum(0), fresh=fresh)

    def _add_to_adapter(self, name: str, x: Tensor, dy: Tensor, low: Tensor, d_low: Tensor, gradient: Page) -> None:
        add_product(gradient.tensors[name + LORA_A], (d_low * self.lora_scale).T, x, fresh=gradient.fresh)
        add_product(gradient.tensors[name + LORA_B], dy.T, low * self.lora_scale, fresh=gradient.fresh)
