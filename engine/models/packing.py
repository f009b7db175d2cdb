"""Writing a packed store: each expert as one aligned, contiguous run of bytes, quantised if asked."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pagemoe.checkpoint import internals
from pagemoe.checkpoint.identity import identify, source_record
from pagemoe.checkpoint.packed_format import EXTRAS_FILE, FILLER, TRUNK_FILE, StoreRecord
from pagemoe.checkpoint.stored import OwnLayout, page_specs
from pagemoe.checkpoint.template import Template
from pagemoe.checkpoint.writing import Progress, check_room, new_folder
from pagemoe.experts.maths import BIAS
from pagemoe.experts.module import ExpertsModule
from pagemoe.memory.needs import UPDATE_BLOCK_ELEMENTS
from pagemoe.models.export import base_trunk, merged_trunk_tensor, original_of, write_small_files
from pagemoe.models.int8_trunk import quantisable
from pagemoe.models.paged import PagedModel
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.header import Spec
from pagemoe.pager.layout import PageLayout, Tensors
from pagemoe.pager.reader import StoredTensor, row_blocks
from pagemoe.pager.writer import TensorWriter
from pagemoe.quant.codes import GROUP
from pagemoe.quant.formats import SCALES, STORABLE, Format, Int4, Int8, format_named


class PackedLayer(NamedTuple):
    name: str  # of the experts module
    number: int  # of its decoder layer
    experts: int
    format: Format | None
    layout: PageLayout
    pages: Iterable[Tensors]  # in order, and already in `format`


def pack(
    model: PagedModel, folder: Path, *, quant: str | None, int8_trunk: bool, progress: Progress | None = None
) -> None:
    """Adapters are merged. Without `quant`, experts keep the format they have."""
    modules = {name: module for name, module in model.named_modules() if isinstance(module, ExpertsModule)}
    formats = {name: _target_format(name, module, quant) for name, module in modules.items()}
    layouts = {name: _layout(module, formats[name]) for name, module in modules.items()}
    trunk, int8_modules = base_trunk(model), quantisable(model) if int8_trunk else []
    checkpoint = model.provenance.checkpoint
    template = Template.of(internals.build_skeleton(model.config, model.dtype), checkpoint)
    with new_folder(folder) as draft, model.pager.cache.in_use(), torch.no_grad(), ExitStack() as streams:
        layers = []
        for name, module in modules.items():
            pages = streams.enter_context(closing(_converted_pages(name, module, formats[name])))
            layers.append(PackedLayer(name, module.layer, module.num_experts, formats[name], layouts[name], pages))
        record = write_store(draft, model, trunk, layers, int8_modules, progress)
        files = record.files + _write_extras(draft, template)
        write_small_files(model, draft, checkpoint, template)
        replace(record, files=files, source=_original(model, folder)).write(draft)


def write_store(
    folder: Path,
    model: PagedModel,
    trunk: Tensors,
    layers: list[PackedLayer],
    int8: list[str],
    progress: Progress | None,
) -> StoreRecord:
    """Writes the tensors, and returns the record that the caller must write last. `int8` names trunk modules."""
    files = [f"experts-{layer.number:05d}.safetensors" for layer in layers]
    done, total = 0, sum(layer.layout.nbytes * layer.experts for layer in layers)
    check_room(folder, total + sum(tensor.nbytes for tensor in trunk.values()))
    _write_trunk(folder / TRUNK_FILE, model, trunk, {f"{name}.weight" for name in int8})
    for file, layer in zip(files, layers, strict=True):
        for _ in _write_layer(folder / file, layer):
            done += layer.layout.nbytes
            if progress:
                progress(done, total)
    formats = {layer.name: layer.format for layer in layers}
    return StoreRecord(files=[TRUNK_FILE, *files], formats=formats, int8_modules=int8, source=None)


def check_columns(format: Format, name: str, columns: int) -> None:
    if isinstance(format, Int4) and columns % GROUP:
        raise PagemoeError(f"int4 needs rows of a multiple of {GROUP}, but {name} has {columns}; use int8")


def _target_format(name: str, module: ExpertsModule, quant: str | None) -> Format | None:
    maths, specs = module.local.maths, module.local.layout.specs
    if quant is None:
        if maths.lora_scale or not maths.quantised:
            return None
        if len(set(maths.formats)) > 1 or type(maths.quantised) not in STORABLE:
            kinds = " and ".join(dict.fromkeys(format.name if format else "dense" for format in maths.formats))
            raise PagemoeError(f"a store cannot hold {name} as {kinds}; give --quant, or run the source as it is")
        return maths.quantised
    format = format_named(quant)
    for projection in maths.projections:
        check_columns(format, f"{name}.{projection}", maths.shape(specs, projection)[1])
    return format


def _layout(module: ExpertsModule, format: Format | None) -> PageLayout:
    maths, specs = module.local.maths, module.local.layout.specs
    dense = {name: spec for name, spec in specs.items() if name in maths.projections or name.endswith(BIAS)}
    for name in maths.projections:
        dense[name] = Spec(maths.shape(specs, name)[:: -1 if maths.transposed else 1], module.anchor.dtype)
    return PageLayout(page_specs(dense, format, maths.transposed))


def _write_layer(path: Path, layer: PackedLayer) -> Iterator[None]:
    """Yields after each expert. Filler tensors make the file's bytes those of a slot."""
    name, layout = layer.name, layer.layout
    specs, ends = {}, [*list(layout.offsets.values())[1:], layout.nbytes]
    for (part, spec), end in zip(layout.specs.items(), ends, strict=True):
        specs[part] = spec
        if gap := end - layout.offsets[part] - spec.nbytes:
            specs[f"{part}.{FILLER}"] = Spec((gap,), torch.uint8)
    every = {f"{name}.{expert}.{part}": spec for expert in range(layer.experts) for part, spec in specs.items()}
    writer = TensorWriter(path, every, checksums=True, in_order=True)
    for expert, page in enumerate(layer.pages):
        for part, spec in specs.items():
            value = torch.zeros(spec.shape, dtype=spec.dtype) if part.endswith(FILLER) else page[part]
            writer.append(f"{name}.{expert}.{part}", value)
        yield
    writer.finish()


def _converted_pages(name: str, module: ExpertsModule, format: Format | None) -> Generator[Tensors, None, None]:
    with module.local.every_page() as pages:
        for expert, page in enumerate(pages):
            yield _converted(f"{name}.{expert}", module, page, format)


def _converted(expert: str, module: ExpertsModule, page: Tensors, format: Format | None) -> Tensors:
    maths = module.local.maths
    if maths == maths.with_format(format) and not maths.lora_scale:
        return page
    page = maths.merged(page, module.anchor.dtype)
    for name in [name for name in page if format and not name.endswith(BIAS)]:
        assert format is not None
        weight = page[name].T if maths.transposed else page[name]
        page[name], page[name + SCALES] = _quantised(f"{expert}.{name}", format, weight)
    return page


def _quantised(name: str, format: Format, weight: Tensor) -> tuple[Tensor, Tensor]:
    blocks = [format.quantise(weight[rows]) for rows in row_blocks(tuple(weight.shape), UPDATE_BLOCK_ELEMENTS // 4)]
    data, scales = (torch.cat(parts) for parts in zip(*blocks, strict=True))
    if not scales.isfinite().all():  # checksums would vouch for it from here on
        raise PagemoeError(f"{name} holds a value that is not finite, so it cannot be quantised")
    return data, scales


def _write_trunk(path: Path, model: PagedModel, trunk: Tensors, int8_keys: set[str]) -> None:
    specs = {key: Spec.of(tensor) for key, tensor in trunk.items()}
    for key in sorted(int8_keys & trunk.keys()):
        specs[key], specs[key + SCALES] = Int8().specs(*trunk[key].shape)
    writer = TensorWriter(path, specs, checksums=True)
    for key, tensor in trunk.items():
        merged = merged_trunk_tensor(model, key, tensor)
        if key in int8_keys:
            merged, scales = _quantised(key, Int8(), merged)
            writer.append(key + SCALES, scales)
        writer.append(key, merged)
    writer.finish()


def _write_extras(folder: Path, template: Template) -> list[str]:
    """Returns the names of the files."""
    if not template.extras:
        return []
    specs = {key: Spec.of(tensor) for key, tensor in template.extras.items()}
    check_room(folder, sum(spec.nbytes for spec in specs.values()))
    writer = TensorWriter(folder / EXTRAS_FILE, specs, checksums=True)
    for key, tensor in template.extras.items():
        writer.append(key, tensor if isinstance(tensor, StoredTensor) else tensor[...])
    writer.finish()
    return [EXTRAS_FILE]


def _original(model: PagedModel, folder: Path) -> dict[str, Any] | None:
    """Where the unquantised weights are, so that an adapter trained on the store can be merged into them."""
    origin = model.provenance
    checkpoint = origin.checkpoint
    if origin.run_folder or origin.adapter or checkpoint.format or isinstance(checkpoint, OwnLayout):
        return None
    if checkpoint.store is None:
        return asdict(source_record(folder, checkpoint, origin.hub_id, identify(checkpoint)))
    record, original = checkpoint.store.source, original_of(checkpoint)
    return asdict(source_record(folder, original, record["hub_id"], record["files"])) if original and record else None
