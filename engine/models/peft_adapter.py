"""A PEFT adapter inside a paged model.

Updates of projections and of experts stay adapters, so they work over quantised weights and can go on training.
Those of a router, the embedding or the head are added to the weight, as are tensors that the adapter replaces.
"""

import threading
from collections.abc import Callable, Container
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from pagemoe.checkpoint.adapter_layout import AdapterLayout, ExpertUpdates, Factors
from pagemoe.checkpoint.stored import StoredLayer
from pagemoe.experts.maths import LORA_A, LORA_B, ExpertMaths
from pagemoe.models.layer import router_beside
from pagemoe.models.lora import adapt_linear, adapter_pages, is_adaptable
from pagemoe.options import LoraConfig
from pagemoe.pager.disk_tier import LayerPages
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.files import DataFile
from pagemoe.pager.layout import Tensors
from pagemoe.pager.reader import StoredTensor, row_blocks


class PeftAdapter:
    def __init__(
        self, layout: AdapterLayout, skeleton: PreTrainedModel, layers: list[StoredLayer], quantised: Container[str]
    ) -> None:
        """`quantised` names the trunk's modules whose weights cannot be changed."""
        self.layout, self.source = layout, layout.adapter
        routers = (router_beside(skeleton, layer.name) for layer in layers)
        direct = {skeleton.get_output_embeddings(), *(m for router in routers if router for m in router.modules())}
        modules = {name: skeleton.get_submodule(name) for name in layout.trunk}
        self.folded = {n: layout.trunk[n] for n, m in modules.items() if m in direct or not is_adaptable(m)}
        self._own = {f"{name}.weight" for name in self.folded} | {n for n, r in layout.replaced.items() if r.is_own}
        for name in sorted(self._own | layout.replaced.keys()):
            if name.removesuffix(".weight") in quantised:
                raise PagemoeError(f"the adapter changes {name}, which this source holds quantised; use a dense one")
        for pair in skeleton.all_tied_weights_keys.items() if self.source.settings.get("ensure_weight_tying") else ():
            if len(self._own & set(pair)) == 1:
                raise PagemoeError(f"the adapter has ensure_weight_tying, but changes only one of {' and '.join(pair)}")
        self._scratch = _Regrouped()

    def add_modules(self, model: PreTrainedModel) -> None:
        """On the meta device, this gives the model its final size and reads nothing."""
        for name, factors in self.layout.trunk.items():
            if name not in self.folded:
                linear = model.get_submodule(name)
                a, b = (_value(tensor, linear.weight.device) for tensor in (factors.a, factors.b))
                adapt_linear(linear, a, b, factors.scale)
        if model.device.type == "meta":
            self._untie(model)

    @torch.no_grad()
    def change_weights(self, model: PreTrainedModel) -> None:
        for own in (False, True):
            if own and self._untie(model):
                model.all_tied_weights_keys = {}
                model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
            for name, (value, _) in (item for item in self.layout.replaced.items() if item[1].is_own == own):
                target = model.get_parameter_or_buffer(name)
                for rows, block in value.blocks():
                    target[rows] = block.to(target)
        for name, factors in self.folded.items():
            module = model.get_submodule(name)
            a, b = (_value(tensor, module.weight.device) for tensor in (factors.a, factors.b))
            left, right = (a.T, b.T) if isinstance(module, nn.Embedding) else (b, a)
            for rows in row_blocks(tuple(module.weight.shape)):
                module.weight[rows] = module.weight[rows] + factors.scale * (left[rows] @ right)

    def expert_config(self, layer: StoredLayer, lora: LoraConfig | None) -> LoraConfig | None:
        """A layer's pages have one rank and one scale. If any layer has adapters, all do."""
        updates = list(self.layout.experts.get(layer.name, {}).values())
        if not updates:
            return lora or (self.source.lora if self.layout.experts else None)
        rank = max(update.rank for update in updates)
        return LoraConfig(rank=rank, alpha=updates[-1].scale * rank, seed=lora.seed if lora else 0)

    def expert_pages(
        self, layer: StoredLayer, maths: ExpertMaths, config: LoraConfig, workdir: Callable[[], Path]
    ) -> LayerPages:
        """What the adapter leaves out starts as a new adapter does, adding nothing."""
        fill = partial(self._fill, self.layout.experts.get(layer.name, {}), layer.pages.count, config.scale, workdir)
        return adapter_pages(layer.index, layer.pages, maths, config, fill)

    def _fill(
        self,
        updates: dict[str, ExpertUpdates],
        count: int,
        scale: float,
        workdir: Callable[[], Path],
        expert: int,
        page: Tensors,
    ) -> None:
        for projection, update in updates.items():
            parts, start = update.single.get(expert, []), 0
            if (stack := update.stacked) is not None:
                a = stack.a.rows(slice(expert * stack.rank, (expert + 1) * stack.rank))
                parts = [(0, stack._replace(a=a, b=self._scratch.by_expert(stack, count, workdir).item(expert)))]
            for row, part in parts:  # side by side in rank, and each in its own rows
                ranks = slice(start, start := start + part.rank)
                page[projection + LORA_A][ranks] = part.a[...]
                page[projection + LORA_B][row : row + part.b.shape[0], ranks] = part.b[...].float() * (
                    part.scale / scale
                )

    def _untie(self, model: PreTrainedModel) -> bool:
        pairs = [pair for pair in model.all_tied_weights_keys.items() if self._own & set(pair)]
        for name, _ in pairs:
            owner, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(owner), leaf, nn.Parameter(model.get_parameter(name).detach().clone(), False))
        return bool(pairs)


class _Regrouped:
    """PEFT interleaves the experts' columns of B. Each B is sorted by expert once, into a scratch file."""

    def __init__(self) -> None:
        self._lock, self._done = threading.Lock(), dict[str, StoredTensor]()
        self._file: DataFile | None = None
        self._end = 0

    def by_expert(self, stack: Factors, count: int, workdir: Callable[[], Path]) -> StoredTensor:
        with self._lock:
            if stack.b.name not in self._done:
                self._file = self._file or DataFile.scratch(workdir(), direct=False)
                value = stack.b[...].unflatten(1, (stack.rank, count)).permute(2, 0, 1).contiguous()
                copy = StoredTensor(self._file, stack.b.name, tuple(value.shape), value.dtype, self._end)
                copy[...] = value
                self._done[stack.b.name], self._end = copy, self._end + copy.nbytes
            return self._done[stack.b.name]


def _value(tensor: StoredTensor, device: torch.device) -> Tensor:
    if device.type == "meta":
        return torch.empty(tensor.shape, dtype=torch.float32, device=device)
    return tensor[...].to(device, torch.float32)
