"""Taking a stock module apart, and the parts that all blocks have: projections, norms and activations."""

import re
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from pagemoe.decode.blocks import Norm
from pagemoe.kernels.matrix import KINDS, Matrix
from pagemoe.kernels.projection import Activation, Adapter, Projection, activation_like
from pagemoe.models.lora import LoraLinear
from pagemoe.torch_internals import is_persistent

_CLAMPS = re.compile("clip|clamp|softcap|swiglu_limit|^limit$")  # a check's values may be too small to show these


class Unknown(Exception):
    """The module is not a block that can be described."""


class Parts:
    """A module's children and tensors. A description must `take` every one that holds a weight."""

    def __init__(self, module: nn.Module) -> None:
        buffers = ((name, b) for name, b in module.named_buffers(recurse=False) if is_persistent(module, name))
        self.left: dict[str, Any] = dict(
            chain(module.named_children(), module.named_parameters(recurse=False), buffers)
        )
        if any(_CLAMPS.search(name) and type(value) in (int, float) for name, value in vars(module).items()):
            raise Unknown

    def take(self, *names: str) -> Any:
        if (part := self.optional(*names)) is None:
            raise Unknown
        return part

    def optional(self, *names: str) -> Any:
        part = next((self.left.pop(name) for name in names if name in self.left), None)
        return vector(part) if isinstance(part, Tensor) else None if isinstance(part, nn.Identity) else part

    def projection(self, *names: str) -> Projection:
        return projection(self.take(*names))

    def optional_projection(self, *names: str) -> Projection | None:
        return None if (linear := self.optional(*names)) is None else projection(linear)

    def optional_norm(self, *names: str, size: int) -> Norm | None:
        return None if (module := self.optional(*names)) is None else norm(module, size)

    def finish(self) -> None:
        for part in self.left.values():
            if isinstance(part, Tensor) or next(part.parameters(), None) is not None:
                raise Unknown


def vector(tensor: Tensor) -> Tensor:
    if tensor.dtype not in KINDS or not tensor.is_contiguous():
        raise Unknown
    return tensor.detach()


def projection(linear: Any) -> Projection:
    ours = type(linear).__module__.startswith("pagemoe.")
    if not (type(linear) is nn.Linear or (ours and issubclass(type(linear), nn.Linear))):
        raise Unknown
    matrix = linear.matrix if hasattr(linear, "matrix") else Matrix(vector(linear.weight))
    adapted = isinstance(linear, LoraLinear)
    adapter = Adapter(vector(linear.lora_A), vector(linear.lora_B), linear.lora_scale) if adapted else None
    return Projection(matrix, None if linear.bias is None else vector(linear.bias), adapter)


def norm(module: Any, size: int, *, gated: bool = False) -> Norm:
    """`size` is that of a norm which has no gain."""
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if "RMSNorm" not in type(module).__name__ or not isinstance(epsilon, float):
        raise Unknown
    parts = Parts(module)
    gain = parts.optional("weight")
    parts.finish()
    if gain is None:
        return Norm(module=module, size=size, epsilon=epsilon, gain=None)
    if gain.dim() != 1:
        raise Unknown
    size = getattr(module, "group_size", None) or len(gain)
    return Norm(module=module, size=size, epsilon=epsilon, gain=gain, offset=0.0 if gated else _offset(module, gain))


def _offset(module: nn.Module, gain: Tensor) -> float:
    """Some families keep the gain less one. Large equal inputs come out as the gain that is really used."""
    output = module.forward(torch.full((1, len(gain)), 1e3, dtype=torch.float32, device=gain.device))
    return float((output - gain).mean() > 0.5)


def activation(function: Any) -> Activation:
    if (found := activation_like(function, 64)) is None:
        raise Unknown
    return found
