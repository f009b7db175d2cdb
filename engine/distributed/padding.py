"""Telling a built model's experts which tokens are padding. Only the model is given the attention mask."""

from typing import Any

from torch import Tensor

from pagemoe.experts.parallel import PADDED
from pagemoe.models.loss import IGNORED, targets_of
from pagemoe.models.paged import PagedModel
from pagemoe.torch_internals import transforms_active


class Padding:
    """Lanes leave padding out, and so does a rank that has nothing else.

    Other ranks compute it as one process does: an expert that only padding chose is still stepped there.
    """

    def __init__(self, *, always: bool) -> None:
        self._always = always
        self._given: Tensor | None = None  # for the call of the model that is under way
        self._current: Tensor | None = None  # for the pass through its layers, forward or backward

    def watch(self, model: PagedModel) -> None:
        model.register_forward_pre_hook(self._read, with_kwargs=True)
        model.register_forward_hook(self._forget, always_call=True)
        model.base_model.register_forward_pre_hook(self._begin)
        model.base_model.register_forward_hook(self._keep_for_backward)

    def mark(self, index: Tensor) -> Tensor:
        """`index` has a row for each token, or for each assignment where a norm follows the experts."""
        if self._current is None or len(index) % len(self._current):
            return index
        return index.masked_fill(self._current.repeat_interleave(len(index) // len(self._current))[:, None], PADDED)

    def _read(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        arguments = dict(zip(("input_ids", "attention_mask"), args, strict=False)) | kwargs
        mask, tokens = arguments.get("attention_mask"), arguments.get("input_ids")
        tokens = arguments.get("inputs_embeds") if tokens is None else tokens
        if not isinstance(mask, Tensor) or mask.dim() != 2 or tokens is None or tokens.dim() < 2:
            return
        if transforms_active():
            return
        padded = mask[:, -tokens.shape[1] :] == 0  # with a KV cache, the mask also covers earlier tokens
        if (targets := targets_of(arguments)) is not None and targets.shape == padded.shape:
            padded &= targets.to(padded.device) == IGNORED
        if padded.any() and (self._always or padded.all()):
            self._given = padded.reshape(-1)

    def _forget(self, *_: Any) -> None:
        self._given = None

    def _begin(self, *_: Any) -> None:
        self._current = self._given

    def _keep_for_backward(self, _: Any, __: Any, output: Any) -> None:
        """Another forward pass may come between this one and its backward."""
        padded = self._current
        if output[0].requires_grad:
            output[0].register_hook(lambda _: setattr(self, "_current", padded))
