"""A model's adapters as a folder that PEFT loads on the published model."""

import json
import math
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pagemoe.checkpoint.adapter import PEFT_PREFIX
from pagemoe.checkpoint.adapter_layout import WRAPPED
from pagemoe.checkpoint.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from pagemoe.checkpoint.template import PublishedNames
from pagemoe.checkpoint.writing import new_folder
from pagemoe.experts.maths import LORA_A, LORA_B
from pagemoe.experts.module import ExpertsModule
from pagemoe.models.export import check_only_adapted
from pagemoe.models.lora import LoraLinear
from pagemoe.models.paged import PagedModel
from pagemoe.models.peft_adapter import PeftAdapter
from pagemoe.options import LoraConfig
from pagemoe.pager.files import write_durably
from pagemoe.pager.header import Spec
from pagemoe.pager.layout import Tensors
from pagemoe.pager.reader import StoredTensor
from pagemoe.pager.writer import TensorWriter


def export_adapter(model: PagedModel, folder: Path) -> None:
    """An adapter that the model was loaded with is part of the result."""
    contents, pool = _Contents(model, check_only_adapted(model)), model.pager.cache.adapters
    stacks = {n: m for n, m in model.named_modules() if isinstance(m, ExpertsModule) and m.layer in pool.layers}
    for name, module in model.named_modules():
        if isinstance(module, LoraLinear):
            contents.add_factors(name, module.lora_A, module.lora_B, module.lora_scale)
    if (loaded := model.provenance.adapter) is not None:
        contents.add_frozen(loaded)
    specs = {key: Spec.of(tensor) for key, tensor in contents.tensors.items()}
    for name, module in stacks.items():
        layout, maths = pool.layers[module.layer].layout.specs, module.local.maths
        empty = {key: torch.empty((module.num_experts, *spec.shape), device="meta") for key, spec in layout.items()}
        specs |= {key: Spec(tuple(t.shape), torch.float32) for key, t in contents.stacked(name, module, empty).items()}
        for part in maths.projections:
            contents.target("target_parameters", f"{name}.{part}", layout[part + LORA_A].shape[0], maths.lora_scale)
    with new_folder(folder) as draft, model.pager.cache.in_use():
        writer = TensorWriter(draft / ADAPTER_WEIGHTS, specs, checksums=False)
        for key, tensor in contents.tensors.items():
            writer.append(key, tensor)
        for name, module in stacks.items():
            for key, tensor in contents.stacked(name, module, module.stacked(pool)).items():
                writer.append(key, tensor)
        writer.finish()
        for name, content in loaded.source.tokenizer_files.items() if loaded else ():
            write_durably(draft / name, content)
        write_durably(draft / ADAPTER_CONFIG, json.dumps(contents.settings, indent=2).encode())


class _Contents:
    """The settings, and the trunk's tensors under PEFT's names."""

    def __init__(self, model: PagedModel, lora: LoraConfig) -> None:
        self._model, self._lora = model, lora
        self._names = PublishedNames(model, model.provenance.checkpoint.config)
        self.tensors: dict[str, Tensor | StoredTensor] = {}
        self.settings: dict[str, Any] = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": _base_of(model),
            "r": lora.rank,
            "lora_alpha": lora.alpha,
            "inference_mode": True,
            "target_modules": [],
            "target_parameters": [],
        }

    def target(self, kind: str, name: str, rank: int, scale: float) -> None:
        self.settings[kind].append(ending := self._names.common(name))
        if rank != self._lora.rank:
            self.settings.setdefault("rank_pattern", {})[re.escape(ending)] = rank
        if not math.isclose(scale * rank, self._lora.alpha, rel_tol=1e-12):
            self.settings.setdefault("alpha_pattern", {})[re.escape(ending)] = scale * rank

    def add_factors(self, name: str, a: Tensor | StoredTensor, b: Tensor | StoredTensor, scale: float) -> None:
        module = self._model.get_submodule(name)
        form = "lora_embedding_{}" if isinstance(module, nn.Embedding) else "lora_{}.weight"
        self.tensors |= {self._key(f"{name}.{form.format(letter)}"): t for letter, t in (("A", a), ("B", b))}
        if isinstance(module, nn.Embedding | nn.Linear):
            self.target("target_modules", name, a.shape[0], scale)
        else:
            self.target("target_parameters", f"{name}.weight", a.shape[0], scale)

    def add_frozen(self, loaded: PeftAdapter) -> None:
        """The parts that went into the base weights are copied from the adapter."""
        for name, factors in loaded.folded.items():
            self.add_factors(name, factors.a, factors.b, factors.scale)
        for name, (value, is_own) in loaded.layout.replaced.items():
            owner, _, leaf = name.rpartition(".")
            wrapped = owner in loaded.folded or isinstance(self._model.get_submodule(owner), LoraLinear)
            self.tensors[self._key(f"{owner}{WRAPPED * wrapped}.{leaf}")] = value
            if is_own and not wrapped:
                saved = {*self.settings.get("modules_to_save", ()), self._names.common(owner)}
                self.settings["modules_to_save"] = sorted(saved)

    def stacked(self, name: str, module: ExpertsModule, stacks: Tensors) -> Tensors:
        """PEFT wraps the module once for each parameter. It keeps A by expert then rank, and B the other way."""
        found = {}
        for wrapper, projection in zip((WRAPPED, ""), module.local.maths.projections, strict=True):
            prefix = self._key(name + wrapper)
            found[f"{prefix}.lora_A.weight"] = stacks[projection + LORA_A].flatten(0, 1)
            found[f"{prefix}.lora_B.weight"] = stacks[projection + LORA_B].permute(1, 2, 0).flatten(1)
        return found

    def _key(self, name: str) -> str:
        return PEFT_PREFIX + self._names.of(name)


def _base_of(model: PagedModel) -> str:
    """transformers cannot load a store, so PEFT is sent to the checkpoint that the store was built from."""
    store = model.provenance.checkpoint.store
    if store is not None and store.source is not None:
        return store.source["hub_id"] or store.source["path"]
    return model.provenance.hub_id or model.name_or_path
