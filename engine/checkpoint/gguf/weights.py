"""A GGUF as the loader sees it: layers of pages, and a trunk whose matrices stay as they are quantised."""

import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import EllipsisType

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from pagemoe.checkpoint import internals
from pagemoe.checkpoint.expert_layout import decoder_layer_of
from pagemoe.checkpoint.gguf.container import GgufTensor
from pagemoe.checkpoint.gguf.layout import Layout, Place
from pagemoe.checkpoint.stored import StoredLayer, StoredMatrix, StoredModel, blank, page_specs
from pagemoe.pager.buffers import aligned_bytes
from pagemoe.pager.disk_tier import LayerPages
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.header import Spec
from pagemoe.pager.layout import PageLayout
from pagemoe.pager.origins import Assembly, StoredPage
from pagemoe.pager.reader import StoredTensor
from pagemoe.quant.formats import Format
from pagemoe.quant.gguf_views import HeadOrder, Mixed, with_columns_restored

_BLOCK = re.compile(r"blk\.(\d{1,9})\.")
_OTHER_SENSES = ("v.", "a.", "mm.")  # a vision or audio tower, which a text model does not need


@dataclass(frozen=True)
class _Weight:
    """One tensor of the stock model, or of one expert. Indexing it by `...` reads it, dequantised."""

    place: Place
    parts: tuple[GgufTensor, ...]
    shape: tuple[int, ...]

    @property
    def dtype(self) -> torch.dtype:
        return self.parts[0].dtype

    def __getitem__(self, _: EllipsisType) -> Tensor:
        return self.dense([part.stored[...] for part in self.parts])

    def dense(self, stored: list[Tensor]) -> Tensor:
        parts = zip(self.parts, stored, self.place.parts, strict=True)
        decoded = [part.decode(values).view(listed.rows, *listed.shape[1:]) for part, values, listed in parts]
        return self.place.dense(decoded).reshape(self.shape)

    def quantised(self) -> tuple[Format, HeadOrder | None] | None:
        """The format in which it can stay, if any, and the order in which each row's bytes must then move."""
        formats = [part.format for part in self.parts if part.format]
        if len(formats) < len(self.parts) or len(self.shape) != 2 or self.place.join or self.place.values:
            return None
        if self.place.columns:
            return with_columns_restored(formats[0], self.place.columns)
        return (formats[0] if len(set(formats)) == 1 else Mixed(kinds=(formats[0], formats[1]))), None

    def assemblies(self, format: Format, moved: HeadOrder | None = None) -> list[Assembly]:
        """Of the format's tensors."""
        stored, arrange = tuple(part.stored for part in self.parts), self.place.arrange
        if isinstance(format, Mixed):
            types = format.types([part.shape[0] for part in self.parts])
            return [Assembly(stored, lambda rows: arrange(format.padded(rows))), Assembly((), lambda _: arrange(types))]
        if moved is not None:
            return [Assembly(stored, lambda rows: moved.restore(arrange(rows), 1))]
        if self.place.interleaved:
            return [Assembly(stored if len(stored) == 2 else _halves(stored[0]), interleaved=True)]
        return [Assembly(stored, arrange if self.place.rows else None)]

    def of_expert(self, expert: int) -> "_Weight":
        return _Weight(self.place, tuple(part.item(expert) for part in self.parts), self.shape)


class Finder:
    """Hands out a file's tensors, each checked against what the model expects."""

    def __init__(self, path: Path, tensors: dict[str, GgufTensor], layout: Layout, blocks: int) -> None:
        self.path, self.tensors, self.layout, self.blocks, self.unused = path, tensors, layout, blocks, set(tensors)

    def find(self, place: Place, shape: tuple[int, ...], stack: tuple[int, ...] = ()) -> _Weight:
        parts, path = [], self.path
        for part in place.parts:
            if (tensor := self.tensors.get(part.name)) is None:
                raise PagemoeError(f"{path} is missing the tensor {part.name}")
            wanted = (*stack, *part.shape)
            if tensor.shape != wanted and (stack or tensor.shape != _squeezed(wanted)):
                raise PagemoeError(
                    f"{part.name} in {path} has shape {list(tensor.shape)}, but the model needs {list(wanted)}"
                )
            self.unused.discard(part.name)
            parts.append(tensor if part.length is None else tensor.rows(part.start, part.length))
        return _Weight(place, tuple(parts), shape)

    def check_all_used(self) -> None:
        """Layers past the model's last only predict further tokens."""
        layers, gemma = self.layout.config.num_hidden_layers, self.layout.architecture == "gemma4"
        for name in sorted(self.unused - ({"rope_freqs.weight"} if gemma else set())):
            block = _BLOCK.match(name)
            if not (name.startswith(_OTHER_SENSES) or (block and layers <= int(block[1]) < self.blocks)):
                raise PagemoeError(f"{self.path} has the unknown tensor {name}")


def _halves(tensor: StoredTensor) -> tuple[StoredTensor, ...]:
    middle = tensor.shape[0] // 2
    return tensor.rows(slice(middle)), tensor.rows(slice(middle, None))


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1) or (1,)


def open_gguf(skeleton: PreTrainedModel, finder: Finder, *, in_phase: bool) -> StoredModel:
    """Anything missing, extra or misshapen raises by name. See `open_stored` for `in_phase`."""
    experts = internals.stock_experts(skeleton)
    layers = [_layer(finder, name, module, in_phase) for name, module in experts.items()]
    trunk: dict[str, _Weight | Tensor] = {}
    matrices: dict[Tensor, StoredMatrix | None] = {}  # by parameter, since the head may be the embedding
    quantised = {}
    for key, tensor in skeleton.state_dict(keep_vars=True).items():
        owner, _, kind = key.rpartition(".")
        if owner in experts:
            continue
        if tensor not in matrices:
            shape, module = tuple(tensor.shape), skeleton.get_submodule(owner)
            weight = finder.find(finder.layout.trunk(key, shape), shape)
            multiplies = kind == "weight" and (type(module) is nn.Linear or isinstance(module, nn.Embedding))
            matrices[tensor] = _matrix(weight) if multiplies else None
            trunk[key] = blank(shape, tensor.dtype) if matrices[tensor] else weight
        if matrix := matrices[tensor]:
            quantised[owner] = matrix
    finder.check_all_used()
    return StoredModel(layers, trunk, quantised)


def _matrix(weight: _Weight) -> StoredMatrix | None:
    if (found := weight.quantised()) is None:
        return None
    format, moved = found

    def read() -> list[Tensor]:
        layout = PageLayout(dict(zip(format.suffixes, format.specs(*weight.shape), strict=True)))
        buffer = aligned_bytes(layout.nbytes)  # such as slots have, in huge pages
        StoredPage(dict(zip(format.suffixes, weight.assemblies(format, moved), strict=True))).read(layout, buffer)
        return list(layout.views(torch.from_numpy(buffer)).values())

    return StoredMatrix(format, weight.shape, read)


def _layer(finder: Finder, name: str, module: nn.Module, in_phase: bool) -> StoredLayer:
    index, parameters = decoder_layer_of(name), dict(module.named_parameters(recurse=False))
    count, transposed, weights = len(parameters["down_proj"]), bool(module.is_transposed), {}
    dense = {key: Spec(tuple(parameter.shape[1:]), parameter.dtype) for key, parameter in parameters.items()}
    for key, spec in dense.items():
        shape = spec.shape[::-1] if transposed else spec.shape
        weights[key] = finder.find(finder.layout.experts(index, key, shape), shape, (count,))
    formats = {key: found[0] for key, weight in weights.items() if (found := weight.quantised())}
    origin = partial(_page, weights, formats, transposed)
    offsets = {key: a.parts[0].offset for key, a in origin(0).tensors.items() if not (a.convert or a.interleaved)}
    page = PageLayout(page_specs(dense, formats, transposed), offsets if in_phase else None)
    return StoredLayer(name, index, LayerPages(page, count, origin), formats)


def _page(weights: dict[str, _Weight], formats: dict[str, Format], transposed: bool, expert: int) -> StoredPage:
    tensors: dict[str, Assembly] = {}
    for name, stack in weights.items():
        weight = stack.of_expert(expert)
        if format := formats.get(name):
            tensors |= dict(zip((name + suffix for suffix in format.suffixes), weight.assemblies(format), strict=True))
            continue
        as_stored = not (transposed or weight.place.interleaved or any(part.format for part in weight.parts))
        convert = None if as_stored else partial(_converted, weight, transposed)
        tensors[name] = Assembly(tuple(part.stored for part in weight.parts), convert)
    return StoredPage(tensors)


def _converted(weight: _Weight, transposed: bool, stored: list[Tensor]) -> Tensor:
    return weight.dense(stored).t() if transposed else weight.dense(stored)
