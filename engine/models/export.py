"""Getting a trained model out: as a standard checkpoint, or as an adapter for PEFT."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from pagemoe.checkpoint import internals
from pagemoe.checkpoint.expert_layout import LayerLayout, locate_experts
from pagemoe.checkpoint.folder import Checkpoint
from pagemoe.checkpoint.identity import check_identity
from pagemoe.checkpoint.manifest import SourceRecord
from pagemoe.checkpoint.source import find_original
from pagemoe.checkpoint.template import PublishedNames, Template, config_files
from pagemoe.checkpoint.writing import SHARD_BYTES, Progress, distinct_state, new_folder, write_weights
from pagemoe.experts.maths import LORA_A, LORA_B
from pagemoe.experts.module import ExpertsModule, experts_in
from pagemoe.kernels.precision import at_least_fp32
from pagemoe.models.lora import LoraLinear, is_adapter
from pagemoe.models.paged import PagedModel
from pagemoe.models.quantised_trunk import QuantisedWeight, with_blanks
from pagemoe.options import LoraConfig
from pagemoe.pager.buffers import aligned_bytes
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.files import write_durably
from pagemoe.pager.header import Spec
from pagemoe.pager.layout import PageLayout, Tensors
from pagemoe.pager.origins import Origin
from pagemoe.pager.reader import StoredTensor
from pagemoe.pager.writer import TensorWriter
from pagemoe.torch_internals import version_of
from pagemoe.units import parse_size

_PEFT_PREFIX = "base_model.model."


@dataclass(frozen=True)
class BaseWeights:
    """What stands for quantised experts in an export. As text, it ends a sentence to the user."""

    original: Checkpoint | None = None
    reason: str = ""

    @property
    def kind(self) -> str:
        return "original" if self.original else "dequantised"

    def __str__(self) -> str:
        return f"the {self.kind} weights" + (f" from {self.original.folder}" if self.original else self.reason)


def export_model(
    model: PagedModel, folder: Path, *, max_shard_size: int | str = SHARD_BYTES, progress: Progress | None = None
) -> BaseWeights | None:
    """For a quantised model, returns which weights the export was made from."""
    shard_bytes = parse_size("max_shard_size", max_shard_size) or SHARD_BYTES
    dtype, trunk = experts_in(model)[0].anchor.dtype, base_trunk(model)
    skeleton, checkpoint = internals.build_skeleton(model.config, dtype), model.provenance.checkpoint
    base = _base_weights(model)
    original = base.original if base else None
    template = Template.of(skeleton, original or checkpoint)
    dense = {layer.index: layer for layer in locate_experts(skeleton, original.tensors)} if original else {}

    def experts(layer: LayerLayout) -> Iterator[Tensors]:
        local = model.pager.layers[layer.index]
        with local.every_page() as pages:
            for expert, page in enumerate(pages):
                if original is None:
                    yield local.maths.merged(page, dtype)
                else:
                    weights = _read_page(dense[layer.index].origin(original.tensors, expert), layer.page, model.device)
                    yield local.maths.with_format(None).merged(page | weights, dtype)

    stored = original.tensors if original else {}
    originals = {place.name: stored[key] for key, place in internals.places_of(skeleton, stored).items()}

    def final(name: str, tensor: Tensor) -> Tensor:
        return merged_trunk_tensor(model, name, tensor, originals.get(name))

    with new_folder(folder) as draft, model.pager.cache.in_use(), torch.no_grad():
        write_weights(
            draft, skeleton, trunk, experts, template=template, final=final, shard_bytes=shard_bytes, progress=progress
        )
        write_small_files(model, draft, original or checkpoint, template)
    return base


def original_of(checkpoint: Checkpoint) -> Checkpoint | None:
    """The dense checkpoint that a store was built from, if it is still there and unchanged."""
    if checkpoint.store is None or checkpoint.store.source is None:
        return None
    record = SourceRecord(**checkpoint.store.source)
    try:
        original = Checkpoint(find_original(checkpoint.folder, record))
        check_identity(original, record.files, record.files)
    except PagemoeError:
        return None
    return original


def _base_weights(model: PagedModel) -> BaseWeights | None:
    quantised_trunk = any(isinstance(module, QuantisedWeight) for module in model.modules())
    if not (quantised_trunk or any(layer.maths.quantised for layer in model.pager.layers.values())):
        return None
    checkpoint = model.provenance.checkpoint
    if checkpoint.store is None or checkpoint.store.source is None:
        return BaseWeights()
    if model.pager.cache.weights.versions:
        return BaseWeights(reason=", because the experts were changed after loading")
    gone = f", because the original at {checkpoint.store.source['path']} is gone or has changed"
    return BaseWeights(original_of(checkpoint), gone)


def _read_page(origin: Origin, layout: PageLayout, device: torch.device) -> Tensors:
    buffer = aligned_bytes(layout.nbytes)
    origin.read(layout, buffer)
    return layout.views(torch.from_numpy(buffer).to(device))


def write_small_files(model: PagedModel, folder: Path, source: Checkpoint, template: Template) -> None:
    """The tokenizer's files, and the configs of `source` as they are true of this model."""
    files = model.provenance.checkpoint.small_files()
    files |= config_files(
        model, model.provenance.checkpoint.config, source, template, experts_in(model)[0].anchor.dtype
    )
    # Not `save_pretrained`, which does not sync, and refuses settings that published models ship with.
    files["generation_config.json"] = model.generation_config.to_json_string().encode()
    for name, content in files.items():
        write_durably(folder / name, content)


def merged_trunk_tensor(model: PagedModel, name: str, tensor: Tensor, original: StoredTensor | None = None) -> Tensor:
    """`original` is what a quantised weight was made from."""
    module = model.get_submodule(name.rpartition(".")[0])
    if not name.endswith(".weight") or not isinstance(module, LoraLinear | QuantisedWeight):
        return tensor
    weight, is_adapted = tensor, isinstance(module, LoraLinear)
    if isinstance(module, QuantisedWeight) and original is not None and original.shape == tensor.shape:
        weight = original[...].to(model.device)
    elif isinstance(module, QuantisedWeight):
        weight = module.matrix.dense(at_least_fp32(tensor.dtype) if is_adapted else tensor.dtype)
    return (weight + module.update() if is_adapted else weight).to(tensor.dtype)


def base_trunk(model: PagedModel) -> dict[str, Tensor]:
    """A quantised weight is a blank here, which `merged_trunk_tensor` replaces."""
    if model.pager.parallel.expert_parallel > 1:
        raise PagemoeError("this rank holds only some experts; save a run with Trainer.save, and export that")
    for module in experts_in(model):
        module.pages_in_state_dict = False
    try:
        return with_blanks(model, {name: t for name, t in distinct_state(model).items() if not is_adapter(name)})
    finally:
        for module in experts_in(model):
            module.pages_in_state_dict = True


def check_only_adapted(model: PagedModel) -> LoraConfig:
    lora = model.provenance.lora
    if lora is None:
        raise PagemoeError("this model has no adapters; train with --trainable lora, or export it whole")
    changed = [n for n, p in model.named_parameters() if model.provenance.pristine.get(n) not in (None, version_of(p))]
    if changed or model.pager.cache.weights.versions:
        raise PagemoeError("this run changed base weights too, which an adapter cannot hold; export it whole")
    return lora


def export_adapter(model: PagedModel, folder: Path) -> None:
    lora = check_only_adapted(model)
    names = PublishedNames(model, model.provenance.checkpoint.config)
    linears = {name: module for name, module in model.named_modules() if isinstance(module, LoraLinear)}
    stacks = {name: module for name, module in model.named_modules() if isinstance(module, ExpertsModule)}
    dense = {
        f"{_PEFT_PREFIX}{names.of(n)}.{ab}.weight": getattr(m, ab)
        for n, m in linears.items()
        for ab in ("lora_A", "lora_B")
    }
    specs = {key: Spec.of(tensor) for key, tensor in dense.items()}
    for name, module in stacks.items():
        layout = model.pager.cache.adapters.layers[module.layer].layout.specs
        empty = {key: torch.empty((module.num_experts, *spec.shape), device="meta") for key, spec in layout.items()}
        specs |= {
            key: Spec(tuple(t.shape), torch.float32) for key, t in _as_peft(names.of(name), module, empty).items()
        }
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": _adapter_base(model),
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "inference_mode": True,
        "target_modules": list(map(names.common, linears)),
        "target_parameters": [
            f"{names.common(name)}.{p}" for name, module in stacks.items() for p in module.local.maths.projections
        ],
    }
    with new_folder(folder) as draft, model.pager.cache.in_use():
        writer = TensorWriter(draft / "adapter_model.safetensors", specs, checksums=False)
        for key, tensor in dense.items():
            writer.append(key, tensor)
        for name, module in stacks.items():
            for key, tensor in _as_peft(names.of(name), module, module.stacked(model.pager.cache.adapters)).items():
                writer.append(key, tensor)
        writer.finish()
        write_durably(draft / "adapter_config.json", json.dumps(settings, indent=2).encode())


def _adapter_base(model: PagedModel) -> str:
    """transformers cannot load a store, so PEFT is sent to the checkpoint that the store was built from."""
    store = model.provenance.checkpoint.store
    if store is not None and store.source is not None:
        return store.source["hub_id"] or store.source["path"]
    return model.provenance.hub_id or model.name_or_path


def _as_peft(name: str, module: ExpertsModule, stacked: Tensors) -> Tensors:
    """PEFT wraps the module once for each parameter. It keeps A by expert then rank, and B by rank then expert."""
    found = {}
    for wrapper, projection in zip(("base_layer.", ""), module.local.maths.projections, strict=True):
        prefix = f"{_PEFT_PREFIX}{name}.{wrapper}"
        found[prefix + "lora_A.weight"] = stacked[projection + LORA_A].flatten(0, 1)
        found[prefix + "lora_B.weight"] = stacked[projection + LORA_B].permute(1, 2, 0).flatten(1)
    return found
