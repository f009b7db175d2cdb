"""Noticing `zero_grad`. torch gives it no hook and applies it only to parameters, which pages are not."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pagemoe.torch_internals import no_subclass_functions

_ZEROING = ("zero_", "fill_", "_foreach_zero_")


class _Receipt(Tensor):
    """A `.grad` that stands for gradients kept elsewhere. So does any tensor of its shape that is computed from it."""

    valid = True

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, first = func.__name__, args[0] if args else None
        if func in (Tensor.detach, Tensor.data.__get__):  # type: ignore[attr-defined]
            return first  # so that zeroing an alias counts
        for tensor in (first if isinstance(first, list | tuple) else [first]) if name in _ZEROING else ():
            if isinstance(tensor, cls):
                tensor.valid = False
        receipts = [value for value in (*args, *(kwargs or {}).values()) if isinstance(value, cls) and value.valid]
        with no_subclass_functions():
            result = func(*args, **kwargs or {})
            derived = type(result) is Tensor and any(result.shape == receipt.shape for receipt in receipts)
        return result.as_subclass(cls) if derived and "zeros" not in name else result

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As a plain tensor, or `torch.load` would refuse a file of gradients."""
        return self.as_subclass(Tensor).__reduce_ex__(protocol)


class GradientFlag:
    """Raised while a layer has gradients, until any `zero_grad` reaches `parameter`."""

    def __init__(self, parameter: nn.Parameter) -> None:
        self.parameter, self._raised, self._hooked = parameter, False, False

    @property
    def raised(self) -> bool:
        self._look()
        return self._raised

    def set(self, raised: bool) -> None:
        self._raised = raised
        self.parameter.grad = torch.zeros_like(self.parameter).as_subclass(_Receipt) if raised else None
        if self.parameter.requires_grad and not self._hooked:
            # A penalty on the parameters gives this one a gradient too, which may replace its `.grad`.
            self._hooked = True
            self.parameter.register_hook(self._look)
            self.parameter.register_post_accumulate_grad_hook(lambda _: self.set(self._raised))

    def _look(self, *_: Tensor) -> None:
        self._raised = self._raised and isinstance(self.parameter.grad, _Receipt) and self.parameter.grad.valid
