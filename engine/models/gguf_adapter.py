"""A model's LoRA adapters as a GGUF, which llama.cpp loads beside the base model."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pagemoe.checkpoint.gguf.checkpoint import GgufCheckpoint
from pagemoe.checkpoint.gguf.layout import Layout, Place
from pagemoe.checkpoint.writing import check_room, new_file
from pagemoe.experts.maths import LORA_A, LORA_B
from pagemoe.experts.module import ExpertsModule
from pagemoe.models.export import check_only_adapted
from pagemoe.models.lora import LoraLinear
from pagemoe.models.paged import PagedModel
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.layout import Tensors

ADAPTER_FILE = "adapter.gguf"


class _Update(NamedTuple):
    """`b @ a` is added to a tensor of the base file. Experts' have one more dimension in front."""

    name: str
    a: Tensor
    b: Tensor


def export_gguf_adapter(model: PagedModel, path: Path) -> None:
    """A model that was not read from a GGUF gets the layout that llama.cpp's converter gives by default."""
    import gguf

    alpha, checkpoint = check_only_adapted(model).alpha, model.provenance.checkpoint
    loaded = model.provenance.adapter
    for name in (*loaded.folded, *loaded.layout.replaced) if loaded else ():
        raise PagemoeError(f"the adapter changes {name}, which a GGUF adapter of pagemoe's cannot; export it whole")
    layout = checkpoint.layout if isinstance(checkpoint, GgufCheckpoint) else Layout(model.config)
    with model.pager.cache.in_use(), torch.no_grad():
        planned = dict(_tensors(model, layout, alpha, shapes_only=True))
        check_room(path.parent, sum(tensor.nbytes for tensor in planned.values()))
        with new_file(path) as draft:
            writer = gguf.GGUFWriter(draft, layout.architecture)
            writer.add_type("adapter")
            writer.add_string("adapter.type", "lora")
            writer.add_float32("adapter.lora.alpha", alpha)
            for name, tensor in planned.items():
                writer.add_tensor_info(name, tuple(tensor.shape), np.dtype(np.float32), tensor.nbytes)
            try:
                writer.write_header_to_file()
                writer.write_kv_data_to_file()
                writer.write_ti_data_to_file()
                for _, tensor in _tensors(model, layout, alpha, shapes_only=False):
                    writer.write_tensor_data(tensor.contiguous().numpy())
            finally:
                writer.close()


def _tensors(model: PagedModel, layout: Layout, alpha: float, *, shapes_only: bool) -> Iterator[tuple[str, Tensor]]:
    """The trunk's, then the experts' a layer at a time."""
    yield from _named(list(_trunk_updates(model, layout)), alpha)
    pool = model.pager.cache.adapters
    for name, module in model.named_modules():
        if isinstance(module, ExpertsModule) and module.layer in pool.layers:
            specs = pool.layers[module.layer].layout.specs
            empty = partial(torch.empty, device="meta")
            stacks = {k: empty(module.num_experts, *s.shape) for k, s in specs.items()} if shapes_only else None
            yield from _named(list(_expert_updates(model, layout, name, module, stacks or module.stacked(pool))), alpha)


def _trunk_updates(model: PagedModel, layout: Layout) -> Iterator[_Update]:
    for name, module in model.named_modules():
        if not isinstance(module, LoraLinear):
            continue
        if layout.adapts(name):
            place = layout.trunk(f"{name}.weight", (module.out_features, module.in_features))
            yield from _placed(place, module.lora_A.float().cpu(), module.lora_scale * module.lora_B.float().cpu())
        elif module.lora_B.any():
            raise PagemoeError(
                f"llama.cpp would ignore the adapter on {name}; export the merged model and convert that, "
                "or train from the GGUF, which adapts only what llama.cpp applies"
            )


def _expert_updates(
    model: PagedModel, layout: Layout, name: str, module: ExpertsModule, stacks: Tensors
) -> Iterator[_Update]:
    maths = module.local.maths
    for projection in maths.projections:
        a, b = stacks[projection + LORA_A], maths.lora_scale * stacks[projection + LORA_B]
        if layout.architecture == "gemma4" and projection == maths.last:  # llama.cpp scales the base product alone
            scales = model.get_parameter(f"{name.rpartition('.')[0]}.router.per_expert_scale")
            b = b * scales.to(b)[:, None, None]
        yield from _placed(layout.experts(module.layer, projection, (b.shape[1], a.shape[2])), a, b)


def _placed(place: Place, a: Tensor, b: Tensor) -> Iterator[_Update]:
    """Do to an update what the converter did to its weight."""
    b = b.index_select(-2, place.arrange([torch.arange(b.shape[-2])]).argsort().to(b.device))
    if place.columns:
        a = a[..., place.columns.restore(torch.arange(a.shape[-1])).argsort()]
    for part, rows in zip(place.parts, b.split([part.rows for part in place.parts], -2), strict=True):
        yield _Update(part.name, a, F.pad(rows, (0, 0, part.start, part.shape[0] - part.start - part.rows)))


def _named(updates: list[_Update], alpha: float) -> Iterator[tuple[str, Tensor]]:
    """Updates of one fused tensor add up to one of a higher rank. llama.cpp multiplies each by alpha / rank."""
    for name in dict.fromkeys(update.name for update in updates):
        a = torch.cat([update.a for update in updates if update.name == name], -2)
        b = torch.cat([update.b for update in updates if update.name == name], -1)
        yield f"{name}.lora_a", a
        yield f"{name}.lora_b", b * (b.shape[-1] / alpha)
