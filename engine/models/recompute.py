"""Gradient checkpointing whose recompute makes the same routing choices as the forward pass."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from pagemoe.experts.pager import ExpertPager
from pagemoe.kernels.precision import needs_widening
from pagemoe.models.widening import Widening
from pagemoe.torch_internals import transforms_active

_MOST_CHOICES = 64  # a wider top-k is sparse attention, not routing, and too large to keep


@contextmanager
def precision_for(like: Tensor) -> Iterator[None]:
    """Autocast, which trainers turn on by default, would narrow the widened products again."""
    with ExitStack() as stack:
        if needs_widening(like.dtype, like.device):
            if torch.is_autocast_enabled("cpu"):
                stack.enter_context(torch.autocast("cpu", enabled=False))
            stack.enter_context(Widening())
        yield


def checkpointed(like: Tensor, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function` keeping only its inputs. `like` has the model's dtype and device."""
    # torch.func refuses the saved-tensor hooks that checkpointing is made of.
    if not torch.is_grad_enabled() or transforms_active():
        return function(*args, **kwargs)
    return checkpoint(_repeatable(like, function, kwargs), *args, use_reentrant=False)


def _repeatable(like: Tensor, function: Callable[..., Any], kwargs: dict[str, Any]) -> Callable[..., Any]:
    choices: list[Tensor] = []

    def run(*args: Any) -> Any:
        with precision_for(like), _Choices(choices):
            return function(*args, **kwargs)

    return run


def checkpointed_layer(
    pager: ExpertPager, like: Tensor, function: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """`checkpointed` for a decoder layer, unless the plan has room for its activations.

    Micro-batches are interleaved here, and the layer's input may wait on the host.
    """
    if not torch.is_grad_enabled() or transforms_active():
        return function(*args, **kwargs)
    if (interleaver := pager.step.interleaver) is not None:
        interleaver.pause()
    with pager.cache.in_use():
        offload = pager.cache.offload
        # Experts that were frozen get their pools only as backward begins, and perhaps from this room.
        room = None if like.requires_grad and pager.cache.frozen else pager.cache.planner.keep_layer()
    if room is not None:
        with saved_tensors_hooks(lambda tensor: (tensor.detach(), room), itemgetter(0)):
            output = _repeatable(like, function, kwargs)(*args)
    else:
        with offload.of(args[0]) if offload is not None and args and isinstance(args[0], Tensor) else nullcontext():
            output = checkpointed(like, function, *args, **kwargs)
    first = output[0] if isinstance(output, tuple | list) else output
    if interleaver is not None and first.requires_grad:
        # This runs when the layer above has finished its backward and freed what it recomputed.
        first.register_hook(lambda _: interleaver.pause())
    return output


class _Choices(TorchFunctionMode):
    """Records the indices of each top-k on its first run, and replays them on later ones.

    A tie broken the other way would pair one routing's gradients with another's activations.
    """

    def __init__(self, choices: list[Tensor]) -> None:
        super().__init__()
        self._choices, self._position = choices, 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is not torch.topk and func is not Tensor.topk:
            return func(*args, **kwargs)
        call = dict(zip(("input", "k", "dim"), args, strict=False)) | kwargs
        if call["k"] > _MOST_CHOICES:
            return func(*args, **kwargs)
        if self._position == len(self._choices):
            with torch.no_grad():
                self._choices.append(func(*args, **kwargs).indices)
        indices = self._choices[self._position]
        self._position += 1
        return torch.return_types.topk((call["input"].gather(call.get("dim", -1), indices), indices.clone()))
