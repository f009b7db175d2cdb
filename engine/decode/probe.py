"""What the stock modules make of one token, block by block, for a runner to be checked against.

They run in fp32 on a shadow of the model, which shares its matrices. Gains and biases are random there, so that none
hides a term by being one or zero, and the experts are a cheap function of their number, so that no page is read.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pagemoe.checkpoint import internals
from pagemoe.decode.describe.decoder import text_stack
from pagemoe.experts.module import ExpertsModule
from pagemoe.kernels.matrix import Matrix
from pagemoe.models.paged import PagedModel
from pagemoe.torch_internals import is_persistent, unhooked_copy, unshare_tensors

_HALVES = (torch.bfloat16, torch.float16)
_CASTS = frozenset({Tensor.to, Tensor.type, Tensor.type_as})
_FARTHEST = 100_000  # the position of the token. Some families scale their queries only far into a sequence.
PLAIN_TOKENS = 256  # special tokens, which may be embedded otherwise, mostly come later
_EARLIER = 3  # tokens in its cache


class InFp32(TorchFunctionMode):
    """Keeps fp32 values from being rounded to the dtype of the weights that they meet."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is F.linear and args[1].dtype in _HALVES and not kwargs:
            x, weight, *bias = args
            y = Matrix(weight).apply(x.float().reshape(-1, x.shape[-1])).view(*x.shape[:-1], -1)
            return y if not bias or bias[0] is None else y + bias[0]
        if func is F.conv1d:
            kwargs = {name: _wide(value) for name, value in (kwargs or {}).items()}
            args = tuple(map(_wide, args))
        found = func(*args, **kwargs or {})
        if func in _CASTS and isinstance(found, Tensor) and found.dtype in _HALVES and args[0].dtype == torch.float32:
            return args[0]
        return found


def _wide(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in _HALVES else value


def stand_in_rows(x: Tensor, choices: Tensor) -> Tensor:
    """`[tokens, top_k, width]`, in place of the experts' outputs."""
    return x.tanh()[:, None] * (choices[..., None] * torch.arange(x.shape[-1], device=x.device)).float().cos()


def _stand_in_experts(hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    x, index, weights = (tensor.reshape(-1, tensor.shape[-1]) for tensor in (hidden, top_k_index, top_k_weights))
    return (stand_in_rows(x, index) * weights[..., None]).sum(1).view(hidden.shape)


@dataclass(frozen=True, kw_only=True)
class Probe:
    shadow: PagedModel
    token: Tensor
    position: int
    before: Any  # the cache
    after: Any
    inputs: dict[nn.Module, Tensor]  # of the layers
    outputs: dict[nn.Module, Tensor]
    logits: Tensor


def probe(model: PagedModel, seed: int) -> Probe:
    generator = torch.Generator().manual_seed(seed)
    shadow, config = _shadow(model, generator), model.config.get_text_config()
    forward = partial(type(model).forward.__wrapped__, shadow, use_cache=True, return_dict=True, logits_to_keep=1)
    position = min(getattr(config, "max_position_embeddings", None) or _FARTHEST, _FARTHEST) - 1
    places = torch.linspace(0, position, _EARLIER + 1, device="cpu").round().long()[None].to(model.device)
    ids = torch.randint(min(config.vocab_size, PLAIN_TOKENS), places.shape, generator=generator, device="cpu").to(
        model.device
    )
    mask, inputs, outputs = torch.ones_like(ids), {}, {}

    def run(part: slice, cache: Any) -> Any:
        given = {"input_ids": ids[:, part], "position_ids": places[:, part], "attention_mask": mask[:, : part.stop]}
        with InFp32(), internals.quiet():
            return forward(**given, **internals.cache_keyword(cache), output_router_logits=False)

    def keep_input(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs[module] = (args[0] if args else kwargs["hidden_states"]).clone()

    def keep_output(module: nn.Module, _: Any, output: Any) -> None:
        if isinstance(first := output[0] if isinstance(output, tuple) else output, Tensor):
            outputs[module] = first.clone()

    after = internals.cache_in(run(slice(0, _EARLIER), None))
    before, layers = copy.deepcopy(after), text_stack(shadow).layers
    hooks = [layer.register_forward_pre_hook(keep_input, with_kwargs=True) for layer in layers]
    hooks += [m.register_forward_hook(keep_output) for layer in layers for m in (layer, *layer.children())]
    logits = run(slice(_EARLIER, _EARLIER + 1), after).logits
    for hook in hooks:
        hook.remove()
    found = {"before": before, "after": after, "inputs": inputs, "outputs": outputs, "logits": logits}
    return Probe(shadow=shadow, token=ids[:, -1], position=position, **found)


def _shadow(model: PagedModel, generator: torch.Generator) -> Any:
    shadow = unhooked_copy(model)
    for module in shadow.modules():
        vars(module).pop("forward", None)  # a patch would call the original
        parameters, buffers = unshare_tensors(module)
        for table in (parameters, buffers):
            for name, tensor in table.items():
                stored = tensor is not None and (table is parameters or is_persistent(module, name))
                if stored and tensor.is_floating_point() and tensor.numel() == max(tensor.shape, default=0) > 0:
                    noise = torch.randn(tensor.shape, generator=generator, dtype=torch.float32, device="cpu")
                    table[name] = tensor.detach().float() + 0.1 * noise.to(tensor.device)
        if isinstance(module, ExpertsModule):
            vars(module)["forward"] = _stand_in_experts
        if isinstance(getattr(module, "chunk_size", None), int):  # Mamba pads even a short prompt to a whole chunk
            module.chunk_size = _EARLIER + 1
    shadow.get_input_embeddings().register_forward_hook(lambda _, __, output: output.float())
    return shadow
