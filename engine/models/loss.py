"""The language-model loss in chunks, so that a batch's logits never exist at once."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import MoeCausalLMOutputWithPast

from pagemoe.kernels.precision import at_least_fp32
from pagemoe.memory.needs import LOSS_CHUNK_ELEMENTS
from pagemoe.models.recompute import checkpointed
from pagemoe.models.shells import with_forward
from pagemoe.models.tiled_loss import Squash, tiled_loss
from pagemoe.pager import interrupts
from pagemoe.pager.errors import PagemoeError
from pagemoe.torch_internals import hook_tables, transforms_active, with_children

IGNORED = -100
_LEAST_CHUNK = 32
_SMALL = 2.0**-20


def targets_of(arguments: dict[str, Any]) -> Tensor | None:
    """The token that should follow each position, from a batch's `shift_labels` or `labels`."""
    shifted, labels = arguments.get("shift_labels"), arguments.get("labels")
    if isinstance(shifted, Tensor):
        return shifted
    return F.pad(labels[..., 1:], (0, 1), value=IGNORED) if isinstance(labels, Tensor) else None


class _Replay(nn.Module):
    """Stands in for the backbone, and answers with hidden states that it already gave."""

    def __init__(self, output: Any) -> None:
        super().__init__()
        self.output = output

    def forward(self, *args: Any, inputs_embeds: Tensor, **kwargs: Any) -> Any:
        return type(self.output)(last_hidden_state=inputs_embeds)


class Head:
    """Hidden states to logits through the family's own forward, which may scale or cap them."""

    def __init__(self, model: PreTrainedModel, stock_forward: Callable[..., Any], backbone_output: Any) -> None:
        self._shell = with_children(model, {model.base_model: _Replay(backbone_output)})
        self._forward, self.linear = stock_forward, model.get_output_embeddings()

    def __call__(self, hidden: Tensor) -> Tensor:
        return self._through(self._shell, hidden)

    def _through(self, shell: nn.Module, hidden: Tensor) -> Tensor:
        return self._forward(shell, inputs_embeds=hidden, output_router_logits=False, return_dict=True).logits

    def squash(self) -> Squash | None:
        """What the forward does after a plain linear head, found by trying it. None if it does anything else."""
        patch = getattr(vars(self.linear).get("forward"), "func", vars(self.linear).get("forward"))
        if type(self.linear) is not nn.Linear or any(hook_tables(self.linear)):
            return None
        if patch is not None and not patch.__module__.startswith("pagemoe."):
            return None
        hidden = torch.linspace(-9, 9, self.linear.in_features, device="cpu")[None, None]
        raw, given = torch.linspace(-90, 90, self.linear.out_features, dtype=torch.float64, device="cpu"), []
        raw[0], raw[1] = _SMALL, 1 / _SMALL**2

        def project(rows: Tensor) -> Tensor:
            given.append(rows)
            return raw.clone()[None, None]

        stub = with_forward(self.linear, project)
        try:
            with torch.no_grad():
                found = self._through(with_children(self._shell, {self.linear: stub}), hidden).double().flatten()
            scale, top = float(found[0]) / _SMALL, float(found[1])
            squash = Squash(scale, top if top < scale / _SMALL else None)
            is_exact = torch.equal(given[0], hidden) and torch.allclose(found, squash.apply_(raw), rtol=1e-6, atol=1e-6)
        except (RuntimeError, IndexError):  # it uses weights of its own, or another width
            return None
        return squash if is_exact else None


def summed_loss(head: Head, hidden: Tensor, targets: Tensor, vocabulary: int) -> Tensor:
    def chunk_loss(rows: Tensor, wanted: Tensor) -> Tensor:
        interrupts.check()
        logits = head(rows[None])[0]
        return F.cross_entropy(logits.to(at_least_fp32(logits.dtype)), wanted, ignore_index=IGNORED, reduction="sum")

    if targets.shape != hidden.shape[:-1]:
        raise PagemoeError(f"the labels have shape {list(targets.shape)}, but the input has {list(hidden.shape[:-1])}")
    rows, targets = hidden.flatten(0, -2), targets.to(hidden.device).flatten()
    size = max(_LEAST_CHUNK, LOSS_CHUNK_ELEMENTS // vocabulary)
    if len(rows) <= size or transforms_active():
        return chunk_loss(rows, targets)
    labelled = (targets != IGNORED).nonzero()[:, 0]
    rows, targets = rows[labelled], targets[labelled]
    if ((targets < 0) | (targets >= vocabulary)).any():
        raise PagemoeError(f"a label must be {IGNORED} or a token below {vocabulary}")
    if (squash := head.squash()) is not None:
        return tiled_loss(rows, head.linear.weight, head.linear.bias, targets, squash)
    total = rows.new_zeros((), dtype=at_least_fp32(rows.dtype))
    for chunk in zip(rows.split(size), targets.split(size), strict=True):
        total = total + checkpointed(head.linear.weight, chunk_loss, *chunk)
    return total


class LossOutput(MoeCausalLMOutputWithPast):
    """An output whose `logits` are computed only if somebody reads them."""

    def defer_logits(self, compute: Callable[[], Tensor], hidden: Tensor) -> None:
        """`hidden` is what they would be made from. By it, a loss on the logits can be traced to this pass."""
        self.__dict__.update(_compute_logits=compute, _hidden=hidden)

    def _settle(self) -> None:
        compute = self.__dict__.get("_compute_logits")
        if compute is not None:
            self.logits = compute()
            del self.__dict__["_compute_logits"]
            for key in [key for key in self if key not in ("loss", "aux_loss", "logits")]:
                self.move_to_end(key)

    def __getattribute__(self, name: str) -> Any:
        if name in ("logits", "to_tuple", "keys", "values", "items"):
            self._settle()
        return super().__getattribute__(name)

    def __getitem__(self, key: Any) -> Any:
        return self.loss if key in ("loss", 0) else super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self.logits if key == "logits" else super().get(key, default)

    def __iter__(self) -> Iterator[str]:
        self._settle()
        return super().__iter__()

    def __contains__(self, key: object) -> bool:
        return key == "logits" or super().__contains__(key)
