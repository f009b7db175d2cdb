"""A plain, quantised or packed checkpoint as the loader sees it: layers of pages, and the trunk's tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, runtime_checkable

import torch
from torch import nn
from transformers import PreTrainedModel

from pagemoe.checkpoint import internals
from pagemoe.checkpoint.expert_layout import decoder_layer_of, locate_experts
from pagemoe.checkpoint.folder import Checkpoint
from pagemoe.checkpoint.packed_format import EXTRAS_FILE, FILLER, STORE_FILE, StoreRecord
from pagemoe.checkpoint.quantised_pages import formats_of, page_of
from pagemoe.checkpoint.towers import left_out_pattern
from pagemoe.experts.maths import BIAS
from pagemoe.pager.disk_tier import LayerPages
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.header import Spec
from pagemoe.pager.layout import PageLayout
from pagemoe.pager.origins import Assembly, Origin, SpilledPage, StoredPage
from pagemoe.pager.reader import StoredTensor, row_blocks
from pagemoe.quant.formats import SCALES, Format, Int8, LayerFormat, format_for
from pagemoe.quant.grouped import GroupedInt, Nvfp4
from pagemoe.quant.published import Quantised, dense_view


@dataclass(frozen=True)
class StoredLayer:
    name: str  # of the experts module
    index: int  # of its decoder layer
    pages: LayerPages
    format: LayerFormat


@dataclass(frozen=True, eq=False)
class StoredMatrix:
    """A weight of the trunk that stays quantised in memory."""

    format: Format
    shape: tuple[int, ...]
    read: Callable[[], Sequence[torch.Tensor]]  # the format's tensors

    @property
    def nbytes(self) -> int:
        return sum(spec.nbytes for spec in self.format.specs(*self.shape))


@dataclass(frozen=True)
class StoredModel:
    layers: list[StoredLayer]
    trunk: dict[str, Any]  # each is read by indexing with `...`
    # By module. transformers loads a `blank` for each, and tied modules share one.
    quantised: dict[str, StoredMatrix] = field(default_factory=dict)


@runtime_checkable
class OwnLayout(Protocol):
    """A checkpoint whose names and layout are not those of transformers."""

    def stored(self, skeleton: PreTrainedModel, *, in_phase: bool) -> StoredModel: ...


def page_specs(dense: Mapping[str, Spec], format: LayerFormat, transposed: bool) -> dict[str, Spec]:
    """A page's tensors once its matrices are in `format`."""
    specs = {}
    for name, spec in dense.items():
        if name.endswith(BIAS) or (own := format_for(format, name)) is None:
            specs[name] = spec
        else:
            parts = own.specs(*spec.shape[:: -1 if transposed else 1])
            specs |= {name + suffix: part for suffix, part in zip(own.suffixes, parts, strict=True)}
    return specs


def open_stored(skeleton: PreTrainedModel, checkpoint: Checkpoint, *, in_phase: bool) -> StoredModel:
    """`in_phase` lays pages out for reading straight into a slot. Only a CPU multiplies well from any address."""
    if isinstance(checkpoint, OwnLayout):
        return checkpoint.stored(skeleton, in_phase=in_phase)
    if checkpoint.store is not None:
        files = (file for name, file in checkpoint.files.items() if name != EXTRAS_FILE)
        return _open_packed(skeleton, checkpoint.store, {k: t for file in files for k, t in file.tensors.items()})
    view, layers, paged = view_of(skeleton, checkpoint), [], set()
    for layout in locate_experts(skeleton, view):
        paged |= layout.stored_keys()
        transposed = skeleton.get_submodule(layout.name).is_transposed
        formats = formats_of(layout, view, transposed)
        origin = partial(page_of, layout, view, formats)
        as_stored = {name: part.parts[0].offset for name, part in origin(0).tensors.items() if not part.convert}
        page = PageLayout(page_specs(layout.page.specs, formats, transposed), as_stored if in_phase else None)
        layers.append(StoredLayer(layout.name, layout.index, LayerPages(page, layout.count, origin), formats))
    trunk = {key: tensor for key, tensor in view.items() if key not in paged}
    return StoredModel(layers, trunk, _keep_quantised(skeleton, trunk))


def view_of(skeleton: PreTrainedModel, checkpoint: Checkpoint) -> dict[str, Any]:
    """A checkpoint's tensors as a dense one would have them."""
    view = dense_view(checkpoint.tensors, checkpoint.format)
    # AutoGPTQ gives every projection a bias, of zeros where the model has none.
    beside = {key.removesuffix("qweight") + "bias" for key in checkpoint.tensors if key.endswith(".qweight")}
    if biases := beside & view.keys():
        state = skeleton.state_dict()
        for key, place in internals.places_of(skeleton, biases).items():
            if place.name not in state and not (checkpoint.is_readable and view[key][...].any()):
                del view[key]
    return view


def _keep_quantised(skeleton: PreTrainedModel, trunk: dict[str, Any]) -> dict[str, StoredMatrix]:
    """The trunk's projections of 4 bits, and of grouped integers. Blanks replace them; the rest are dequantised."""
    small = {
        key: t for key, t in trunk.items() if isinstance(t, Quantised) and isinstance(t.format, GroupedInt | Nvfp4)
    }
    modules, kept = dict(skeleton.named_modules()), {}
    for key, (name, pattern) in internals.places_of(skeleton, small).items() if small else ():
        owner, matrix = name.removesuffix(".weight"), small[key]
        module, is_called = modules.get(owner), owner.rpartition(".")[2] in internals.CALLED_PROJECTIONS
        as_stored = pattern is None and not matrix.scattered
        if type(module) is nn.Linear and is_called and as_stored and module.weight.shape == matrix.shape:
            kept[owner] = StoredMatrix(matrix.format, matrix.shape, matrix.tensors)
            trunk[key] = blank(matrix.shape, module.weight.dtype)
    return kept


def skeleton_for(checkpoint: Checkpoint, dtype: torch.dtype) -> PreTrainedModel:
    """As in transformers, a stored head that differs from the embedding is used, whatever the config says."""
    skeleton = internals.build_skeleton(checkpoint.config, dtype)
    if isinstance(checkpoint, OwnLayout) or not _stores_own_head(skeleton, checkpoint):
        return skeleton
    for config in (checkpoint.config, checkpoint.config.get_text_config()):
        config.tie_word_embeddings = False
    return internals.build_skeleton(checkpoint.config, dtype)


def load_trunk(
    skeleton: PreTrainedModel, checkpoint: Checkpoint, trunk: Mapping[str, Any], dtype: torch.dtype
) -> PreTrainedModel:
    """The stock model without its experts. A tensor that is missing, misshapen or unknown raises by name."""
    model, report = internals.load_trunk(skeleton, trunk, dtype)
    for name, stored, wanted in sorted(report["mismatched_keys"]):
        raise PagemoeError(
            f"{name} in {checkpoint.folder} has shape {list(stored)}, but the model needs {list(wanted)}"
        )
    left_out = left_out_pattern(skeleton)
    unknown = [name for name in report["unexpected_keys"] if not left_out.match(name)]
    for names, fault in ((report["missing_keys"], "is missing the tensor"), (unknown, "has the unknown tensor")):
        if names:
            more = f" (and {len(names) - 1} more)" if len(names) > 1 else ""
            raise PagemoeError(f"{checkpoint.folder} {fault} {min(names)}{more}")
    return model


def check_stored(checkpoint: Checkpoint) -> None:
    """Raise what loading would, from the headers alone and without taking the trunk's memory."""
    skeleton = skeleton_for(checkpoint, torch.float32)
    trunk = open_stored(skeleton, checkpoint, in_phase=False).trunk
    load_trunk(skeleton, checkpoint, {key: blank(t.shape, torch.float32) for key, t in trunk.items()}, torch.float32)


def _stores_own_head(skeleton: PreTrainedModel, checkpoint: Checkpoint) -> bool:
    tied, tensors = skeleton.all_tied_weights_keys, checkpoint.tensors
    shapes = {tuple(skeleton.get_parameter(name).shape) for name in tied}
    places = internals.places_of(skeleton, [key for key, tensor in tensors.items() if tensor.shape in shapes])
    stored = {place.name: tensors[key] for key, place in places.items()}
    pairs = [(stored[head], stored[origin]) for head, origin in tied.items() if {head, origin} <= stored.keys()]
    return checkpoint.is_readable and any(
        not torch.equal(first[rows].float(), second[rows].float())
        for first, second in pairs
        for rows in row_blocks(first.shape)
    )


def _open_packed(skeleton: PreTrainedModel, record: StoreRecord, tensors: dict[str, Any]) -> StoredModel:
    layers = []
    for name, module in internals.stock_experts(skeleton).items():
        dense = {key: Spec(tuple(p.shape[1:]), p.dtype) for key, p in module.named_parameters(recurse=False)}
        format, count = record.formats.get(name), len(module.down_proj)
        page = PageLayout(page_specs(dense, format, module.is_transposed))
        origins = [_packed_page(tensors, f"{name}.{expert}.", page) for expert in range(count)]
        layers.append(StoredLayer(name, decoder_layer_of(name), LayerPages(page, count, origins.__getitem__), format))
    trunk = {key: tensor for key, tensor in tensors.items() if not key.endswith(f".{FILLER}")}
    return StoredModel(layers, trunk, _take_int8_weights(skeleton, record, trunk))


def _take_int8_weights(
    skeleton: PreTrainedModel, record: StoreRecord, trunk: dict[str, Any]
) -> dict[str, StoredMatrix]:
    weights = dict(skeleton.named_parameters(remove_duplicate=False))
    done: dict[torch.Tensor, StoredMatrix] = {}
    for key in (f"{name}.weight" for name in record.int8_modules):
        if key not in weights or weights[key].dim() != 2:
            raise PagemoeError(f"{STORE_FILE} says that {key} is int8, but the model has no such matrix")
        if (weight := weights[key]) not in done:  # a tied weight is stored once
            data, scales = Int8().specs(*weight.shape)
            parts = _take(trunk, key, data), _take(trunk, key + SCALES, scales)
            trunk[key] = blank(data.shape, weight.dtype)
            done[weight] = StoredMatrix(Int8(), data.shape, partial(_read_all, parts))
    return {name: done[weights[f"{name}.weight"]] for name in record.int8_modules}


def _read_all(tensors: Sequence[StoredTensor]) -> list[torch.Tensor]:
    return [tensor[...] for tensor in tensors]


def blank(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """A tensor that takes no memory."""
    return torch.zeros((), dtype=dtype).expand(shape)


def _packed_page(tensors: dict[str, StoredTensor], prefix: str, layout: PageLayout) -> Origin:
    """One read if the file holds the slot's very image, which it does unless the dtype was changed."""
    parts = {name: _take(tensors, prefix + name, spec) for name, spec in layout.specs.items()}
    first = next(iter(parts.values()))
    is_image = all(
        (part.file, part.dtype, part.offset - first.offset)
        == (first.file, layout.specs[name].dtype, layout.offsets[name])
        for name, part in parts.items()
    )
    if is_image and first.offset + layout.nbytes <= first.file.size:
        return SpilledPage(first.file, first.offset, layout)
    return StoredPage({name: Assembly((part,)) for name, part in parts.items()})


def _take(tensors: dict[str, StoredTensor], key: str, wanted: Spec) -> StoredTensor:
    if key not in tensors:
        raise PagemoeError(f"the store is missing the tensor {key}")
    found = tensors.pop(key)
    convertible = all(dtype.is_floating_point and dtype.itemsize > 1 for dtype in (found.dtype, wanted.dtype))
    if found.shape != wanted.shape or not (convertible or found.dtype == wanted.dtype):
        raise PagemoeError(
            f"{key} is {found.dtype} {list(found.shape)}, but {wanted.dtype} {list(wanted.shape)} is needed"
        )
    return found
