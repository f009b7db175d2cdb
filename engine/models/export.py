"""Getting a trained model out: as a standard checkpoint."""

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
from pagemoe.checkpoint.template import Template, config_files
from pagemoe.checkpoint.writing import SHARD_BYTES, Progress, distinct_state, new_folder, write_weights
from pagemoe.experts.module import experts_in
from pagemoe.kernels.precision import at_least_fp32
from pagemoe.models.lora import LoraLinear, is_adapter
from pagemoe.models.paged import PagedModel
from pagemoe.models.quantised_trunk import QuantisedWeight, with_blanks
from pagemoe.options import LoraConfig
from pagemoe.pager.buffers import aligned_bytes
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.files import write_durably
from pagemoe.pager.layout import PageLayout, Tensors
from pagemoe.pager.origins import Origin
from pagemoe.pager.reader import StoredTensor
from pagemoe.torch_internals import version_of
from pagemoe.units import parse_size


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
    checkpoint = model.provenance.checkpoint
    if not (checkpoint.format or quantised_trunk or any(each.maths.quantised for each in model.pager.layers.values())):
        return None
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
    files = model.provenance.small_files()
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
    listed = {module: module.pages_in_state_dict for module in experts_in(model)}
    for module in listed:
        module.pages_in_state_dict = False
    try:
        return with_blanks(model, {name: t for name, t in distinct_state(model).items() if not is_adapter(name)})
    finally:
        for module, was in listed.items():
            module.pages_in_state_dict = was


def check_only_adapted(model: PagedModel) -> LoraConfig:
    """The model's usual rank and alpha. Raises unless adapters are all that sets it apart from its checkpoint."""
    origin = model.provenance
    lora = origin.lora or (origin.adapter.source.lora if origin.adapter else None)
    if lora is None:
        raise PagemoeError("this model has no adapters; train with --trainable lora, or export it whole")
    changed = [n for n, p in model.named_parameters() if origin.pristine.get(n) not in (None, version_of(p))]
    if changed or model.pager.cache.weights.versions:
        raise PagemoeError("this run changed base weights too, which an adapter cannot hold; export it whole")
    return lora
